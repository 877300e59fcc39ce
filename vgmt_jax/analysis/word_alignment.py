"""Finds the target words that count as a translation of a source mention."""

import collections
import html
import re
from collections.abc import Sequence
from pathlib import Path

from vgmt_jax.analysis.inputs import AnalysisInputs
from vgmt_jax.data import mentions
from vgmt_jax.data.mentions import Mention, Mentions
from vgmt_jax.data.splits import Split
from vgmt_jax.paths import as_path
from vgmt_jax.text_files import normalize_text

type ExpectedForms = list[dict[Mention, set[str]]]  # for each sentence, each mention's forms

_MAX_PAIRS = 50_000  # of each parallel split, for the co-occurrence counts
_ACCURACY_DIRECTORIES = {
    "test_2016_flickr": "2016",
    "test_2017_flickr": "2017",
    "test_2017_mscoco": "coco",
}


def find_expected_forms(inputs: AnalysisInputs, spans: Mentions, category: str) -> ExpectedForms:
    """Returns each mention's translations: Li et al.'s (2022) if listed, else the aligned word.

    Args:
        inputs: The test set, the training set and the request's `masking` directory.
        spans: The mentions in each source sentence of the test set.
        category: Which list to read, `color` or `people`.
    """
    split, masking = inputs.split, inputs.request.mention_files.masking
    aligned = align_mentions(split, spans, inputs.list_parallel_splits())
    listed = _read_listed_forms(split, as_path(masking), category) if masking else None
    if not listed:
        return aligned
    return [
        aligned_forms | listed_forms
        for aligned_forms, listed_forms in zip(aligned, listed, strict=True)
    ]


def align_mentions(split: Split, spans: Mentions, parallel: Sequence[Split]) -> ExpectedForms:
    """Aligns each mention to the reference word with the highest Dice coefficient in `parallel`."""
    source_words = {
        source[start:end].lower()
        for source, sentence_spans in zip(split.source, spans, strict=True)
        for start, end in sentence_spans
    }
    source_counts: collections.Counter[str] = collections.Counter()
    target_counts: collections.Counter[str] = collections.Counter()
    joint_counts = {word: collections.Counter[str]() for word in source_words}
    for pairs in parallel:
        for source, target in zip(pairs.source[:_MAX_PAIRS], pairs.target, strict=False):
            present_words = (extract_words(source) | set(source.lower().split())) & source_words
            target_words = extract_words(target)
            source_counts.update(present_words)
            target_counts.update(target_words)
            for word in present_words:
                joint_counts[word].update(target_words)

    def align_word(word: str, reference: str) -> set[str]:
        dice = {
            target: joint_counts[word][target] / (source_counts[word] + target_counts[target])
            for target in sorted(extract_words(reference))
        }
        return {max(dice, key=dice.__getitem__)} if dice else set()

    return [
        {span: align_word(source[slice(*span)].lower(), reference) for span in sentence_spans}
        for source, reference, sentence_spans in zip(split.source, split.target, spans, strict=True)
    ]


def extract_words(sentence: str) -> set[str]:
    """Returns the sentence's lowercase words, without punctuation."""
    return set(re.findall(r"\w+", sentence.lower()))


def _read_listed_forms(split: Split, masking: Path, category: str) -> ExpectedForms | None:
    """Reads the relaxed lists, which accept any inflection. None if the split has no list."""
    source, target = split.text
    directory = masking / f"accuracy/{source}2{target}/{_ACCURACY_DIRECTORIES.get(split.name)}"
    path = directory / f"relaxed.{category}"
    if not path.exists():
        return None
    spans = mentions.read_positions(split, masking, category)
    expected = []
    for sentence_spans, line in zip(spans, split.read_aligned_lines(path), strict=True):
        entries = html.unescape(normalize_text(line)).split()
        forms = [set(entry.split("/")) - {""} for entry in entries]
        expected.append(dict(zip(sentence_spans, forms, strict=False)))
    return expected
