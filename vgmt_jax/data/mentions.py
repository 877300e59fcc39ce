"""Source degradation: finds color and entity words to mask, to test whether a model uses images."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from vgmt_jax.data.splits import Split
from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path
from vgmt_jax.settings import Settings
from vgmt_jax.text_files import normalize_text, read_lines
from vgmt_jax.tokenization import moses
from vgmt_jax.tokenization.languages import get_base_language

ENGLISH_COLORS = frozenset(
    "beige black blue brown gold golden gray green grey orange pink purple red silver tan "  # noqa: SIM905
    "turquoise violet white yellow".split()
)
_ENTITY_CATEGORIES = ("people", "noun", "nouns")  # in the names of position files
# An annotated phrase in Flickr30k Entities: `[/EN#<id>/<type>/<type> <words>]`.
_PHRASE = re.compile(r"\[/EN#\d+(?P<types>(?:/\w+)+) (?P<words>[^]]*)]")


class Mention(NamedTuple):
    """The character span of a word in a normalized, untokenized sentence."""

    start: int
    end: int


type Mentions = list[list[Mention]]  # for each sentence, in ascending order


class MentionFiles(Settings, frozen=True):
    """The annotations that identify entity words. The first field that is set is used.

    Attributes:
        masking: A directory with `positions/<split>.<category>.position`.
        entities: A directory of Flickr30k Entities sentence files.
        words: A file with a word at the start of each line.
    """

    masking: str = ""
    entities: str = ""
    words: str = ""


class Degradation(MentionFiles, frozen=True):
    """The source words to mask in all data of a translation stage.

    Attributes:
        colours: Whether to mask every color word.
        entity_rate: The probability of masking each entity word.
    """

    colours: bool = False
    entity_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0

    @property
    def is_enabled(self) -> bool:
        """Whether any source word can be masked."""
        return self.colours or self.entity_rate > 0


def find_colors(split: Split, files: MentionFiles) -> Mentions | None:
    """Returns the source's color words, or None if it is not English and has no position files."""
    if files.masking:
        return read_positions(split, as_path(files.masking), "color")
    if get_base_language(next(iter(split.text))) == "en":
        return find_listed_words(split.source, ENGLISH_COLORS)
    return None


def find_entities(split: Split, files: MentionFiles) -> Mentions | None:
    """Returns the source's entity words, or None if no field of `files` is set."""
    if files.masking:
        directory = as_path(files.masking)
        return merge_mentions(
            *(read_positions(split, directory, category) for category in _ENTITY_CATEGORIES)
        )
    if files.entities:
        return find_annotated_heads(split, as_path(files.entities))
    if files.words:
        lines = read_lines(as_path(files.words))
        words = {normalize_text(line).split()[0].lower() for line in lines if line}
        return find_listed_words(split.source, words)
    return None


def degrade_split(split: Split, settings: Degradation) -> Split:
    """Returns `split` with the `masked_spans` that `settings` selects."""
    selections = []
    if settings.colours:
        selections.append(_require_annotations(find_colors(split, settings)))
    if settings.entity_rate:
        entities = _require_annotations(find_entities(split, settings))
        selections.append(sample_mentions(entities, settings.entity_rate))
    if not selections:
        return split
    return dataclasses.replace(split, masked_spans=merge_mentions(*selections))


def _require_annotations(mentions: Mentions | None) -> Mentions:
    if mentions is None:
        raise UserError(
            "config.data.degrade: set masking, entities or words to identify the words to mask"
        )
    return mentions


def merge_mentions(*selections: Mentions) -> Mentions:
    """Returns the sorted union of `selections` for each sentence."""
    return [sorted(set().union(*span_lists)) for span_lists in zip(*selections, strict=True)]


def sample_mentions(mentions: Mentions, probability: float) -> Mentions:
    """Keeps each mention with `probability`.

    The seed is fixed, so all models get the same sample, and the sample for a higher
    `probability` is a superset of that for a lower one.
    """
    rng = np.random.default_rng(0)
    return [[span for span in spans if rng.random() < probability] for spans in mentions]


def find_listed_words(sentences: Sequence[str], words: Collection[str]) -> Mentions:
    """Returns the occurrences, in any letter case, of the lowercase `words`."""
    return [
        [
            Mention(*match.span())
            for match in re.finditer(r"\w+", sentence)
            if match[0].lower() in words
        ]
        for sentence in sentences
    ]


def read_positions(split: Split, directory: Path, category: str) -> Mentions:
    """Reads `<split>.<category>.position` from `directory` or from its `positions` subdirectory.

    Each line lists 0-based token positions in the Moses-tokenized sentence, or -1 for none.
    """
    if (directory / "positions").is_dir():
        directory = directory / "positions"
    path = directory / f"{split.name}.{category}.position"
    position_lines = split.read_aligned_lines(path)
    tokenized_sentences = moses.tokenize(split.source, next(iter(split.text)), raw=True)
    mentions = []
    for line_number, line, sentence, tokenized in zip(
        split.line_numbers, position_lines, split.source, tokenized_sentences, strict=True
    ):
        spans = find_token_spans(sentence, tokenized.split())
        positions = [position for position in line.split() if position != "-1"]
        if not all(position.isdecimal() and int(position) < len(spans) for position in positions):
            raise UserError(
                f"{path}, line {line_number}: expected positions among {len(spans)} tokens, "
                f"got {line!r}"
            )
        selected_spans = [spans[int(position)] for position in positions]
        mentions.append([span for span in selected_spans if span is not None])
    return mentions


def find_annotated_heads(split: Split, directory: Path) -> Mentions:
    """Returns the last word of each phrase that Flickr30k Entities marks as visual.

    The annotations are tokenized, so they are matched to sentences by their letters and digits.
    """
    annotations = {}
    for path in sorted(directory.glob("*.txt")):
        for line in read_lines(path):
            annotations[moses.extract_alphanumerics(_strip_markup(line))] = line
    mentions: Mentions = []
    for sentence in split.source:
        annotation = annotations.get(moses.extract_alphanumerics(sentence), "")
        spans = find_token_spans(sentence, _strip_markup(annotation).split())
        head_spans = [
            spans[len(_strip_markup(annotation[: phrase.end()]).split()) - 1]
            for phrase in _PHRASE.finditer(annotation)
            if "notvisual" not in phrase["types"]
        ]
        mentions.append([span for span in head_spans if span is not None])
    if not any(mentions):
        raise UserError(f"{directory}: annotates no sentence of {split.origin}")
    return mentions


def _strip_markup(annotation: str) -> str:
    return _PHRASE.sub(r"\g<words>", annotation)


def find_token_spans(sentence: str, tokens: Sequence[str]) -> list[Mention | None]:
    """Aligns `tokens` with the untokenized `sentence` by counting letters and digits.

    Returns:
        Each token's character span in `sentence`, or None for a token of only punctuation.
    """
    # Lowercasing can expand a character, whose offset is then repeated.
    character_offsets = [
        offset
        for offset, character in enumerate(sentence)
        for _ in moses.extract_alphanumerics(character)
    ]
    spans: list[Mention | None] = []
    start = 0
    for token in tokens:
        offsets = character_offsets[start : start + len(moses.extract_alphanumerics(token))]
        spans.append(Mention(offsets[0], offsets[-1] + 1) if offsets else None)
        start += len(offsets)
    return spans
