"""A plugin's extractor in plain NumPy, from `vgmt extract` to `Translator`."""

import dataclasses
import errno
import json
import signal
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image

from vgmt_jax import Translator
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.errors import UserError
from vgmt_jax.features.extractors import Extractor
from vgmt_jax.main import main
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.paths import BucketError
from vgmt_jax.registry import EXTRACTORS

MAX_SIDE = 32
NAMES = ["large.jpg", "transparent.png"]


class Quadrants(Extractor):
    """Each quadrant's first 64 red values."""

    width, regions, has_boxes = 64, 4, True

    def preprocess(self, image):
        return np.asarray(image.resize((16, 16))) / 255

    def extract(self, pixels):
        return pixels[..., 0].reshape(-1, 2, 8, 2, 8).swapaxes(2, 3).reshape(-1, 2, 2, 64)


@pytest.fixture(autouse=True)
def registered_extractor(monkeypatch):
    monkeypatch.setitem(EXTRACTORS._classes, "quadrants", Quadrants)


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(160, 200, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate 90 degrees clockwise
    Image.fromarray(pixels[..., :3]).save(tmp_path / "images" / NAMES[0], exif=exif)
    Image.fromarray(pixels).save(tmp_path / "images" / NAMES[1], exif=exif)
    return tmp_path / "images"


def run_extract(images, *flags):
    paths = [f"--images={images}", f"--output={images.parent}/features"]
    return main(["extract", *paths, f"--max_side={MAX_SIDE}", *flags])


@pytest.fixture
def store(images):
    assert run_extract(images, "--extractor=quadrants") == 0
    return FeatureStore(images.parent / "features")


@pytest.fixture
def translator(store, tmp_path):
    """The sample model, relabeled as one that was trained on `store`."""
    trained = TrainedModel.load(Path(__file__).parents[1] / "fixtures/v1/mmt")
    spec = msgspec.structs.replace(trained.metadata.model, features=store.spec)
    metadata = msgspec.structs.replace(trained.metadata, model=spec)
    dataclasses.replace(trained, metadata=metadata).save(tmp_path / "model")
    return Translator.load(tmp_path / "model")


def resolve_features(translator, images, features=None):
    split = translator.make_split(["A dog."] * len(images), images, features)
    return split.store.lookup(split.image_indices).features


@pytest.mark.parametrize("flag", ["--extractor=quadrants", "--model=quadrants"])
def test_extract_stores_plugin_features_and_records_plugin(tmp_path, flag):
    (tmp_path / "images").mkdir()
    image = Image.new("RGB", (16, 16))
    image.paste((255, 0, 0), (8, 0, 16, 8))
    image.save(tmp_path / "images/top_right.png")
    assert run_extract(tmp_path / "images", flag) == 0
    store = FeatureStore(tmp_path / "features")
    assert (store.spec.extractor, store.spec.plugin) == ("quadrants", __name__)
    regions = store.lookup([0])
    assert regions.features[0].mean(axis=1).tolist() == [0, 1, 0, 0]
    assert regions.boxes[0, 1].tolist() == [0, 0.5, 0.5, 1]


def test_extract_stores_pooled_features_without_boxes(images, monkeypatch):
    class MeanColor(Extractor):
        width = 3

        def extract(self, pixels):
            return pixels.mean(axis=(1, 2))

    monkeypatch.setitem(EXTRACTORS._classes, "mean_color", MeanColor)
    assert run_extract(images, "--extractor=mean_color") == 0
    store = FeatureStore(images.parent / "features")
    assert not store.spec.has_boxes
    np.testing.assert_allclose(store.lookup([0]).features, np.full((1, 1, 3), 127.5), atol=3)


@pytest.mark.parametrize(
    ("flags", "attributes", "message"),
    [
        (["--extractor=other"], {}, "unknown extractor 'other'; choose one of backbone, detr"),
        (["--regions=9"], {}, "computes 4 regions per image, not regions=9"),
        ([], {"width": 5}, "but expected [1 to 4 regions, 5]"),
        ([], {"extract": lambda self, pixels: []}, "returned 0 items for 2 images"),
    ],
)
def test_extract_rejects_invalid_extractor(images, capsys, monkeypatch, flags, attributes, message):
    for name, value in attributes.items():
        monkeypatch.setattr(Quadrants, name, value)
    assert run_extract(images, "--extractor=quadrants", *flags) == 2
    assert message in capsys.readouterr().err


def test_extract_stops_on_a_failed_bucket_request(images, capsys, monkeypatch):
    read_bytes = Path.read_bytes

    def fail_on_images(path):
        if path.parent == images:
            raise BucketError(errno.EIO, "503 Service Unavailable", str(path))
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", fail_on_images)
    assert run_extract(images, "--extractor=quadrants") == 2
    errors = capsys.readouterr().err
    assert "503 Service Unavailable" in errors
    assert "unreadable" not in errors


def test_extract_saves_on_sigterm_and_resumes(images, monkeypatch):
    extract, batch_sizes = Quadrants.extract, []

    def terminate_at_second_batch(self, pixels):
        batch_sizes.append(len(pixels))
        if len(batch_sizes) == 2:
            signal.raise_signal(signal.SIGTERM)
        return extract(self, pixels)

    monkeypatch.setattr(Quadrants, "batch_pixels", 1)
    monkeypatch.setattr(Quadrants, "extract", terminate_at_second_batch)
    expected_handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run_extract(images, "--extractor=quadrants")
    assert signal.getsignal(signal.SIGTERM) == expected_handler
    assert run_extract(images, "--extractor=quadrants") == 0
    assert batch_sizes == [1, 1, 1]  # the first image was not extracted again
    assert FeatureStore(images.parent / "features").names == NAMES


def test_version_2_store_and_model_open_with_empty_recipe(translator, store, images, tmp_path):
    expected = resolve_features(translator, NAMES, store)
    store_path, model_path = store.directory / "store.json", tmp_path / "model/model.json"
    manifest, metadata = (json.loads(path.read_text()) for path in (store_path, model_path))
    del manifest["spec"]["recipe"], metadata["model"]["features"]["recipe"]
    store_path.write_text(json.dumps(manifest | {"format_version": 2}))
    model_path.write_text(json.dumps(metadata | {"format_version": 2}))
    translator = Translator.load(tmp_path / "model")
    np.testing.assert_array_equal(resolve_features(translator, NAMES, store.directory), expected)
    (images / NAMES[0]).copy(images / "copy.jpg")
    assert run_extract(images, "--extractor=quadrants") == 0
    assert json.loads(store_path.read_text())["format_version"] == 3
    assert FeatureStore(store.directory).names == [*NAMES, "copy.jpg"]


def test_translator_extracts_same_features_as_store(translator, store, images):
    expected = resolve_features(translator, NAMES, store)
    paths = [images / name for name in NAMES]
    with Image.open(paths[0]) as jpeg, Image.open(paths[1]) as png:
        for inputs in ([paths], [NAMES, images], [[jpeg, png]], [[jpeg, NAMES[1]], store]):
            np.testing.assert_array_equal(resolve_features(translator, *inputs), expected)
        assert jpeg.size == (200, 160)
        jpeg.paste(0, (0, 0, *jpeg.size))
        assert not resolve_features(translator, [jpeg]).any()  # the edit counts, not the file


def test_translator_rejects_closed_pil_image(translator, images):
    with Image.open(images / NAMES[1]) as image:
        pass
    with pytest.raises(UserError, match=r"images\[0\]: .* its file was closed"):
        translator.translate(["A dog."], [image])


def test_translator_names_missing_extractor_plugin(translator, store, images, monkeypatch):
    monkeypatch.delitem(EXTRACTORS._classes, "quadrants")
    assert resolve_features(translator, NAMES, store).any()  # a store needs no extractor
    with pytest.raises(UserError, match=f"--plugin={__name__}"):
        translator.translate(["A dog."], [images / NAMES[0]])
