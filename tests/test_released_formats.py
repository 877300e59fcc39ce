"""What an earlier release stored must open in this one.

`fixtures/v1` holds a store, model directories, work directories and model outputs of format version
1, made from random weights. They are never regenerated: a new version adds a directory beside them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.main import main
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.models.architectures.masked_lm import MaskedLMInputs
from vgmt_jax.models.noise import DropoutRates, TrainingRng
from vgmt_jax.objectives.imagit import (
    CaptioningLoss,
    DiscriminatorLoss,
    GeneratorLoss,
    ImagiTLossWeights,
)
from vgmt_jax.objectives.masked_lm import MaskedLMLoss
from vgmt_jax.objectives.masking import MaskingSettings
from vgmt_jax.objectives.subword_noise import SubwordSplitter
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.text_files import read_lines
from vgmt_jax.tokenization.tokenizer import PAD

V1 = Path(__file__).parent / "fixtures/v1"
FLAGS = read_lines(V1 / "flags.txt")


def test_feature_store_opens():
    store = FeatureStore(V1 / "corpus/features")
    regions = store.lookup([store.find("test-0")])
    assert regions.features.shape == (1, 6, 64)
    assert {"man", "woman"} & {store.spec.labels[label] for label in regions.labels[regions.mask]}


@pytest.mark.parametrize(
    "name", ["mmt", "imagit", "gated_fusion", "multimodal_attention", "imported"]
)
def test_model_directory_translates_as_released(name):
    sentences, images = (read_lines(V1 / f"corpus/test.{kind}") for kind in ("en", "images"))
    translations = Translator.load(V1 / name).translate(sentences, images, V1 / "corpus/features")
    assert translations == read_lines(V1 / f"{name}.de")


def test_work_directory_resumes_from_its_checkpoint(tmp_path, capsys):
    workdir = shutil.copytree(V1 / "run", tmp_path / "run")
    data = f"--config.data.dir={V1}/corpus"
    assert main(["train", *FLAGS, data, f"--workdir={workdir}", "--config.train.max_steps=2"]) == 0
    assert "translation: resumes at step 1" in capsys.readouterr().err
    before, after = (
        Translator.load(run / "model").trained.variables for run in (V1 / "run", workdir)
    )
    tiny.assert_close(after, before)  # its learning rates are all but 0


@pytest.mark.parametrize("snapshot_step", [0, 3])
def test_pretrained_model_loads_with_its_snapshot(snapshot_step):
    model = TrainedModel.load(V1 / "masked_lm", snapshot_step)
    assert {"encoder", "label_head", "word_bias", "words"} == set(model.variables["params"])


@pytest.mark.slow
def test_imagit_work_directory_resumes_to_the_released_metrics(tmp_path, capsys):
    workdir = shutil.copytree(V1 / "imagit_run", tmp_path / "run")
    flags = read_lines(V1 / "imagit_flags.txt")
    data = [f"--config.data.dir={V1}/corpus", f"--config.data.features={V1}/corpus/features"]
    assert main(["train", *flags, *data, f"--workdir={workdir}"]) == 0
    assert "translation: resumes at step 1" in capsys.readouterr().err
    expected = json.loads((V1 / "imagit_resumed_validations.json").read_text())["2"]
    stage = json.loads((workdir / "run.json").read_text())["stages"]["translation"]
    assert {key: stage["validations"]["2"][key] for key in expected} == pytest.approx(
        expected, abs=1e-5
    )


def build_objectives(architecture, model):
    if architecture == "masked_lm":
        return [MaskedLMLoss(model, MaskingSettings())]
    halves = np.full((tiny.VOCABULARY, 2, 2), PAD, np.int32)
    halves[20:] = [[14, 15], [16, 17]]
    translation = TranslationLoss(model, 0.1, SubwordSplitter(halves, 0.2, 512))
    if architecture != "imagit":
        return [translation]
    weights = ImagiTLossWeights()
    return [
        CaptioningLoss(model),
        DiscriminatorLoss(model, weights),
        GeneratorLoss(model, weights, translation),
    ]


@pytest.mark.parametrize(
    "architecture", ["nmt", "mmt", "gated_fusion", "multimodal_attention", "imagit", "masked_lm"]
)
def test_logits_and_training_losses_equal_the_released_outputs(architecture):
    """The losses use dropout, masking and subword noise, so they also guard the random streams."""
    model, variables = tiny.build_tiny_model(architecture)
    objectives = build_objectives(architecture, model)

    def compute_outputs(variables, batch):
        if architecture == "masked_lm":
            logits, _ = model.apply(variables, MaskedLMInputs(batch.source, None, batch.regions))
        else:
            logits = model.apply(variables, batch)
        outputs = {f"{architecture}/logits": logits}
        for index, objective in enumerate(objectives):
            rng = TrainingRng(tiny.make_rng(4).keys, DropoutRates(0.1, 0.1, 0.1))
            for name, average in objective(variables, batch, rng).metrics.items():
                outputs[f"{architecture}/{index}/{name}"] = average.compute()
        return outputs

    batch = tiny.make_batch(4, joined=architecture == "masked_lm")
    with np.load(V1 / "outputs.npz") as released:
        expected = {key: released[key] for key in released if key.split("/")[0] == architecture}
    tiny.assert_close(tiny.jit_on_devices(compute_outputs)(variables, batch), expected, 1e-5)
