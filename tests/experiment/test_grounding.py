import json
import shutil

import pytest

from tests import tiny
from vgmt_jax.data.feature_store import FeatureSpec, FeatureStore, Picture, write_store
from vgmt_jax.model_io import TrainedModel

pytestmark = pytest.mark.slow


def test_masked_training_on_unlabeled_features_with_missing_images(corpus, tmp_path):
    """Pre-trains by feature regression, then trains both ways with every augmentation."""
    shutil.copytree(corpus, tmp_path / "corpus", ignore=shutil.ignore_patterns("features"))
    store = FeatureStore(corpus / "features")
    missing = (corpus / "train.images").read_text().split()[32:]
    spec = FeatureSpec("grid", store.spec.width, store.spec.regions, has_boxes=False)
    with write_store(tmp_path / "corpus/features", spec) as writer:
        for index, name in enumerate(store.names):
            if name not in missing:
                writer.add(Picture(name, store.lookup([index]).features[0]))
    finetune = ["architecture=doubly_attentive", "both_ways=true", "split_rate=0.1"]
    finetune += ["source_masking.word_rate=0.5", "image_dropout=0.2", "blank_image_rate=0.1"]
    finetune += ["image_repeats=3", "epochs=1", "validations=1"]
    settings = ["data.missing_images=text_only", "pretrain.data.missing_images=skip"]
    settings += ["train.max_steps=10", "train.log_every=1", "train.score_tests=false"]
    settings += [f"finetune.{setting}" for setting in finetune]
    assert tiny.run_train("vtlm", tmp_path / "corpus", tmp_path / "run", *settings) == 0

    record = json.loads((tmp_path / "run/run.json").read_text())["stages"]["finetune"]
    assert record["schedule_steps"] == 2 * (3 * 32 + 64) // 16
    (events,) = (tmp_path / "run/tensorboard/pretrain").iterdir()
    assert b"feature_loss" in events.read_bytes()
    variables = TrainedModel.load(tmp_path / "run/model").variables
    assert variables["params"]["decoder"]["layers_0"]["gate_scale"].all()
    assert variables["constants"]["region_projection"]["mean"].all()
