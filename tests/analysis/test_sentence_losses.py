"""The forced-decoding losses on which the wrong-image and contrastive tests rest."""

import json

import numpy as np

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.decoding.forced import compute_sentence_losses
from vgmt_jax.evaluation.contrastive import compute_contrastive_accuracy, read_contrastive_pairs


def test_sentence_losses_average_to_validation_loss(vtlm_run, read_split):
    translator, split = Translator.load(vtlm_run / "model"), read_split("val")
    stage = json.loads((vtlm_run / "run.json").read_text())["stages"]["finetune"]
    expected = stage["validations"][str(stage["best_step"])]["translation_loss"]
    lengths = [len(token_ids) + 1 for token_ids in translator.tokenizer.encode(split.target, "de")]
    losses = compute_sentence_losses(translator.members, split)
    tiny.assert_close(np.average(losses, weights=lengths), expected)


def test_contrastive_accuracy_is_50_for_text_only_model_on_mirrored_pairs(
    text_run, read_split, tmp_path
):
    translator, split = Translator.load(text_run / "model"), read_split("test")
    (tmp_path / "src.en").write_text("\n".join(np.repeat(split.source[::2], 2)))
    (tmp_path / "correct.de").write_text("\n".join(split.target))

    def score_against(incorrect_translations):
        (tmp_path / "incorrect.de").write_text("\n".join(incorrect_translations))
        pairs = read_contrastive_pairs(tmp_path, "en", "de", None, "error")
        return compute_contrastive_accuracy(translator, *pairs)

    mirrored = [split.target[index ^ 1] for index in range(12)]
    assert score_against(mirrored) == {"sentences": 12, "contrastive_accuracy": 50}
    assert score_against(["z z z z z"] * 12)["contrastive_accuracy"] == 100
