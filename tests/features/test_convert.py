import base64
import os
import pickle

import h5py
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.data import scenes
from vgmt_jax.data.feature_store import VTLM_DETECTOR, FeatureStore
from vgmt_jax.main import main

RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((3, 4, 6), np.float32)
NAMES = ["a.jpg", "b.jpg", "c.jpg"]
PIXELS = np.tile(np.float32([20, 10, 100, 50.2]), (4, 1))  # of an image 200 wide and 50 high
BOX = [0.2, 0.1, 1, 0.5]


def write_pickles(directory):
    for name, features, protocol in zip(NAMES, FEATURES, (3, 4, 5), strict=True):
        arrays = {"features": np.asfortranarray(features), "boxes": np.tile(BOX, (4, 1))}
        arrays |= {"classes": np.uint16([0, 600, 2, 3]), "scores": np.ones(4, ">f4")}
        content = {f"detection_{key}": arrays[key] for key in arrays}
        content["num_detections"] = np.int64(4)
        (directory / f"{name}.pkl").write_bytes(pickle.dumps(content, protocol))
    return [f"--input={directory}"]


def write_archives(directory):
    for name, features in zip(NAMES, FEATURES, strict=True):
        np.savez(
            directory / f"{name}.npz", x=features, bbox=PIXELS, image_w=200, image_h=50, info={}
        )
    return [f"--input={directory}", "--detector=d"]


def write_table(directory):
    rows = [
        b"\t".join([name.encode(), b"200", b"50", b"4", *map(base64.b64encode, (PIXELS, features))])
        for name, features in zip(NAMES, FEATURES, strict=True)
    ]
    (directory / "rows.tsv").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([*rows, b"", b""]))
    return [f"--input={directory}/rows.tsv", "--detector=d"]


def write_grid(directory):
    np.save(directory / "grid.npy", FEATURES.reshape(3, 2, 2, 6).transpose(0, 3, 1, 2))
    return [f"--input={directory}/grid.npy", *write_names(directory), "--channels_first"]


def write_hdf5(directory):
    with h5py.File(directory / "regions.h5", "w") as file:
        file["features"] = FEATURES
    return [f"--input={directory}/regions.h5", *write_names(directory)]


def write_names(directory, names=NAMES):
    (directory / "names").write_text("\n".join(names))
    return [f"--names={directory}/names", "--detector=d"]


def convert(directory, flags):
    return main(["convert", *flags, f"--output={directory}/features"])


def train_on_store(directory, config, *settings):
    """Trains on synthetic captions for the store's images, and returns whether it succeeded."""
    names = FeatureStore(directory / "features").names
    scenes.write_corpus(directory / "text", sizes={"train": 16, "val": 4})
    for split, size in {"train": 16, "val": 4}.items():
        (directory / f"text/{split}.images").write_text("\n".join((names * 16)[:size]))
    settings += (f"data.features={directory}/features",)
    return tiny.run_train(config, directory / "text", directory / "run", *settings) == 0


FORMATS = {
    write_pickles: BOX,
    write_archives: BOX,
    write_table: BOX,
    write_grid: [0, 0.5, 0.5, 1],
    write_hdf5: [0, 0, 0, 0],
}


@pytest.mark.parametrize(("write", "second_box"), FORMATS.items())
def test_convert_reads_features_boxes_and_labels_of_each_format(tmp_path, write, second_box):
    for _ in range(2):
        assert convert(tmp_path, write(tmp_path)) == 0
    store = FeatureStore(tmp_path / "features")
    regions = store.lookup(store.index.find(NAMES))
    np.testing.assert_array_equal(regions.features, FEATURES.astype(np.float16))
    np.testing.assert_allclose(regions.boxes[2, 1], second_box, atol=1e-3)
    if write is write_pickles:
        assert (store.spec.detector, regions.labels[0, 1]) == (VTLM_DETECTOR, 600)
    else:
        assert not store.spec.labels


def test_convert_rejects_pickle_that_would_run_code(tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for content in (Payload(), np.array([None])):
        (tmp_path / "a.jpg.pkl").write_bytes(pickle.dumps({"detection_features": content}))
        assert convert(tmp_path, [f"--input={tmp_path}"]) == 2
        assert "a.jpg.pkl: rejected" in capsys.readouterr().err
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        (NAMES[:2], ["--channels_first"], "ends at line 2"),
        (["a", "b", "a"], ["--channels_first"], "line 3: the name 'a' is blank, or repeated"),
        (NAMES, [], "try --channels_first"),
    ],
)
def test_convert_rejects_array_with_wrong_names_or_layout(tmp_path, capsys, names, flags, message):
    source = write_grid(tmp_path)[0]
    assert convert(tmp_path, [source, *write_names(tmp_path, names), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_pickles, write_grid, write_hdf5])
def test_convert_output_trains_a_model(tmp_path, write):
    assert convert(tmp_path, write(tmp_path)) == 0
    assert train_on_store(
        tmp_path, *(["vtlm", "stages=pretrain"] if write is write_pickles else ["mmt"])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "image_count", "regions"),
    [("", 8, 55), ("trainval_resnet101_faster_rcnn_genome_36.tsv", 10, 36)],
)
def test_convert_of_real_bottom_up_features_pretrains_but_has_no_objects_to_prefer(
    real_data, tmp_path, capsys, file, image_count, regions
):
    assert convert(tmp_path, [f"--input={real_data}/bottom_up/{file}", "--detector=up"]) == 0
    store = FeatureStore(tmp_path / "features")
    assert (len(store.names), store.spec.regions, store.spec.width) == (
        image_count,
        regions,
        2048,
    )
    assert store.lookup(range(image_count)).boxes.max(axis=(0, 1))[2:] == pytest.approx(1, abs=0.01)
    assert train_on_store(tmp_path, "vtlm", "stages=pretrain")
    settings = f"data.features={tmp_path}/features", "pretrain.masking.object_preference=2"
    assert tiny.run_train("vtlm", tmp_path / "text", tmp_path / "other", *settings) == 2
    assert "have no labels" in capsys.readouterr().err
