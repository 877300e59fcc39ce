import json
import shutil

import numpy as np
import pytest

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.data import scenes
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.report import gather


def read_json(workdir, name):
    return json.loads((workdir / name).read_text())


def read_weights(workdir):
    return (workdir / "model/weights.safetensors").read_bytes()


def test_train_writes_results_records_translations_and_events(vtlm_run):
    results, stages = read_json(vtlm_run, "results.json"), read_json(vtlm_run, "run.json")["stages"]
    assert list(results) == ["test"]
    assert {"bleu", "chrf", "bleu_tokenized", "bleu_unaccented", "signature"} < set(results["test"])
    assert results["test"]["sentences"] == results["test"]["with_picture"] == 12
    assert len((vtlm_run / "translations/test.de").read_text().splitlines()) == 12
    for name, record in stages.items():
        assert (record["examples"], record["steps"], record["ending"]) == (96, 12, "schedule")
        assert list(record["validations"]) == ["6", "12"]
        (events,) = (vtlm_run / "tensorboard" / name).iterdir()
        assert b"train/" in events.read_bytes()
    assert stages["pretrain"]["validations"]["12"]["word_loss"] < np.log(500)


def test_train_with_raised_max_steps_equals_an_uninterrupted_run(vtlm_run, corpus, tmp_path):
    assert tiny.run_train("vtlm", corpus, tmp_path, "train.max_steps=4") == 0
    assert Translator.load(tmp_path / "model").translate(["A cat."], missing_images="text_only")[0]
    assert read_weights(tmp_path) != read_weights(vtlm_run)
    assert tiny.run_train("vtlm", corpus, tmp_path) == 0
    assert read_weights(tmp_path) == read_weights(vtlm_run)


@pytest.mark.slow
def test_quick_config_trains_bidirectionally_first_and_resumes_exactly(corpus, tmp_path):
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    assert tiny.run_train("transformer:quick", corpus, uninterrupted) == 0
    for max_steps in (3, 0):
        assert (
            tiny.run_train("transformer:quick", corpus, interrupted, f"train.max_steps={max_steps}")
            == 0
        )
    assert read_weights(interrupted) == read_weights(uninterrupted)
    stages = read_json(uninterrupted, "run.json")["stages"]
    examples = {name: record["examples"] for name, record in stages.items()}
    assert examples == {"both_ways": 192, "translation": 96}
    (run,) = gather.gather_runs([uninterrupted], {})
    assert run.system == "nmt in both directions, then nmt"
    assert run.steps == stages["both_ways"]["steps"] + stages["translation"]["steps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings", "stages"),
    [
        ("vtlm:best", (), ["pretrain", "both_ways", "finetune"]),
        ("imagit:best", tiny.IMAGIT_FLAGS, ["both_ways", "captioner", "translation"]),
    ],
)
def test_best_config_passes_weights_from_first_stage_to_last(
    config, settings, stages, corpus, tmp_path
):
    frozen = [f"{stages[-1]}.optimizer.learning_rate=0", f"{stages[1]}.optimizer.learning_rate=0"]
    assert tiny.run_train(config, corpus, tmp_path, "train.max_steps=2", *settings, *frozen) == 0
    assert list(read_json(tmp_path, "run.json")["stages"]) == stages
    first, last = (TrainedModel.load(tmp_path / name) for name in (stages[0], "model"))
    assert first.variables["params"]["word_bias"].any()  # it starts as zeros
    for name in ("words", "word_bias"):
        tiny.assert_close(*(model.variables["params"][name] for model in (first, last)), 0)


def test_rerun_skips_finished_stages_after_the_data_moves(vtlm_run, corpus, tmp_path, capsys):
    workdir, moved = (
        shutil.copytree(vtlm_run, tmp_path / "a"),
        shutil.copytree(corpus, tmp_path / "b"),
    )
    assert tiny.run_train("vtlm", moved, workdir, "train.log_every=1") == 0
    assert "finetune: finished at step 12" in capsys.readouterr().err
    assert read_json(workdir, "results.json") == read_json(vtlm_run, "results.json")


