import collections
import os

import numpy as np
import pytest

from vgmt_jax.errors import UserError

pytestmark = pytest.mark.slow


def save_legacy_checkpoint(content, path, protocol=2):
    import torch

    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_read_checkpoint_restores_legacy_content(tmp_path, protocol):
    import torch

    from vgmt_jax.pytorch.vtlm_import import read_checkpoint

    weight = torch.arange(12.0).reshape(3, 4)
    tensors = collections.OrderedDict(
        weight=torch.nn.Parameter(weight),
        view=weight[1:].T,
        half=weight.half(),
        count=torch.tensor(7),
        empty=torch.zeros(0),
    )
    flags = {"bleu": np.float64(1.5), "ids": np.arange(3, dtype=np.uint16), "empty": np.zeros(0)}
    flags |= {"languages": {"de", "en"}, "word": "straße"}
    path = tmp_path / "old.pth"
    save_legacy_checkpoint({"model": tensors, "params": flags}, path, protocol)
    if protocol < 4:  # NumPy 1's module name; later protocols store its length
        path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    checkpoint = read_checkpoint(path)
    torch.testing.assert_close(checkpoint["model"], tensors, rtol=0, atol=0)
    restored = checkpoint["params"]
    restored |= {name: restored[name].values for name in ("ids", "empty")}
    np.testing.assert_equal(restored, flags)


@pytest.mark.parametrize("is_zip", [False, True])
def test_read_checkpoint_ignores_pickled_dtype_flags(tmp_path, is_zip):
    """NumPy's own `dtype.__setstate__` would mark these integers as object pointers."""
    import torch

    from vgmt_jax.pytorch.vtlm_import import read_checkpoint

    class ObjectFlagDtype:
        def __reduce__(self):
            constructor, arguments, state = np.dtype("i8").__reduce__()
            return constructor, arguments, (*state[:-1], np.dtype(object).flags)

    path = tmp_path / "flags.pth"
    torch.save({"dtype": ObjectFlagDtype()}, path, _use_new_zipfile_serialization=is_zip)
    assert not read_checkpoint(path)["dtype"].dtype.hasobject


def test_read_checkpoint_rejects_code_in_legacy_file(tmp_path):
    from vgmt_jax.pytorch.vtlm_import import read_checkpoint

    class CreateDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    save_legacy_checkpoint({"epoch": CreateDirectory()}, tmp_path / "old.pth")
    with pytest.raises(UserError, match=r"would call \w+\.mkdir"):
        read_checkpoint(tmp_path / "old.pth")
    assert not (tmp_path / "created").exists()


def test_read_checkpoint_rejects_every_truncation_of_legacy_file(tmp_path):
    import torch

    from vgmt_jax.pytorch.vtlm_import import read_checkpoint

    path = tmp_path / "old.pth"
    save_legacy_checkpoint({"weight": torch.ones(3)}, path)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=r"old\.pth"):
            read_checkpoint(path)
