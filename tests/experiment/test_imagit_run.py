import json

import numpy as np
import pytest

from tests import tiny
from tests.data.test_captions import write_coco
from vgmt_jax import Translator
from vgmt_jax.main import main
from vgmt_jax.model_io import TrainedModel


def load_params(directory):
    return TrainedModel.load(directory).variables["params"]


def test_imagit_translates_without_features_or_training_modules(imagit_run, corpus):
    sentences = (corpus / "test.en").read_text().splitlines()
    translator = Translator.load(imagit_run / "model")
    together = translator.translate(sentences)
    assert together == (imagit_run / "translations/test.de").read_text().splitlines()
    assert together == [translator.translate([sentence])[0] for sentence in sentences]
    assert not {"discriminator", "captioner"} & set(load_params(imagit_run / "model"))


def test_results_and_evaluate_include_retrieval_with_its_chance_level(imagit_run, corpus, capsys):
    results = json.loads((imagit_run / "results.json").read_text())
    retrieval = results["test"]["retrieval"]
    assert (retrieval["pool"], retrieval["chance"]["r@5"]) == (12, 41.67)
    flags = [f"--model={imagit_run}/model", f"--data={corpus}", f"--features={corpus}/features"]
    assert main(["evaluate", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == results


def test_imagit_logs_every_loss(imagit_run):
    (events,) = (imagit_run / "tensorboard/translation").iterdir()
    for loss in (
        "translation",
        "captioning",
        "adversarial",
        "kl",
        "ranking",
        "discriminator",
        "mismatch",
    ):
        assert f"train/{loss}_loss".encode() in events.read_bytes()


def test_imagit_resumes_optimizers_and_batch_norm_exactly(imagit_run, corpus, tmp_path):
    assert tiny.run_train("imagit", corpus, tmp_path, "train.max_steps=12", *tiny.IMAGIT_FLAGS) == 0
    assert (
        json.loads((tmp_path / "run.json").read_text())["stages"]["translation"]["ending"] == "cap"
    )
    assert tiny.run_train("imagit", corpus, tmp_path, *tiny.IMAGIT_FLAGS) == 0
    resumed, uninterrupted = (run / "model/weights.safetensors" for run in (tmp_path, imagit_run))
    assert resumed.read_bytes() == uninterrupted.read_bytes()


def test_imagit_task_rejects_an_untrained_captioner(corpus, tmp_path, capsys):
    assert tiny.run_train("imagit", corpus, tmp_path, "translation.init=pretrain") == 2
    assert "no trained captioner" in capsys.readouterr().err


@pytest.mark.slow
def test_imagit_config_adds_vtlm_init_and_external_captions(vtlm_run, corpus, tmp_path):
    coco, run = write_coco(tmp_path / "captions.json"), tmp_path / "run"
    flags = (
        f"captioner.init={vtlm_run}/pretrain",
        "translation.init=imagine",
        f"imagine.data.dir={coco}",
    )
    assert tiny.run_train("imagit", corpus, run, *flags, "train.max_steps=2") == 0
    pretrained, started, imagining = map(
        load_params, (vtlm_run / "pretrain", run / "captioner", run / "imagine")
    )
    layer = pretrained["encoder"]["layers_0"]
    np.testing.assert_equal(started["encoder"]["layers_0"], layer)
    np.testing.assert_equal(
        started["decoder"]["layers_0"]["cross_attention"], layer["self_attention"]
    )
    for submodule in ("decoder", "aggregation", "captioner"):
        np.testing.assert_equal(imagining[submodule], started[submodule])
    assert not np.array_equal(*(p["generator"]["seed"]["kernel"] for p in (imagining, started)))
