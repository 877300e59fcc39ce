"""The Python interface, with a task and an architecture that are registered as a user's are."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import vgmt_jax
from tests import tiny
from vgmt_jax.errors import UserError
from vgmt_jax.main import main
from vgmt_jax.models.architectures.nmt import NMTModel
from vgmt_jax.models.auxiliary import add_loss
from vgmt_jax.registry import ARCHITECTURES, TASKS
from vgmt_jax.settings import Settings, Weight
from vgmt_jax.tasks.translation import TranslationSettings, TranslationTask
from vgmt_jax.training.updates import UpdateSpec


class PenaltyOptions(Settings, frozen=True):
    weight: Weight = 0.5
    layers: tuple[int, ...] = (0,)


class PenalizedModel(NMTModel):
    options: PenaltyOptions
    options_type = PenaltyOptions

    def encode(self, source, regions, rng):
        memory = super().encode(source, regions, rng)
        squares = (memory.vectors**2).mean(axis=-1)
        add_loss(self, "penalty", squares, memory.segments > 0, self.options.weight)
        return memory


class PartialSettings(TranslationSettings, frozen=True):
    submodule: str = "decoder"


class PartialTask(TranslationTask):
    settings_type = PartialSettings

    def build_update_specs(self, inputs):
        optimizers = {(self.settings.submodule,): self.settings.optimizer}
        return [UpdateSpec(self.build_translation_loss(inputs), optimizers)]


@pytest.fixture
def plugin():
    vgmt_jax.register_architecture("penalized")(PenalizedModel)
    vgmt_jax.register_task("partial")(PartialTask)
    yield
    ARCHITECTURES._classes.pop("penalized", None)
    TASKS._classes.pop("partial", None)


def test_train_and_evaluate_return_what_results_json_holds(text_run, corpus, tmp_path):
    results = vgmt_jax.train(tiny.load_tiny_config("transformer", corpus), str(tmp_path))
    assert results == json.loads((text_run / "results.json").read_text())
    assert vgmt_jax.evaluate(tmp_path / "model", data=str(corpus)) == results
    hypotheses = (tmp_path / "translations/test.de").read_text().splitlines()
    scores = vgmt_jax.compute_scores(hypotheses, corpus / "test.de", language="de")
    assert scores == results["test"]


def test_print_config_lists_the_settings_of_plugins(plugin, capsys):
    settings = ["options.penalized.layers=1,2", "translation.submodule=encoder"]
    settings += ["translation.architecture=penalized", "translation.objective=partial"]
    flags = [f"--config.{setting}" for setting in settings]
    assert main(["train", "--config=transformer", "--print_config", *flags]) == 0
    expected = {*flags, "--config.options.penalized.weight=0.5"}
    assert expected <= set(capsys.readouterr().out.splitlines())


def test_train_uses_and_records_the_settings_of_plugins(plugin, text_run, corpus, tmp_path):
    settings = ("translation.objective=partial", f"translation.init={text_run}/model")
    config = tiny.load_tiny_config(
        "transformer", corpus, *settings, "train.max_steps=2", "train.score_tests=false"
    )
    config.translation.architecture = "penalized"
    config.translation.submodule = "encoder"
    config.options.penalized.weight = 2.0
    vgmt_jax.train(config, tmp_path)

    record = json.loads((tmp_path / "run.json").read_text())
    assert record["config"]["options"] == {"penalized": {"weight": 2.0, "layers": [0]}}
    assert record["config"]["stages"]["translation"]["submodule"] == "encoder"
    assert record["stages"]["translation"]["validations"]["2"]["penalty_loss"] > 0
    initial, trained = (
        vgmt_jax.Translator.load(run / "model").trained.variables["params"]
        for run in (text_run, tmp_path)
    )
    tiny.assert_close(trained["decoder"], initial["decoder"], 0)
    with pytest.raises(AssertionError):
        tiny.assert_close(trained["encoder"], initial["encoder"], 0)

    config.options.penalized.weight = 3.0
    with pytest.raises(UserError, match=r"options.penalized.weight was 2.0, now 3.0"):
        vgmt_jax.train(config, tmp_path)
    del TASKS._classes["partial"]  # the model needs only its architecture
    assert vgmt_jax.evaluate(tmp_path / "model", corpus, splits="val")["val"]["sentences"] == 8
    del ARCHITECTURES._classes["penalized"]
    with pytest.raises(UserError, match=f"--plugin={__name__}"):
        vgmt_jax.Translator.load(tmp_path / "model")


GLOBAL_STATE_PROGRAM = """
import gc, logging, os, signal, sys, warnings
import flax.linen, jax, scipy.sparse, tqdm

def read_state():
    logger = logging.getLogger()
    return (
        dict(jax.config.values), dict(os.environ), gc.get_threshold(), list(sys.path),
        list(logger.handlers), logger.level, logging.getLogger("absl").level,
        signal.getsignal(signal.SIGTERM), vars(tqdm.tqdm).get("_lock"), sys.unraisablehook,
    )

jax.devices()
before = read_state()
import vgmt_jax
vgmt_jax.Translator.load(sys.argv[1])
assert read_state() == before
"""


def test_import_and_load_change_no_global_setting(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    model = Path(__file__).parents[1] / "fixtures/v1/mmt"
    assert subprocess.run([sys.executable, "-c", GLOBAL_STATE_PROGRAM, model]).returncode == 0
