"""Checks the text that a caller gives, and warns about lines whose translation may lose content."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.search import Hypothesis
from vgmt_jax.decoding.search_sizes import compute_max_lengths
from vgmt_jax.errors import UserError, format_list
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def list_strings(values: Iterable[str], name: str) -> list[str]:
    """Returns an iterable of strings as a list. Error messages call it `name`."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UserError(f"{name}: expected a list of strings, not {type(values).__name__}")
    strings = list(values)
    for index, value in enumerate(strings):
        if not isinstance(value, str):
            raise UserError(f"{name}[{index}]: expected a string, not {value!r:.60}")
    return strings


def list_translations(translations: Iterable[str], sentence_count: int) -> list[str]:
    """Returns given translations as a list, and checks that there is one per sentence."""
    strings = list_strings(translations, "translations")
    if len(strings) != sentence_count:
        raise UserError(f"translations: {len(strings)} translations for {sentence_count} sentences")
    return strings


def warn_about_unseen_characters(
    split: Split, source_ids: Sequence[list[int]], tokenizer: Tokenizer
) -> None:
    """Logs the lines with characters that the training text did not have."""
    descriptions = []
    for line, token_ids in zip(split.line_numbers, source_ids, strict=True):
        if characters := tokenizer.find_unseen_characters(token_ids):
            descriptions.append(f"line {line} ({characters[:10]})")
    if descriptions:
        message = "%s: characters that the model never saw may be lost on %d lines: %s"
        logger.warning(message, split.origin, len(descriptions), format_list(descriptions))


def warn_about_truncation(
    split: Split,
    source_ids: Sequence[list[int]],
    hypotheses: Sequence[list[Hypothesis]],
    model: TranslationModel,
) -> None:
    """Logs the lines whose best hypothesis has the maximum length."""
    max_lengths = compute_max_lengths(np.array([len(ids) for ids in source_ids]), model)
    lengths = [len(nbest[0].token_ids) if nbest else 0 for nbest in hypotheses]
    if lines := split.line_numbers[lengths == max_lengths].tolist():
        message = "%s: %d translations reached the length limit and stop there: line %s"
        logger.warning(message, split.origin, len(lines), format_list(lines))
