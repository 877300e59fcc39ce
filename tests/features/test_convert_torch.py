"""`convert` with the tensors that fairseq_mmt saves."""

import numpy as np
import pytest

from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.main import main

pytestmark = pytest.mark.slow

FEATURES = np.arange(3 * 5 * 4, dtype=np.float32).reshape(3, 5, 4)


def run_convert(directory):
    (directory / "names").write_text("a.jpg\nb.jpg\nc.jpg\n")
    paths = [f"--input={directory}/train.pth", f"--names={directory}/names"]
    return main(["convert", *paths, f"--output={directory}/features", "--detector=vit"])


@pytest.mark.parametrize(
    ("dtype", "is_archive"), [("float32", True), ("float16", False), ("bfloat16", True)]
)
def test_convert_reads_saved_tensor(tmp_path, dtype, is_archive):
    import torch

    tensor = torch.tensor(FEATURES, dtype=getattr(torch, dtype), requires_grad=True)
    torch.save(tensor, tmp_path / "train.pth", _use_new_zipfile_serialization=is_archive)
    assert run_convert(tmp_path) == 0
    store = FeatureStore(tmp_path / "features")
    assert store.names == ["a.jpg", "b.jpg", "c.jpg"]
    np.testing.assert_array_equal(store.lookup([0, 1, 2]).features, FEATURES)


def test_convert_runs_no_code_from_saved_tensor(tmp_path, capsys):
    import torch

    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    torch.save(FileCreator(), tmp_path / "train.pth")
    assert run_convert(tmp_path) == 2
    assert "not only a tensor" in capsys.readouterr().err
    assert not (tmp_path / "created").exists()


def test_convert_rejects_state_dict_truncated_file_and_padding_mask(tmp_path, capsys):
    import torch

    path = tmp_path / "train.pth"
    torch.save({"weight": torch.tensor(FEATURES)}, path)
    assert run_convert(tmp_path) == 2
    assert "contains a dict, not one tensor" in capsys.readouterr().err
    path.write_bytes(path.read_bytes()[:200])
    assert run_convert(tmp_path) == 2
    assert "train.pth: corrupt" in capsys.readouterr().err
    torch.save(torch.tensor(FEATURES), path)
    torch.save(torch.zeros(3, 5, dtype=bool), tmp_path / "train_mask.pth")
    assert run_convert(tmp_path) == 2
    assert "has a padding mask" in capsys.readouterr().err
