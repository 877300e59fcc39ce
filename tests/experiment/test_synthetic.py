import json
import shutil
from unittest import mock

import numpy as np
import pytest

from tests import tiny
from vgmt_jax.data.examples import collate
from vgmt_jax.experiment.config import load_config, parse_experiment
from vgmt_jax.experiment.preparation import prepare_stages
from vgmt_jax.experiment.synthetic import add_synthetic_pairs
from vgmt_jax.experiment.workdir import open_workdir
from vgmt_jax.model_io import TrainedModel
from vgmt_jax.tokenization.tokenizer import NUM_SPECIAL_TOKENS

DICTIONARY = {
    ("translation", "en", "de", "A cat."): "Eine Katze.",
    ("both_ways", "de", "en", "Ein Ball."): "A ball.",
}


@pytest.fixture
def directory(corpus, tmp_path):
    directory = shutil.copytree(corpus, tmp_path / "corpus")
    translated, *held_out = (
        (directory / name).read_text().splitlines()[0] for name in ("train.en", "val.de", "test.de")
    )
    (directory / "mono.en").write_bytes(
        f"\ufeff{translated}\r\n\r\nA cat.\r\n{'cat ' * 60}".encode()
    )
    (directory / "MONO.DE").write_text("\n".join(["Ein Ball.", *held_out]))
    return directory


class DictionaryTranslator:
    """Stands in for `Translator`. A teacher's only weight is named after its stage."""

    def __init__(self, teacher, precision):
        self.key = (*teacher.variables["params"], teacher.metadata.source, teacher.metadata.target)

    def translate_split(self, split, warn):
        return [DICTIONARY[*self.key, sentence] for sentence in split.source]


def make_teacher(stage):
    return TrainedModel(stage.metadata, stage.tokenizer, {"params": {stage.name: np.zeros(1)}})


def decode_examples(stage):
    """Each example's sides, as (language, sentence)."""
    slots = np.arange(len(stage.train.examples))[:, None]

    def decode_side(text):
        for tokens, languages in zip(text.tokens, text.languages, strict=True):
            sentence = stage.tokenizer.decode(tokens[tokens >= NUM_SPECIAL_TOKENS].tolist(), "")
            yield stage.metadata.model.languages[languages[0]], sentence

    return list(
        zip(
            *(decode_side(collate(side, slots, 64)) for side in stage.train.examples.sides),
            strict=True,
        )
    )


def test_add_synthetic_pairs_translates_each_new_sentence_once(directory, tmp_path):
    experiment = parse_experiment(load_config("transformer:best", {"data.dir": directory}))
    with open_workdir(tmp_path / "run", experiment) as workdir:
        first, second, stage = prepare_stages(experiment, workdir)
    with (
        mock.patch.object(TrainedModel, "load", {first.directory: make_teacher(first)}.get),
        mock.patch(
            "vgmt_jax.experiment.synthetic.Translator", side_effect=DictionaryTranslator
        ) as translator_type,
    ):
        augmented, cached = (
            add_synthetic_pairs(stage, [first, second], make_teacher(second), "float32", tmp_path)
            for _ in range(2)
        )
    assert translator_type.call_count == 2
    added = [(("en", "A cat."), ("de", "Eine Katze.")), (("en", "A ball."), ("de", "Ein Ball."))]
    assert decode_examples(augmented) == decode_examples(cached) == decode_examples(stage) + added
    assert augmented.train.num_too_long == 1


def test_rerun_rejects_changed_monolingual_text(directory, tmp_path, capsys):
    (directory / "mono.en").write_text("cat " * 60)  # nothing in this file is short enough
    settings = ("train.max_steps=1", "train.score_tests=false")
    assert tiny.run_train("transformer:best", directory, tmp_path / "run", *settings) == 0
    stages = json.loads((tmp_path / "run/run.json").read_text())["stages"]
    counts = {name: record["examples"] + record["too_long"] for name, record in stages.items()}
    assert counts == {"both_ways": 192, "translation": 96, "synthetic": 96 + 2}
    (directory / "MONO.DE").write_text("Ein Hund.\n")
    assert tiny.run_train("transformer:best", directory, tmp_path / "run") == 2
    assert "the untranslated text of synthetic was" in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting", ["both_ways.both_ways=0", "both_ways.data.target=fr", "translation.data.target=fr"]
)
def test_synthetic_stage_rejects_a_teacher_of_another_direction(
    setting, directory, tmp_path, capsys
):
    assert tiny.run_train("transformer:best", directory, tmp_path / "run", setting) == 2
    assert "config.synthetic.synthetic: needs an earlier stage" in capsys.readouterr().err
