"""Reads pickled NumPy arrays. Nothing that the file names is ever called."""

import io
import pickle
from typing import Any

import numpy as np

from vgmt_jax.errors import UserError


class _SafeDtype:
    """Replaces `np.dtype`, whose pickled state could turn numbers into pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufcSU":
            raise pickle.UnpicklingError(f"it has values of dtype {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _SafeArray:
    """Replaces `np.ndarray`, and reads its pickled state as a plain buffer."""

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, is_fortran_order, content = state
        self.values = _read_buffer(content, dtype, shape, "F" if is_fortran_order else "C")


def _read_buffer(
    content: bytes, dtype: _SafeDtype, shape: tuple[int, ...], order: Any
) -> np.ndarray:
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


def _read_scalar(dtype: _SafeDtype, content: bytes) -> np.generic:
    return _read_buffer(content, dtype, (1,), "C")[0]


# What to call in place of each global that NumPy 1 or 2 pickles. An array is in `.values`.
NUMPY_REPLACEMENTS: dict[str, Any] = {
    "numpy.dtype": _SafeDtype,
    "numpy.ndarray": _SafeArray,
    **{
        f"{package}.{name}": replacement
        for package in ("numpy.core", "numpy._core")
        for name, replacement in (
            ("multiarray._reconstruct", _SafeArray),
            ("multiarray.scalar", _read_scalar),
            ("numeric._frombuffer", _read_buffer),
        )
    },
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if qualified_name not in NUMPY_REPLACEMENTS:
            raise pickle.UnpicklingError(f"loading it would call {qualified_name}")
        return NUMPY_REPLACEMENTS[qualified_name]


def read_arrays(content: bytes, origin: object) -> dict[str, Any]:
    """Unpickles a dictionary of arrays and plain values. Error messages call it `origin`."""
    try:
        entries = _Unpickler(io.BytesIO(content)).load().items()
    except (pickle.UnpicklingError, EOFError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{origin}: rejected, since it is not a dictionary of arrays ({error})"
        ) from None
    return {key: value.values if isinstance(value, _SafeArray) else value for key, value in entries}
