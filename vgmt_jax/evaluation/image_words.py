"""Accuracy on target words that only the image can tell apart."""

import re
from collections.abc import Sequence

import numpy as np

from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.evaluation.results import ImageWordScores
from vgmt_jax.evaluation.shuffles import make_shuffles

type WordChoices = Sequence[Sequence[str]]  # groups of alternative translations of one word


def compute_choice_accuracy(
    hypotheses: Sequence[str], references: Sequence[str], choices: WordChoices
) -> float:
    """Returns the percentage of correct choices among the groups that occur in the references.

    A choice is correct if the hypothesis has the reference's word and none of its alternatives.
    """
    is_correct = []
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        hypothesis_words = set(re.findall(r"\w+", hypothesis))
        reference_words = set(re.findall(r"\w+", reference))
        for alternatives in choices:
            expected = reference_words.intersection(alternatives)
            if expected:
                is_correct.append(hypothesis_words.intersection(alternatives) == expected)
    return round(100 * float(np.mean(is_correct)), 2)


def evaluate_image_words(
    translator: Translator, split: Split, translations: Sequence[str], choices: WordChoices
) -> ImageWordScores:
    """Returns the accuracy of `translations`, and the mean accuracy over shuffles of the images."""
    shuffled_runs = [translations]  # a model that takes no image is unaffected by a shuffle
    if translator.model.sees_pictures:
        shuffled_runs = [
            translator.translate_split(shuffle, warn=False) for shuffle in make_shuffles(split)
        ]
    accuracies = [compute_choice_accuracy(run, split.target, choices) for run in shuffled_runs]
    return {
        "accuracy": compute_choice_accuracy(translations, split.target, choices),
        "shuffled": round(float(np.mean(accuracies)), 2),
    }
