"""Reads the checkpoint format of PyTorch before 1.6, which `weights_only=True` rejects.

A file is five pickles (a magic number, a version, system information, the content, and the keys of
its storages), followed by each storage as an int64 element count and the elements.
"""

import codecs
import collections
import io
import pickle
from typing import Any, BinaryIO

import numpy as np
import torch

from vgmt_jax.features.array_pickles import NUMPY_REPLACEMENTS

_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


def load_legacy_checkpoint(file: BinaryIO) -> Any:
    """Loads containers, numbers, tensors and NumPy arrays, and imports nothing that the file names.

    Raises:
        pickle.UnpicklingError: The file names any other global (`GLOBAL module.name` is in the
            message), or is not a pickle.
        ValueError: The magic number or a storage is corrupt.
    """
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    storages: dict[str, torch.Tensor] = {}

    def load_pickle() -> Any:
        return _RestrictedUnpickler(file, storages, file_size).load()

    if load_pickle() != torch.serialization.MAGIC_NUMBER:
        raise ValueError("wrong magic number")
    _version, _system_info, content, storage_keys = (load_pickle() for _ in range(4))
    if set(storage_keys) != storages.keys():
        raise ValueError("the storage keys differ from those of the tensors")
    for key in storage_keys:
        storage = storages[key]
        element_count, data = int.from_bytes(file.read(8), "little"), file.read(storage.nbytes)
        if element_count != len(storage) or len(data) != storage.nbytes:
            raise ValueError(f"storage {key} is truncated")
        if data:  # in place, because the content's tensors are views of it
            storage.view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return content


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, torch.Tensor], file_size: int) -> None:
        super().__init__(file, encoding="latin1")
        self._storages, self._unallocated_bytes = storages, file_size

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("__builtin__", "builtins")
        qualified_name = f"{module}.{name}"
        if qualified_name not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"GLOBAL {qualified_name} is not allowed")
        return _ALLOWED_GLOBALS[qualified_name]

    def persistent_load(self, storage_id: Any) -> torch.Tensor:
        """Returns a storage as a flat tensor, whose elements are read after the pickles."""
        id_type, dtype, key, _device, element_count, view = storage_id
        if id_type != "storage" or view is not None:
            raise ValueError("a persistent id is not a storage, or is a view of one")
        if key not in self._storages:
            self._unallocated_bytes -= element_count * dtype.itemsize
            if self._unallocated_bytes < 0:
                raise ValueError("the storages are larger than the file")
            self._storages[key] = torch.zeros(element_count, dtype=dtype)
        return self._storages[key]


def _build_tensor(
    storage: torch.Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> torch.Tensor:
    return storage.as_strided(shape, strides, offset)


_ALLOWED_GLOBALS = {
    **_STORAGE_DTYPES,
    **NUMPY_REPLACEMENTS,
    "torch._utils._rebuild_tensor": _build_tensor,
    "torch._utils._rebuild_tensor_v2": _build_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.Size": tuple,
    "torch.device": torch.device,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    # Protocol 2 has no opcode for bytes, so it calls one of these two.
    "builtins.bytes": lambda: b"",
    "_codecs.encode": codecs.encode,
}
