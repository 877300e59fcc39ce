import dataclasses
import gzip
import pickle

import numpy as np
import pytest

from tests.data.test_feature_store import downgrade_to_version_1, snapshot_files
from tests.features.test_convert import (
    FEATURES,
    FORMATS,
    NAMES,
    PIXELS,
    convert,
    write_archives,
    write_names,
    write_table,
)
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.errors import UserError


def convert_array(directory, array, names=NAMES):
    np.save(directory / "array.npy", array)
    return convert(directory, [f"--input={directory}/array.npy", *write_names(directory, names)])


def test_convert_leaves_store_unchanged_after_overflow(tmp_path, capsys):
    assert convert_array(tmp_path, FEATURES) == 0
    expected = snapshot_files(tmp_path / "features")
    array = FEATURES.copy()
    array[2, 0, 0] = 70_000
    assert convert_array(tmp_path, array, ["d", "e", "f"]) == 2
    assert "line 3: f: has features that are not finite" in capsys.readouterr().err
    assert snapshot_files(tmp_path / "features") == expected


@pytest.mark.parametrize("version", [1, 2])
def test_convert_rejects_other_values_under_stored_name(tmp_path, capsys, version):
    assert convert_array(tmp_path, FEATURES) == 0
    if version == 1:
        downgrade_to_version_1(tmp_path / "features")
    expected = snapshot_files(tmp_path / "features")
    assert convert_array(tmp_path, FEATURES, ["new", "b.jpg", "a.jpg"]) == 2
    assert "different features under the name a.jpg" in capsys.readouterr().err
    assert snapshot_files(tmp_path / "features") == expected
    assert convert_array(tmp_path, FEATURES, ["new", "b.jpg", "c.jpg"]) == 0
    assert FeatureStore(tmp_path / "features").names == [*NAMES, "new"]


@pytest.mark.parametrize("shape", [(577, 192), (24, 24, 8)])
def test_convert_stores_more_regions_than_channels_as_given(tmp_path, shape):
    array = np.random.default_rng(0).standard_normal((3, *shape)).astype(np.float16)
    assert convert_array(tmp_path, array) == 0
    features = FeatureStore(tmp_path / "features").lookup(range(3)).features
    np.testing.assert_array_equal(features, array.reshape(3, -1, shape[-1]))


@pytest.mark.parametrize("regions", [0, 3])
def test_convert_orients_mcan_features_by_box_count(tmp_path, regions):
    np.savez(tmp_path / "a.jpg.npz", x=FEATURES[0].T, bbox=PIXELS, image_w=200, image_h=50)
    flags = [f"--regions={regions}"] if regions else []
    assert convert(tmp_path, [f"--input={tmp_path}", "--detector=d", *flags]) == 0
    features = FeatureStore(tmp_path / "features").lookup([0]).features[0]
    np.testing.assert_array_equal(features, FEATURES[0, : regions or 4].astype(np.float16))


def test_convert_records_truncation_for_model_check(tmp_path):
    flags = write_archives(tmp_path)
    np.savez(tmp_path / "d.npz", x=FEATURES[0, :2], bbox=PIXELS[:2], image_w=200, image_h=50)
    assert convert(tmp_path, [*flags, "--regions=3"]) == 0
    store = FeatureStore(tmp_path / "features")
    with pytest.raises(UserError, match="the model takes 4"):
        store.for_model(dataclasses.replace(store.spec, regions=4))


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        ("a.tsv", lambda table: table.decode("utf-8-sig").encode("utf-16"), "UTF-16"),
        ("a.tsv", lambda table: table.decode("utf-8-sig").encode("utf-16-be"), "UTF-16"),
        ("a.tsv", lambda table: table.replace(b"b.jpg", b"\xe9.jpg"), "not UTF-8"),
        ("a.tsv", lambda table: table.replace(b"\t200\t", b"\t0\t"), "0x50 pixels"),
        ("a.tsv.gz", lambda table: gzip.compress(table)[:-40], "end-of-stream"),
        ("a.tsv.gz", lambda table: table, "Not a gzipped file"),
    ],
)
def test_convert_names_corrupt_table_and_cause(tmp_path, capsys, name, corrupt, cause):
    write_table(tmp_path)
    (tmp_path / name).write_bytes(corrupt((tmp_path / "rows.tsv").read_bytes()))
    assert convert(tmp_path, [f"--input={tmp_path / name}", "--detector=d"]) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert name in line
    assert cause in line


@pytest.mark.parametrize("write", FORMATS)
def test_convert_names_truncated_file_of_each_format(tmp_path, capsys, write):
    flags = write(tmp_path)
    path = max(path for path in tmp_path.iterdir() if path.suffix)
    content = path.read_bytes()
    for length in (1, 30, len(content) // 2, len(content) - 9):
        path.write_bytes(content[:length])
        assert convert(tmp_path, flags) == 2
        line = capsys.readouterr().err.splitlines()[-1]
        assert path.name in line


@pytest.mark.parametrize("array", [np.full((3, 2), "a"), np.ones((3, 2), complex), np.ones((3, 0))])
def test_convert_rejects_array_without_real_values(tmp_path, capsys, array):
    assert convert_array(tmp_path, array) == 2
    assert "array.npy" in capsys.readouterr().err


def test_convert_rejects_pickle_with_misshapen_boxes(tmp_path, capsys):
    arrays = {"features": FEATURES[0], "boxes": np.ones((4, 5))}
    arrays |= {"classes": np.ones(4), "scores": np.ones(4)}
    content = pickle.dumps({f"detection_{key}": array for key, array in arrays.items()})
    (tmp_path / "a.pkl").write_bytes(content)
    assert convert(tmp_path, [f"--input={tmp_path}"]) == 2
    assert "a.pkl: a: has boxes of shape (4, 5)" in capsys.readouterr().err
