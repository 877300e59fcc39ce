import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests import tiny
from tests.features.test_convert import train_on_store
from vgmt_jax import Translator
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.errors import UserError
from vgmt_jax.features.images import read_image
from vgmt_jax.main import main

pytestmark = pytest.mark.slow

TWO_DOGS, TERRIER, GIRL = "1001773457.jpg", "1009434119.jpg", "1002674143.jpg"


def run_extract(images, output):
    command = [
        sys.executable,
        "-m",
        "vgmt_jax.main",
        "extract",
        f"--images={images}",
        f"--output={output}",
    ]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_extract_detects_objects_reports_unreadable_files_and_resumes(real_data, tmp_path):
    images, output = tmp_path / "my images", tmp_path / "features"
    images.mkdir()
    shutil.copy(real_data / "flickr/images-224" / TWO_DOGS, images)
    (images / "broken.jpg").write_bytes((images / TWO_DOGS).read_bytes()[:900])
    first = run_extract(images, output)
    assert first.returncode == 2
    assert "1 unreadable (broken.jpg)" in first.stderr.splitlines()[-1]  # it is the last line

    (images / "broken.jpg").unlink()
    shutil.copy(images / TWO_DOGS, images / "again.jpg")
    for name in (TERRIER, GIRL):
        shutil.copy(real_data / "flickr/images-224" / name, images)
    second = run_extract(images, output)
    assert second.returncode == 0
    assert "4 images, 3 not yet" in second.stderr

    store = FeatureStore(output)
    regions = store.lookup([store.find(TWO_DOGS), store.find("again")])
    assert regions.features.shape == (2, 36, 256)
    assert [store.spec.labels[label] for label in regions.labels[0, :2]] == ["dog", "dog"]
    assert (np.diff(regions.scores) <= 0).all()
    np.testing.assert_allclose(regions.features[0, :2], regions.features[1, :2], atol=0.01)
    # The terrier runs right of the center and above it: ymin, xmin, ymax, xmax.
    terrier = store.lookup([store.find(TERRIER)]).boxes[0, 0]
    np.testing.assert_allclose(terrier, [0.3, 0.5, 0.55, 0.8], atol=0.05)


def test_fold_batch_norms_changes_no_region(real_data, monkeypatch):
    from vgmt_jax.features import detr_model

    pixels = np.stack([read_image(real_data / "flickr/images-224" / TWO_DOGS, 800)])
    folded = detr_model.DetrModel("facebook/detr-resnet-50", 5)
    monkeypatch.setattr(detr_model, "fold_batch_norms", lambda model: None)
    plain = detr_model.DetrModel("facebook/detr-resnet-50", 5)
    assert "FrozenBatchNorm" in str(plain._module)
    assert "FrozenBatchNorm" not in str(folded._module)
    tiny.assert_close(folded.detect_regions(pixels), plain.detect_regions(pixels), tolerance=1e-3)


def test_translator_scores_images_as_their_store(real_data, tmp_path):
    images, features, names = tmp_path / "images", tmp_path / "features", [TWO_DOGS, TERRIER, GIRL]
    images.mkdir()
    for name in names:
        shutil.copy(real_data / "flickr/images-224" / name, images)
    assert main(["extract", f"--images={images}", f"--output={features}"]) == 0
    assert train_on_store(tmp_path, "mmt", "train.max_steps=1")
    translator, text = Translator.load(tmp_path / "run/model"), (["A dog."] * 3, ["Ein Hund."] * 3)
    expected = translator.score(*text, names, features)
    assert len(set(expected)) == 3
    assert translator.score(*text, [images / name for name in names]) == pytest.approx(expected)
    assert translator.score(*text, [name[:-4] for name in names], images) == pytest.approx(expected)
    pil_images = [Image.open(images / name).convert("RGB") for name in names]
    assert translator.score(*text, pil_images) == pytest.approx(expected)
    with pytest.raises(UserError, match="line 2: 1 of 2 images"):
        translator.translate(["A dog."] * 2, [images / GIRL, "gone.jpg"])
