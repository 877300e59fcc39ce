"""Counts the lines of validation and test sets that also occur in the training data."""

import html
import logging
import unicodedata
from collections.abc import Iterable, Mapping

from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.splits import Split
from vgmt_jax.errors import UserError
from vgmt_jax.evaluation.results import Overlap, SplitScores

logger = logging.getLogger(__name__)

type _SentenceKey = tuple[str, str]  # (language, normalized sentence)


def normalize_sentence(sentence: str) -> str:
    """Removes differences of case, spacing (tokenization), character width and Moses escapes."""
    return "".join(unicodedata.normalize("NFKC", html.unescape(sentence)).casefold().split())


def count_overlap(held_out: Mapping[str, Split], training: Iterable[Split]) -> dict[str, Overlap]:
    """Counts each held-out split's lines whose pair, source or target is in `training`.

    Args:
        held_out: Bilingual splits, by name. Only their sentences are kept in memory.
        training: The training splits, which are iterated once. Sentences are matched by language,
            so a split's direction does not matter, and it may be monolingual.

    Returns:
        The counts by split name. A split with no overlap is omitted.
    """
    pairs_by_split = {name: _list_key_pairs(split) for name, split in held_out.items()}
    candidates = {key for pairs in pairs_by_split.values() for pair in pairs for key in pair}
    seen_pairs = _find_matches(candidates, training)
    seen_sentences = {key for match in seen_pairs for key in match}
    overlaps = {}
    for name, pairs in pairs_by_split.items():
        overlap = Overlap(
            pairs=sum(frozenset(pair) in seen_pairs for pair in pairs),
            sources=sum(source in seen_sentences for source, _ in pairs),
            targets=sum(target in seen_sentences for _, target in pairs),
        )
        if any(overlap.values()):
            overlaps[name] = overlap
    return overlaps


def _list_key_pairs(split: Split) -> list[tuple[_SentenceKey, ...]]:
    """Returns the keys of each line's source and target."""
    sides = (
        [(language, normalize_sentence(sentence)) for sentence in sentences]
        for language, sentences in split.text.items()
    )
    return list(zip(*sides, strict=True))


def _find_matches(
    candidates: set[_SentenceKey], training: Iterable[Split]
) -> set[frozenset[_SentenceKey]]:
    """Returns, for every training line that has any of `candidates`, the ones that it has."""
    held_out_languages = {language for language, _ in candidates}
    matches = set()
    for split in training:
        languages = [language for language in split.text if language in held_out_languages]
        sides = [map(normalize_sentence, split.text[language]) for language in languages]
        for line in zip(*sides, strict=True):
            match = candidates.intersection(zip(languages, line, strict=True))
            if match:
                matches.add(frozenset(match))
    return matches


def add_overlap(scores: SplitScores, overlap: Overlap | None) -> SplitScores:
    """Returns `scores` with any `train_overlap` after the sentence count, before the metrics."""
    if not overlap:
        return scores
    return {"sentences": scores["sentences"], "train_overlap": overlap, **scores}


def describe_overlap(name: str, overlap: Overlap) -> str:
    """Returns a sentence that states the overlap of the split `name`, for a warning."""
    return (
        f"{overlap['pairs']} pairs of {name} are in the training data "
        f"({overlap['sources']} sources, {overlap['targets']} targets)."
    )


def read_for_overlap(corpus: Corpus, name: str) -> Split | None:
    """Reads a split's text, or returns None if it is missing or invalid.

    An error in a split that is not being scored is logged, so that it does not stop the command.
    """
    if not corpus.has_split(name):
        return None
    try:
        return corpus.read(name, None, "text_only")
    except UserError as error:
        logger.warning("%s is not checked for train/test overlap: %s", name, error)
        return None
