"""`extract` with random-weight models of the real vision backbone classes."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image

from tests.features.test_extract_tiny_detectors import save_detector
from tests.features.test_extractors import resolve_features
from vgmt_jax import Translator
from vgmt_jax.data.feature_store import FeatureStore, make_grid_boxes
from vgmt_jax.errors import UserError
from vgmt_jax.main import main
from vgmt_jax.model_io import TrainedModel

pytestmark = pytest.mark.slow

WIDTH = 64  # the feature width of the sample model
LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER = LAYERS | {"intermediate_size": 16, "image_size": 64, "patch_size": 16}
TEXT_TOWER = LAYERS | {"intermediate_size": 16, "vocab_size": 8, "eos_token_id": 2}
TWO_TOWERS = {"vision_config": TOWER, "text_config": TEXT_TOWER}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, WIDTH], "depths": [1, 1, 1]}
SQUASH = {"size": {"height": 64, "width": 64}}
CROP = {"size": {"shortest_edge": 80}, "crop_size": {"height": 64, "width": 64}}
CROP_FRACTION = {"size": {"shortest_edge": 64}, "crop_pct": 0.8}
# The model class and its config, the processor and its config, and the tokens before the patches.
FAMILIES = {
    "vit": ("ViTForImageClassification", TOWER, "ViT", SQUASH, 1),
    "dinov2": ("Dinov2Model", TOWER, "Bit", CROP, 1),
    "registers": ("Dinov2WithRegistersModel", TOWER, "Bit", CROP, 5),
    "clip": ("CLIPModel", TWO_TOWERS, "CLIP", CROP, 1),
    "siglip": ("SiglipModel", TWO_TOWERS, "Siglip", SQUASH, 0),
    "resnet": ("ResNetForImageClassification", RESNET, "ConvNext", CROP_FRACTION, 0),
}
SIZES = {"portrait.jpg": (100, 200), "square.jpg": (160, 160), "wide.jpg": (300, 200)}
# By size, the 64 central pixels of an image whose shorter side is resized to 80.
CROPS = [[0.3, 0.1, 0.7, 0.9], [0.1, 0.1, 0.9, 0.9], [0.1, 28 / 120, 0.9, 92 / 120]]


def save_backbone(directory, family="dinov2", seed=0, **processor_overrides):
    import torch
    import transformers

    class_name, options, processor_name, processor_options, _ = FAMILIES[family]
    model_type = getattr(transformers, class_name)
    torch.manual_seed(seed)
    model = model_type(model_type.config_class(**options)).eval()
    for name, buffer in model.named_buffers():
        if "running_" in name:
            buffer.uniform_(0.5, 1.5)
    processor_type = getattr(transformers, f"{processor_name}ImageProcessorPil")
    processor = processor_type(**processor_options | processor_overrides)
    model.save_pretrained(directory / "backbone")
    processor.save_pretrained(directory / "backbone")
    return getattr(model, "vision_model", model.base_model), processor


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for seed, (name, size) in enumerate(SIZES.items()):
        pixels = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize(size).save(tmp_path / "images" / name)
    return [tmp_path / "images" / name for name in SIZES]


def run_extract(directory, *flags, output="features"):
    paths = [f"--images={directory}/images", f"--output={directory / output}"]
    return main(["extract", *paths, f"--model={directory}/backbone", *flags])


def save_model(store, directory):
    """Saves the sample model, relabeled as one that was trained on `store`."""
    trained = TrainedModel.load(Path(__file__).parents[1] / "fixtures/v1/mmt")
    spec = msgspec.structs.replace(trained.metadata.model, features=store.spec)
    metadata = msgspec.structs.replace(trained.metadata, model=spec)
    dataclasses.replace(trained, metadata=metadata).save(directory)
    return Translator.load(directory)


@pytest.mark.parametrize(
    ("family", "grid"),
    [("vit", 0), ("dinov2", 3), ("registers", 2), ("clip", 1), ("siglip", 3), ("resnet", 2)],
)
def test_extract_matches_transformers_and_stores_crop_boxes(tmp_path, images, family, grid):
    import torch

    model, processor = save_backbone(tmp_path, family)
    assert run_extract(tmp_path, *([f"--grid={grid}"] if grid else [])) == 0
    grid = grid or 4
    store = FeatureStore(tmp_path / "features")
    for path, crop in zip(images, CROPS, strict=True):
        with torch.no_grad():
            states = model(**processor(Image.open(path), return_tensors="pt")).last_hidden_state[0]
        patches = states.permute(1, 2, 0) if family == "resnet" else states[FAMILIES[family][-1] :]
        upsampled = patches.numpy().reshape(4, 4, WIDTH).repeat(grid, 0).repeat(grid, 1)
        expected = upsampled.reshape(grid, 4, grid, 4, WIDTH).mean((1, 3)).reshape(-1, WIDTH)
        regions = store.lookup([store.find(path.name)])
        np.testing.assert_allclose(regions.features[0], expected, rtol=2e-3, atol=1e-4)
        start, stop = np.reshape([0, 0, 1, 1] if FAMILIES[family][3] is SQUASH else crop, (2, 2))
        expected_boxes = np.tile(start, 2) + make_grid_boxes(grid) * np.tile(stop - start, 2)
        np.testing.assert_allclose(regions.boxes[0], expected_boxes, atol=4e-3)


def test_batch_workers_keep_order_and_thread_count():
    import torch

    from vgmt_jax.features.torch_inference import BatchWorkers

    expected_count, workers = torch.get_num_threads(), BatchWorkers(torch.device("cpu"))
    workers.count = 3
    result = workers.map_batch(lambda chunk: chunk * torch.get_num_threads(), np.arange(7))
    assert result.tolist() == list(range(7))
    assert torch.get_num_threads() == expected_count


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=5"], "grid=5 exceeds its 4 patches per side"),
        (["--regions=5"], "regions=5 is not a square number"),
        (["--grid=2", "--extractor=detr"], "--grid does not apply to --extractor=detr"),
    ],
)
def test_extract_rejects_invalid_grid(tmp_path, images, capsys, flags, message):
    save_backbone(tmp_path)
    assert run_extract(tmp_path, *flags) == 2
    assert message in capsys.readouterr().err


def test_extract_rejects_grid_of_detector(tmp_path, images, capsys):
    save_detector(tmp_path)
    assert run_extract(tmp_path, "--grid=2", f"--model={tmp_path}/detector") == 2
    assert "it is an object detector" in capsys.readouterr().err


def test_extract_rejects_pickled_backbone_weights(tmp_path, images, capsys):
    import torch

    model, _ = save_backbone(tmp_path)
    (tmp_path / "backbone/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "backbone/pytorch_model.bin")
    assert run_extract(tmp_path) == 2
    assert "model.safetensors" in capsys.readouterr().err


def test_extract_reports_thin_image_and_stores_one_pixel_image(tmp_path, images, capsys):
    save_backbone(tmp_path)
    Image.new("RGB", (500, 1)).save(tmp_path / "images/line.png")
    Image.new("RGB", (1, 1)).save(tmp_path / "images/pixel.png")
    assert run_extract(tmp_path, "--grid=1") == 2
    assert "line.png: not extracted (500x1 pixels" in capsys.readouterr().err
    store = FeatureStore(tmp_path / "features")
    assert sorted(store.names) == ["pixel.png", *SIZES]
    np.testing.assert_allclose(store.lookup([store.find("pixel")]).boxes[0], [CROPS[1]], atol=4e-3)


@pytest.mark.parametrize(
    ("changes", "grid", "message"),
    [({"seed": 1}, 2, "weights="), ({"image_std": [1] * 3}, 2, "image_std="), ({}, 3, "grid=3")],
)
def test_model_and_store_reject_other_recipe(tmp_path, images, capsys, changes, grid, message):
    save_backbone(tmp_path)
    assert run_extract(tmp_path, "--grid=2") == 0
    translator = save_model(FeatureStore(tmp_path / "features"), tmp_path / "model")
    save_backbone(tmp_path, **changes)
    assert run_extract(tmp_path, f"--grid={grid}") == 2
    assert f"the recipe has {message}" in capsys.readouterr().err
    assert run_extract(tmp_path, f"--grid={grid}", output="other") == 0
    with pytest.raises(UserError, match=f"the recipe has {message}"):
        resolve_features(translator, list(SIZES), tmp_path / "other")
    if changes:
        with pytest.raises(UserError, match=f"the recipe has {message}"):
            resolve_features(translator, images)


def test_translator_and_model_card_compute_features_of_store(tmp_path, images, monkeypatch):
    save_backbone(tmp_path)
    assert run_extract(tmp_path, "--grid=2") == 0
    store = FeatureStore(tmp_path / "features")
    expected = store.lookup([store.find(name) for name in SIZES])
    translator = save_model(store, tmp_path / "model")
    split = translator.make_split(["A dog."] * 3, images, None)
    regions = split.store.lookup(split.image_indices)
    np.testing.assert_array_equal(regions.features, expected.features)
    np.testing.assert_array_equal(regions.boxes, expected.boxes)

    export = tmp_path / "export"
    assert main(["export", f"--model={tmp_path}/model", f"--output={export}"]) == 0
    assert "vgmt_jax" not in re.findall(r"import (\w+)", (export / "image_encoder.py").read_text())
    (example,) = re.findall(r"```python\n(.*?)```", (export / "README.md").read_text(), re.S)
    save_inputs = "import numpy; numpy.savez('inputs.npz', **inputs)"
    (export / "example.py").write_text(example + save_inputs)
    images[0].copy(export / "dog.jpg")
    images[1].copy(export / "man.jpg")
    # In a new process, since Transformers keeps the modules of earlier exports imported.
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "hf"))
    subprocess.run([sys.executable, "example.py"], cwd=export, check=True)
    inputs = dict(np.load(export / "inputs.npz"))
    np.testing.assert_allclose(inputs["features"], expected.features[:2], rtol=2e-3, atol=1e-4)
    np.testing.assert_allclose(inputs["boxes"], expected.boxes[:2], atol=1e-3)
