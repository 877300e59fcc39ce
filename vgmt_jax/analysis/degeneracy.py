"""Detects degenerate model output, on which a test of image use is uninformative."""

from collections.abc import Sequence

import numpy as np

from vgmt_jax.analysis.probes import Probe
from vgmt_jax.data.splits import Split

MIN_BLEU = 3.0
MAX_DEGENERATE_FRACTION = 0.25  # of lines that are empty, or that repeat
MIN_DISTINCT_FRACTION = 0.5  # of the split's number of distinct sources or references
_MAX_EXCESS_REPETITION = 0.3  # over the reference's fraction of repeated n-grams
_NGRAM_LENGTH = 4  # characters, so that a script without spaces is covered


def find_degenerate_translations(
    translations: Sequence[str], split: Split, bleu: float
) -> str | None:
    """Returns why the translations are degenerate, or None if they are not."""
    line_count = len(translations)
    empty_count = sum(not any(map(str.isalnum, translation)) for translation in translations)
    if empty_count > MAX_DEGENERATE_FRACTION * line_count:
        return f"{empty_count} of {line_count} translations are empty."
    repeating_count = sum(
        _compute_repetition(translation) > _compute_repetition(reference) + _MAX_EXCESS_REPETITION
        for translation, reference in zip(translations, split.target, strict=True)
    )
    if repeating_count > MAX_DEGENERATE_FRACTION * line_count:
        return f"{repeating_count} of {line_count} translations repeat themselves."
    distinct_count = len(set(translations))
    expected_count = min(len(set(split.source)), len(set(split.target)))
    if distinct_count < MIN_DISTINCT_FRACTION * expected_count:
        return f"Its output is near-constant: {distinct_count} distinct in {line_count} lines."
    if bleu < MIN_BLEU:
        return f"Its BLEU is {bleu:.1f}, below {MIN_BLEU:g}."
    return None


def find_degenerate_predictions(probe: Probe) -> str | None:
    """Returns why a masked language model's predictions are degenerate, or None."""
    accuracy, baseline = probe.true.accuracy, probe.majority_accuracy
    assert baseline is not None
    if accuracy > baseline and np.isfinite(probe.true.perplexity):
        return None
    return (
        f"It predicts {accuracy:.1f}% of masked tokens, and a constant prediction scores "
        f"{baseline:.1f}%."
    )


def _compute_repetition(sentence: str) -> float:
    """Returns the fraction of character n-grams that occurred earlier in the sentence."""
    starts = range(len(sentence) - _NGRAM_LENGTH + 1)
    ngrams = [sentence[start : start + _NGRAM_LENGTH] for start in starts]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0