def test_rerun_rejects_another_experiment_with_the_difference(vtlm_run, corpus, tmp_path, capsys):
    workdir, other = (
        shutil.copytree(vtlm_run, tmp_path / "a"),
        shutil.copytree(corpus, tmp_path / "b"),
    )
    (other / "train.de").write_text((other / "train.de").read_text().replace("Hund", "Dackel"))
    assert tiny.run_train("vtlm", corpus, workdir, "seed=1") == 2
    assert "seed was 0, now 1" in capsys.readouterr().err
    assert tiny.run_train("vtlm", other, workdir) == 2
    assert "the train data of pretrain was" in capsys.readouterr().err
    assert tiny.run_train("vtlm", corpus, other) == 2
    assert "is not a work directory" in capsys.readouterr().err
    for name in ("run.json", "results.json", "vocabulary.model", "model/weights.safetensors"):
        assert (workdir / name).read_bytes() == (vtlm_run / name).read_bytes()


def test_train_rejects_an_invalid_test_set_before_training(corpus, tmp_path, capsys):
    misaligned = shutil.copytree(corpus, tmp_path / "corpus")
    (misaligned / "test.de").write_text("Nur eine Zeile.\n")
    assert tiny.run_train("vtlm", misaligned, tmp_path / "run") == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert not (tmp_path / "run/checkpoints").exists()


def test_init_step_selects_the_snapshot(vtlm_run, corpus, tmp_path, capsys):
    frozen = (
        "finetune.optimizer.learning_rate=0",
        "finetune.optimizer.muon_rate=0",
        "train.max_steps=1",
    )
    settings = (f"finetune.init={vtlm_run}/pretrain", "data.source=DE", "data.target=en", *frozen)
    assert tiny.run_train("tlm", corpus, tmp_path, *settings, "finetune.init_step=5") == 2
    assert "only at [6, 12]" in capsys.readouterr().err
    assert tiny.run_train("tlm", corpus, tmp_path, *settings, "finetune.init_step=6") == 0
    fine_tuned, snapshot = (
        TrainedModel.load(tmp_path / "model"),
        TrainedModel.load(vtlm_run / "pretrain", 6),
    )
    assert (fine_tuned.metadata.source, fine_tuned.metadata.target) == ("de", "en")
    layers = fine_tuned.variables["params"]["decoder"], snapshot.variables["params"]["encoder"]
    np.testing.assert_equal(*(stack["layers_0"]["feed_forward"] for stack in layers))


@pytest.mark.parametrize(("objective", "examples"), [("mlm", 40), ("tlm", 20)])
def test_stage_data_overrides_the_corpus(corpus, tmp_path, objective, examples):
    other = tmp_path / "other"
    scenes.write_corpus(other, seed=1, sizes={"train": 21 - (objective == "mlm"), "val": 4})
    if objective == "tlm":
        lines = (other / "train.en").read_text().splitlines()
        (other / "train.en").write_text("\n".join(["cat " * 101, *lines[1:]]))
    settings = (f"pretrain.data.dir={other}", f"pretrain.objective={objective}", "stages=pretrain")
    assert tiny.run_train("tlm", corpus, tmp_path / "run", *settings, "train.max_steps=1") == 0
    record = read_json(tmp_path / "run", "run.json")["stages"]["pretrain"]
    assert (record["examples"], record["too_long"]) == (examples, int(objective == "tlm"))


@pytest.mark.slow
def test_train_counts_sentences_without_images(corpus, tmp_path):
    partial = shutil.copytree(corpus, tmp_path / "corpus")
    for split in ("train", "val", "test"):
        names = (partial / f"{split}.images").read_text().splitlines()
        (partial / f"{split}.images").write_text("\n".join(names[:4] + ["gone"] * (len(names) - 4)))
    assert tiny.run_train("vtlm", partial, tmp_path / "run", "data.missing_images=text_only") == 0
    scores = read_json(tmp_path / "run", "results.json")["test"]
    assert (scores["sentences"], scores["with_picture"]) == (12, 4)
    assert read_json(tmp_path / "run", "run.json")["stages"]["finetune"]["with_picture"] == 4
