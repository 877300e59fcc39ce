"""Multimodal lexical translation accuracy (Lala and Specia 2018)."""

import html
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vgmt_jax.errors import UserError
from vgmt_jax.metrics.results import LexicalScores
from vgmt_jax.metrics.tokenization import ScoringTokenizer
from vgmt_jax.text_files import normalize_text, read_lines
from vgmt_jax.tokenization.moses import extract_alphanumerics

logger = logging.getLogger(__name__)

_FIELD_NAMES = ("word", "translation", "source", "reference", "image")


class _Entry(NamedTuple):
    """One ambiguous word of an MLT file."""

    line_number: int
    translation: str
    reference_key: str  # the reference's letters and digits, so that tokenization does not matter


def compute_lexical_accuracy(
    hypotheses: Sequence[str], references: Sequence[str], path: Path, tokenizer: ScoringTokenizer
) -> LexicalScores:
    """Computes the percentage of ambiguous words whose translation is a token of the hypothesis.

    Args:
        hypotheses: Tokenized lowercase translations.
        references: Their tokenized lowercase references, by which entries are matched to them.
        path: An MLT file, or a directory, of which the first file whose entries all match this
            test set is used.
        tokenizer: The test set's tokenizer. A translation that it splits into characters must
            occur as consecutive tokens.

    Returns:
        The accuracy and the number of words; empty if no file of a directory matches.
    """
    padded_hypotheses: dict[str, str] = {}  # by reference key; the spaces delimit every token
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        padded_hypotheses.setdefault(extract_alphanumerics(reference), f" {hypothesis} ")
    for file in _list_files(path, tokenizer) if path.is_dir() else [path]:
        entries = _read_entries(file)
        unmatched = [entry for entry in entries if entry.reference_key not in padded_hypotheses]
        if entries and not unmatched:
            correct_count = 0
            for entry in entries:
                expected = f" {tokenizer.split_characters(entry.translation)} "
                if expected in padded_hypotheses[entry.reference_key]:
                    correct_count += 1
            accuracy = round(100 * correct_count / len(entries), 4)
            return {"mlt_accuracy": accuracy, "mlt_words": len(entries)}
        if file == path:
            if not entries:
                raise UserError(f"{path}: is empty")
            raise UserError(
                f"{path}, line {unmatched[0].line_number}: the reference is not in this test set"
            )
    logger.info("%s: no MLT file matches this test set of %d sentences", path, len(references))
    return {}


def _list_files(directory: Path, tokenizer: ScoringTokenizer) -> list[Path]:
    """Returns the files named for the target language, such as `ende_test2016.txt`."""
    markers = (f"{tokenizer.language}_", f"{tokenizer.tag.lower()}_")
    return sorted(
        file
        for file in directory.glob("*.txt*")
        if any(marker in file.name.lower() for marker in markers)
    )


def _read_entries(path: Path) -> list[_Entry]:
    entries = []
    for line_number, line in enumerate(read_lines(path), 1):
        fields = [html.unescape(field).strip().lower() for field in normalize_text(line).split("|")]
        if len(fields) == len(_FIELD_NAMES):
            _, translation, _, reference, _ = fields
            entries.append(_Entry(line_number, translation, extract_alphanumerics(reference)))
        elif line:
            raise UserError(
                f"{path}, line {line_number}: has {len(fields)} fields; expected "
                f"`{' | '.join(_FIELD_NAMES)}`"
            )
    return entries
