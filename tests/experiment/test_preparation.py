import json
import shutil

import numpy as np
import pytest

from tests import tiny
from vgmt_jax.data import scenes
from vgmt_jax.data.feature_store import FeatureStore, Picture, write_store
from vgmt_jax.errors import UserError
from vgmt_jax.experiment.config import load_config, parse_experiment
from vgmt_jax.experiment.preparation import prepare_stages
from vgmt_jax.experiment.workdir import open_workdir
from vgmt_jax.tokenization.tokenizer import MASK


def prepare_in(workdir, *settings, config="transformer"):
    overrides = dict(setting.split("=") for setting in settings)
    experiment = parse_experiment(load_config(config, overrides))
    with open_workdir(workdir, experiment) as opened:
        return prepare_stages(experiment, opened)


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def failed_run(tmp_path):
    with pytest.raises(UserError, match="missing"):
        prepare_in(tmp_path / "run", f"data.dir={tmp_path}/missing")
    return tmp_path / "run"


@pytest.mark.parametrize("name", ["corpus", "prepared", "model", "references", "checkpoints"])
def test_prepare_rejects_user_files_in_an_output_location(failed_run, corpus, name):
    directory = shutil.copytree(
        corpus, failed_run / name, ignore=shutil.ignore_patterns("features")
    )
    expected = read_tree(directory)
    with pytest.raises(UserError, match=f"run/{name}: .*move it"):
        prepare_in(failed_run)
    assert read_tree(directory) == expected


def test_prepare_reads_a_corpus_inside_the_work_directory(failed_run, corpus):
    directory = shutil.copytree(corpus, failed_run / "corpus")
    for _ in range(2):
        (stage,) = prepare_in(failed_run, f"data.dir={directory}")
        assert len(stage.train.examples) == 96


@pytest.mark.slow
def test_restarted_stage_keeps_user_files_and_drops_its_checkpoints(corpus, tmp_path):
    assert tiny.run_train("vtlm", corpus, tmp_path, "train.max_steps=1") == 0
    notes = [tmp_path / name / "finetune/notes.txt" for name in ("checkpoints", "tensorboard")]
    for path in notes:
        path.write_text("mine")
    assert tiny.run_train("vtlm", corpus, tmp_path, "train.max_steps=2") == 0
    assert [path.read_text() for path in notes] == ["mine", "mine"]
    assert not (tmp_path / "checkpoints/finetune/1").exists()


@pytest.mark.parametrize(("long_line_count", "word_count"), [(90, 101), (96, 1250)])
def test_prepare_rejects_a_corpus_that_is_mostly_too_long(
    corpus, tmp_path, long_line_count, word_count
):
    directory = shutil.copytree(corpus, tmp_path / "corpus")
    for language in ("en", "de"):
        lines = (directory / f"train.{language}").read_text().splitlines()
        lines[:long_line_count] = ["cat " * word_count] * long_line_count
        (directory / f"train.{language}").write_text("\n".join(lines))
    with pytest.raises(
        UserError, match=rf"train.en: {long_line_count} of 96 .* data.max_length=100"
    ):
        prepare_in(tmp_path / "run", f"data.dir={directory}")


def test_bidirectional_examples_have_masks_only_in_sources(corpus, tmp_path):
    settings = ("translation.both_ways=true", "data.degrade.colours=true")
    (stage,) = prepare_in(tmp_path, f"data.dir={corpus}", *settings)
    sources, targets = (
        [
            side.ids[start : start + n].tolist()
            for start, n in zip(side.starts, side.lengths, strict=True)
        ]
        for (side,) in stage.train.examples.sides
    )
    assert all(MASK in ids for ids in sources[:96])
    assert not any(MASK in ids for ids in targets)
    english = [stage.tokenizer.decode(ids, "en") for ids in targets[96:]]
    assert english == (corpus / "train.en").read_text().splitlines()


def test_prepare_records_that_training_lines_have_several_sentences(corpus, tmp_path):
    directory = shutil.copytree(corpus, tmp_path / "corpus")
    (directory / "train.en").write_text("A dog runs. A cat sleeps.\n" * 96)
    for index, (data, expected) in enumerate([(corpus, 1), (directory, 2)]):
        (stage,) = prepare_in(tmp_path / str(index), f"data.dir={data}")
        assert stage.metadata.max_sentences == expected


def test_validation_metric_selects_the_best_step(corpus, tmp_path, capsys):
    assert tiny.run_train("transformer", corpus, tmp_path, "translation.validation_metric=r@1") == 2
    assert "must be one of bleu_tokenized, bleu, " in capsys.readouterr().err
    assert (
        tiny.run_train("transformer", corpus, tmp_path, "translation.validation_metric=chrf") == 0
    )
    stage = json.loads((tmp_path / "run.json").read_text())["stages"]["translation"]
    best_chrf = max(metrics["chrf"] for metrics in stage["validations"].values())
    assert stage["validations"][str(stage["best_step"])]["chrf"] == best_chrf


def test_rerun_rejects_a_store_in_which_one_record_changed(vtlm_run, corpus, tmp_path, capsys):
    directory = shutil.copytree(
        corpus, tmp_path / "data", ignore=shutil.ignore_patterns("features")
    )
    original = FeatureStore(corpus / "features")
    with write_store(directory / "features", scenes.SPEC) as store:
        for index, name in enumerate(original.names):
            *fields, mask = (field[0] for field in original.lookup([index]))
            features, *others = (field[mask] for field in fields)
            store.add(Picture(name, features + np.float16(index == 1), *others))
    assert tiny.run_train("vtlm", directory, shutil.copytree(vtlm_run, tmp_path / "run")) == 2
    assert "the features of pretrain was" in capsys.readouterr().err
