"""Experiments as users start them, each in a process of its own."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests import tiny
from vgmt_jax.data import scenes
from vgmt_jax.data.feature_store import FeatureSpec, FeatureStore, Picture, write_store

pytestmark = pytest.mark.slow

VGMT = [sys.executable, "-m", "vgmt_jax.main"]


def train_and_read_scores(config, workdir, *settings):
    flags = [f"--config.{setting}" for setting in settings]
    subprocess.run(
        [*VGMT, f"--config=configs/{config}.py", f"--workdir={workdir}", *flags], check=True
    )
    return json.loads((workdir / "results.json").read_text())["test"]


def analyze_and_read_verdict(workdir, corpus):
    flags = [f"--model={workdir}/model", f"--data={corpus}", f"--features={corpus}/features"]
    subprocess.run([*VGMT, "analyze", *flags], check=True)
    return json.loads((workdir / "analysis/model.json").read_text())["verdict"]


def test_demo_translates_well_and_uses_the_image(tmp_path):
    scores = train_and_read_scores("vtlm", tmp_path)
    assert scores["bleu"] > 80
    assert scores["picture_words"]["accuracy"] >= 95
    assert 43 < scores["picture_words"]["shuffled"] < 57
    assert analyze_and_read_verdict(tmp_path, tmp_path / "corpus") == "uses the image"


def test_text_only_model_is_at_chance_on_image_words(tmp_path):
    scores = train_and_read_scores("tlm", tmp_path, "model.layers=1")
    assert scores["bleu"] > 60
    assert 43 < scores["picture_words"]["accuracy"] < 57


def test_verdict_is_negative_for_random_features(tmp_path):
    corpus, random = tmp_path / "corpus", np.random.default_rng(0)
    scenes.write_corpus(corpus)
    names = FeatureStore(corpus / "features").names
    shutil.rmtree(corpus / "features")
    with write_store(corpus / "features", FeatureSpec("noise", 64, 6, has_boxes=False)) as store:
        for name in names:
            store.add(Picture(name, random.normal(size=(6, 64))))
    flags = (f"data.dir={corpus}", f"data.features={corpus}/features", "model.layers=1")
    assert train_and_read_scores("vtlm", tmp_path / "run", *flags)["bleu"] > 40
    assert analyze_and_read_verdict(tmp_path / "run", corpus) != "uses the image"


def test_imagit_retrieves_scenes_above_chance(tmp_path):
    retrieval = train_and_read_scores("imagit", tmp_path)["retrieval"]
    assert retrieval["pool"] >= 500
    assert retrieval["r@10"] > 50 * retrieval["chance"]["r@10"]


def test_training_on_a_small_store_logs_its_devices_and_needs_no_tensorflow(corpus, tmp_path):
    command = tiny.make_command("sys.modules['tensorflow'] = None")
    flags = tiny.make_train_flags("mmt", corpus, tmp_path, "train.max_steps=2")
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Training on 1 x cpu in float32" in result.stderr
    assert list(tmp_path.glob("tensorboard/translation/events.out.tfevents.*"))
