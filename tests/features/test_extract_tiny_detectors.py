"""`extract` with random-weight models of the real detector classes."""

import os

import numpy as np
import pytest
from PIL import Image

from tests.data.test_feature_store import downgrade_to_version_1, snapshot_files
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.features.extractors.detr import DetrExtractor
from vgmt_jax.main import main

pytestmark = pytest.mark.slow

REGIONS = 6


def save_detector(directory, family="Detr", seed=0, dtype="float32", **options):
    import torch
    import transformers

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
    options |= {"num_queries": 30, "num_labels": 5, "encoder_layers": 1, "decoder_layers": 2}
    options |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    options["hidden_size" if family == "DabDetr" else "d_model"] = 32
    if family == "RTDetr":
        backbone = transformers.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4])
        options |= {"encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
        options |= {"encoder_hidden_dim": 32, "initializer_range": 0.2}
    else:
        backbone = transformers.ResNetConfig(**sizes, out_indices=[4])
        options["init_std"] = 0.2
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(backbone_config=backbone, **options)
    model = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    model.to(getattr(torch, dtype)).save_pretrained(directory / "detector")
    transformers.DetrImageProcessorPil(do_normalize=False).save_pretrained(directory / "detector")
    return model.float()


def save_image(path, seed=0, side=64):
    path.parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((side, side))
    image.save(path, "PNG")
    return np.array(image)


def run_extract(directory, images="images"):
    flags = [f"--images={directory / images}", f"--output={directory}/features"]
    return main(["extract", *flags, f"--model={directory}/detector", f"--regions={REGIONS}"])


@pytest.mark.parametrize(
    ("family", "options"),
    [("DabDetr", {}), ("DabDetr", {"dtype": "bfloat16"}), ("RTDetr", {}), ("ConditionalDetr", {})],
)
def test_extract_takes_all_fields_from_same_query(tmp_path, family, options):
    import torch

    model = save_detector(tmp_path, family, **options)
    images = np.stack([save_image(tmp_path / f"images/{n}.png", n) for n in range(2)])
    assert run_extract(tmp_path) == 0
    regions = FeatureStore(tmp_path / "features").lookup([0, 1])
    with torch.no_grad():
        output = model(pixel_values=torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    for index in range(2):
        hidden_states = output.last_hidden_state[index].numpy()
        queries = np.abs(regions.features[index, :, None] - hidden_states).max(-1).argmin(-1)
        probabilities = output.logits[index].sigmoid().numpy()
        x, y, width, height = output.pred_boxes[index, queries].numpy().T
        boxes = np.stack([y - height / 2, x - width / 2, y + height / 2, x + width / 2], -1)
        best_scores = np.sort(probabilities.max(-1))[::-1][:REGIONS]
        np.testing.assert_allclose(regions.features[index], hidden_states[queries], atol=5e-3)
        np.testing.assert_allclose(regions.boxes[index], boxes.clip(0, 1), atol=5e-3)
        np.testing.assert_allclose(regions.scores[index], best_scores, atol=2e-3)
        label_scores = probabilities[queries, regions.labels[index]]
        np.testing.assert_allclose(regions.scores[index], label_scores, atol=2e-3)


def test_extract_names_failed_images_and_stores_others(tmp_path, capsys):
    save_detector(tmp_path, "RTDetr")
    save_image(tmp_path / "images/large.jfif")
    save_image(tmp_path / "images/small.png", side=32)  # fewer anchors than queries
    save_image(tmp_path / "images" / os.fsdecode(b"caf\xe9.png"))
    assert run_extract(tmp_path) == 2
    errors = capsys.readouterr().err
    assert "fails on 32x32 pixels" in errors
    assert r"2 unreadable (caf\xe9.png, small.png)" in errors
    assert FeatureStore(tmp_path / "features").names == ["large.jfif"]


@pytest.mark.parametrize("version", [1, 2])
def test_extract_rejects_other_image_under_stored_name(tmp_path, capsys, monkeypatch, version):
    save_detector(tmp_path)
    for seed, name in enumerate(["train/1.jpg", "test/0.jpg", "test/1.jpg"]):
        save_image(tmp_path / name, seed)
    assert run_extract(tmp_path, "train") == 0
    if version == 1:
        downgrade_to_version_1(tmp_path / "features")
    expected = snapshot_files(tmp_path / "features")
    assert run_extract(tmp_path, "test") == 2
    assert "test/1.jpg: " in capsys.readouterr().err
    assert snapshot_files(tmp_path / "features") == expected

    save_image(tmp_path / "train/2.jpg", seed=3)
    assert run_extract(tmp_path, "train") == 0
    assert FeatureStore(tmp_path / "features").names == ["1.jpg", "2.jpg"]
    monkeypatch.setattr(DetrExtractor, "extract", None)  # from here on, digests must suffice
    assert run_extract(tmp_path, "train") == 0
    save_image(tmp_path / "train/1.jpg", seed=4)
    assert run_extract(tmp_path, "train") == 2


def test_extract_keeps_transformers_verbosity(tmp_path):
    from transformers.utils import logging

    save_detector(tmp_path)
    save_image(tmp_path / "images/1.png")
    expected = logging.get_verbosity(), logging.is_progress_bar_enabled()
    assert run_extract(tmp_path) == 0
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == expected
    assert FeatureStore(tmp_path / "features").spec.extractor == ""  # as in format version 1


def test_extract_rejects_changed_detector_weights(tmp_path, capsys):
    save_image(tmp_path / "images/1.png")
    for seed, status in enumerate([0, 2]):
        save_detector(tmp_path, seed=seed)
        assert run_extract(tmp_path) == status
    assert "have changed since" in capsys.readouterr().err
