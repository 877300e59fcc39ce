"""Splits lines of several sentences before the search, and joins their translations after it."""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vgmt_jax.data.splits import Split
from vgmt_jax.text_files import normalize_text
from vgmt_jax.tokenization.sentences import find_segments, join_sentences


class Candidate(NamedTuple):
    """An entry of an n-best list."""

    text: str
    score: float  # log_prob / length ** length_penalty


def split_into_segments(split: Split, max_sentences: int) -> tuple[Split, np.ndarray]:
    """Splits each source line into segments that a model translates separately.

    Returns:
        A source-only split in which each segment keeps its line's number, image and masked spans,
        and the number of segments of each line.
    """
    language = next(iter(split.text))
    texts, masked_spans, counts = [], [], np.zeros(len(split), int)
    for index, line in enumerate(map(normalize_text, split.source)):
        line_spans = split.masked_spans[index] if split.masked_spans else ()
        for start, end in find_segments(line, language, max_sentences):
            texts.append(line[start:end])
            spans = [span for span in line_spans if start <= span[0] < end]
            masked_spans.append([(first - start, last - start) for first, last in spans])
            counts[index] += 1
    segments = dataclasses.replace(
        split,
        text={language: texts},
        image_indices=split.image_indices.repeat(counts),
        line_numbers=split.line_numbers.repeat(counts),
        masked_spans=masked_spans if split.masked_spans else None,
    )
    return segments, counts


def join_candidates(segments: Sequence[list[Candidate]], count: int) -> list[Candidate]:
    """Returns the `count` best combinations of one candidate per segment, by their mean score."""
    if len(segments) == 1:
        return segments[0]
    # A combination lists only the segments where it departs from the best candidate.
    best: list[tuple[float, dict[int, int]]] = [(0.0, {})]
    for index, candidates in enumerate(segments):
        extended = [
            (total + candidate.score, (ranks | {index: rank}) if rank else ranks)
            for total, ranks in best
            for rank, candidate in enumerate(candidates)
        ]
        best = heapq.nlargest(count, extended, key=lambda combination: combination[0])
    joined = []
    for total, ranks in best:
        texts = [candidates[ranks.get(index, 0)].text for index, candidates in enumerate(segments)]
        joined.append(Candidate(join_sentences(texts), total / len(segments)))
    return joined
