"""Sentence boundaries. A model trained on single sentences omits most of a longer line."""

import itertools
from collections.abc import Sequence

import numpy as np
import regex
import sentencex

from vgmt_jax.text_files import normalize_text
from vgmt_jax.tokenization.languages import get_base_language

type Span = tuple[int, int]  # start and end character offsets

# A sentence count is common if at least this fraction of the lines have as many sentences.
_MIN_LINE_FRACTION = 0.05
_MAX_SAMPLE_LINES = 20_000
_LETTER = regex.compile(r"\p{Letter}")
_UNSPACED_END = regex.compile(r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\uff01\uff0e\uff1f]$")


def find_segments(line: str, language: str, max_sentences: int = 1) -> list[Span]:
    """Partitions a normalized line into segments of at most `max_sentences` sentences.

    Text without a letter, such as a list number or a closing quote, is not counted as a sentence.

    Returns:
        The segments' character offsets, without the spaces between them. A blank line has one.
    """
    boundaries, offset = [0], 0
    has_letter = False
    for sentence in sentencex.segment(get_base_language(language), line):
        start = line.index(sentence, offset)
        offset = start + len(sentence)
        if _LETTER.search(sentence):
            if has_letter:
                boundaries.append(start)
            has_letter = True
    spans = itertools.pairwise([*boundaries[::max_sentences], len(line)])
    return [(start, start + len(line[start:end].rstrip())) for start, end in spans]


def split_sentences(line: str, language: str) -> list[str]:
    """Returns the normalized sentences of a line."""
    line = normalize_text(line)
    return [line[start:end] for start, end in find_segments(line, language)]


def join_sentences(sentences: Sequence[str]) -> str:
    """Joins sentences with spaces, except after Chinese or Japanese text."""
    separated = (text if _UNSPACED_END.search(text) else f"{text} " for text in sentences if text)
    return "".join(separated).rstrip()


def estimate_max_sentences(lines: Sequence[str], language: str) -> int:
    """Returns the largest number of sentences per line that is common in normalized `lines`."""
    sample = lines[:: len(lines) // _MAX_SAMPLE_LINES + 1]
    counts = [len(find_segments(line, language)) for line in sample]
    return int(np.quantile(counts, 1 - _MIN_LINE_FRACTION, method="lower"))
