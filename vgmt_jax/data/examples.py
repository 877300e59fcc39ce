"""Tokenized examples, and their collation into padded batches."""

import array
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Self

import numpy as np

from vgmt_jax.data.records import Array, Batch, TokenBatch
from vgmt_jax.data.splits import Split
from vgmt_jax.errors import UserError
from vgmt_jax.tokenization.tokenizer import EOS, PAD, Tokenizer

# How the sentences of a split become examples:
# - `single`: each sentence of either language is an encoder input.
# - `joined`: each pair, concatenated, is an encoder input.
# - `pair`: each pair is a source and a target.
# - `both_ways`: as `pair`, followed by each pair with its source and target swapped.
type Layout = Literal["single", "joined", "pair", "both_ways"]
EMPTY_SLOT = -1  # the example index of an unused slot in a sequence
NUM_EOS_TOKENS = 2  # one at each end of a sentence
_ENCODE_CHUNK_SIZE = 20_000  # sentences; token ids take ten times the memory in Python lists


@dataclasses.dataclass(frozen=True)
class RaggedTokens:
    """Sentences of different lengths, as slices of one flat array of token ids.

    Attributes:
        ids: [num_tokens]. Indexing selects sentences without copying this array.
        starts: [num_sentences], each sentence's offset in `ids`.
        lengths: [num_sentences], each sentence's token count, including `EOS`.
        languages: [num_sentences], each sentence's language id.
    """

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    languages: np.ndarray

    @classmethod
    def from_token_ids(cls, token_ids: Iterable[list[int]], languages: int | np.ndarray) -> Self:
        """Concatenates encoded sentences, adding `EOS` at both ends of each.

        Args:
            token_ids: The token ids of each sentence.
            languages: One language id for all sentences, or one for each, [num_sentences].
        """
        flat_ids, offsets = array.array("i"), [0]
        for sentence in token_ids:
            flat_ids.fromlist([EOS, *sentence, EOS])
            offsets.append(len(flat_ids))
        starts, lengths = np.array(offsets[:-1], np.int64), np.diff(offsets).astype(np.int32)
        return cls(np.asarray(flat_ids), starts, lengths, np.full(len(starts), languages, np.int16))

    def __getitem__(self, indices: np.ndarray) -> Self:
        """Selects sentences by an array of indices or a boolean mask."""
        return type(self)(
            self.ids, self.starts[indices], self.lengths[indices], self.languages[indices]
        )

    def drop_final_eos(self) -> Self:
        """Returns the sentences without their last `EOS`, which is never a decoder's input."""
        return dataclasses.replace(self, lengths=self.lengths - 1)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Tokenized examples and their images.

    Attributes:
        sides: The source and, if there is one, the target. A side is a tuple of columns, each
            with one sentence per example; an example's input is the concatenation of its
            sentences. Only the `joined` layout has more than one column.
        image_indices: [num_examples], indices into the feature store, or `NO_IMAGE`.
    """

    sides: tuple[tuple[RaggedTokens, ...], ...]
    image_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, indices: np.ndarray) -> Self:
        """Selects examples by an array of indices or a boolean mask."""
        sides = tuple(tuple(column[indices] for column in side) for side in self.sides)
        return type(self)(sides, self.image_indices[indices])

    def get_lengths(self) -> np.ndarray:
        """Returns the token counts, [num_examples, num_sides]."""
        return np.stack([sum(column.lengths for column in side) for side in self.sides], axis=1)


def make_examples(
    split: Split,
    layout: Layout,
    tokenizer: Tokenizer,
    languages: Sequence[str],
    max_tokens: int,
) -> tuple[Examples, int]:
    """Tokenizes a split and arranges its sentences into examples.

    Args:
        split: The sentences and their images.
        layout: How sentences are combined; see `Layout`.
        tokenizer: The model's tokenizer.
        languages: The model's languages. A language's id is its index here.
        max_tokens: The maximum token count of a sentence, excluding `EOS`.

    Returns:
        (examples, too_long_count): the examples whose sentences are all within `max_tokens`, and
        the number of other examples, which are omitted.
    """
    # `sentences` is these sections in order: all sources, all targets, and possibly the sources
    # again without masks, as the targets of the reverse direction.
    sections = [(split, side) for side in range(len(split.text))]
    if layout == "both_ways" and split.masked_spans:
        sections.append((dataclasses.replace(split, masked_spans=None), 0))
    side_language_ids = [languages.index(language) for language in split.text]
    language_ids = np.repeat([side_language_ids[side] for _, side in sections], len(split))
    sentences = RaggedTokens.from_token_ids(_encode_sections(sections, tokenizer), language_ids)
    fits = sentences.lengths - NUM_EOS_TOKENS <= max_tokens

    if layout == "single":
        examples = Examples(((sentences,),), np.tile(split.image_indices, len(split.text)))
    else:
        num_directions = 2 if layout == "both_ways" else 1
        source_indices = np.arange(num_directions * len(split))
        # A sentence's target is at the same offset in the next section, cyclically.
        target_indices = (source_indices + len(split)) % (len(sections) * len(split))
        source, target = sentences[source_indices], sentences[target_indices]
        image_indices = np.tile(split.image_indices, num_directions)
        if layout == "joined":
            examples = Examples(((source, target),), image_indices)
        else:
            examples = Examples(((source,), (target.drop_final_eos(),)), image_indices)
        fits = fits[source_indices] & fits[target_indices]
    return examples[fits], int((~fits).sum())


def _encode_sections(
    sections: Sequence[tuple[Split, int]], tokenizer: Tokenizer
) -> Iterator[list[int]]:
    """Yields the token ids of every sentence of each (split, side), encoding a chunk at a time."""
    for split, side in sections:
        for start in range(0, len(split), _ENCODE_CHUNK_SIZE):
            yield from split.encode(tokenizer, side, slice(start, start + _ENCODE_CHUNK_SIZE))


def concatenate_examples(datasets: Sequence[Examples]) -> Examples:
    """Concatenates datasets that have the same number of sides and columns.

    All columns of a dataset must refer to one `ids` array, as those of `make_examples` do. The
    same is true of the result.
    """
    id_arrays = [dataset.sides[0][0].ids for dataset in datasets]
    ids, offsets = np.concatenate(id_arrays), np.cumsum([0, *map(len, id_arrays[:-1])])

    def concatenate_columns(*columns: RaggedTokens) -> RaggedTokens:
        starts = [column.starts + offset for column, offset in zip(columns, offsets, strict=True)]
        return RaggedTokens(
            ids,
            starts=np.concatenate(starts),
            lengths=np.concatenate([column.lengths for column in columns]),
            languages=np.concatenate([column.languages for column in columns]),
        )

    sides = tuple(
        tuple(map(concatenate_columns, *side_of_each_dataset, strict=True))
        for side_of_each_dataset in zip(*(dataset.sides for dataset in datasets), strict=True)
    )
    return Examples(sides, np.concatenate([dataset.image_indices for dataset in datasets]))


def check_lengths(
    token_ids: Sequence[list[int]], max_positions: int, origin: object, line_numbers: np.ndarray
) -> None:
    """Raises `UserError` if a sentence with its `EOS` tokens exceeds `max_positions`.

    Args:
        token_ids: The token ids of each sentence, without `EOS`.
        max_positions: The model's maximum sequence length.
        origin: The input's name, for the error message.
        line_numbers: [num_sentences], each sentence's line in `origin`.
    """
    max_tokens = max_positions - NUM_EOS_TOKENS
    for line_number, ids in zip(line_numbers, token_ids, strict=True):
        if len(ids) > max_tokens:
            raise UserError(
                f"{origin}, line {line_number}: {len(ids)} tokens, but the model takes at most "
                f"{max_tokens}; split the line into sentences"
            )


def collate(side: Sequence[RaggedTokens], slots: Array, length: int) -> TokenBatch:
    """Copies one side of some examples into padded sequences.

    A sequence is the concatenation of its examples in slot order, and an example is the
    concatenation of its sentences. The arrays may be NumPy arrays, or all be traced by JAX.

    Args:
        side: An element of `Examples.sides`.
        slots: [batch, num_slots], the example indices in each sequence, or `EMPTY_SLOT`.
        length: The padded sequence length, which every sequence must fit.

    Returns:
        A batch of int32 arrays, each [batch, length].
    """
    xp = slots.__array_namespace__()

    def gather_sentences(fields: list[Array]) -> Array:
        """Returns a value for each sentence of each sequence, [batch, num_slots * num_columns]."""
        values = [xp.where(slots == EMPTY_SLOT, 0, field[slots]) for field in fields]
        return xp.stack(values, axis=-1).reshape(len(slots), -1)

    lengths = gather_sentences([column.lengths for column in side])
    ends = lengths.cumsum(axis=1)
    offsets = xp.arange(length)
    is_token = offsets < ends[:, -1:]
    sentence_indices = (offsets[:, None] >= ends[:, None, :-1]).sum(axis=-1)  # [batch, length]

    def expand_to_tokens(values: Array) -> Array:
        return xp.take_along_axis(values, sentence_indices, axis=1)

    positions = offsets - expand_to_tokens(ends - lengths)
    id_indices = expand_to_tokens(gather_sentences([column.starts for column in side])) + positions
    slot_indices, column_indices = xp.divmod(sentence_indices, len(side))
    tokens = PAD
    for index, column in enumerate(side):
        is_in_column = is_token & (column_indices == index)
        tokens = xp.where(is_in_column, column.ids[xp.where(is_in_column, id_indices, 0)], tokens)
    languages = expand_to_tokens(gather_sentences([column.languages for column in side]))
    others = (xp.where(is_token, field, 0) for field in (positions, languages, slot_indices + 1))
    return TokenBatch._make(xp.astype(field, xp.int32) for field in (tokens, *others))


def collate_batch(examples: Examples, slots: Array, lengths: Sequence[int]) -> Batch:
    """Applies `collate` to each side, with that side's entry of `lengths`. It adds no regions."""
    source, *target = (
        collate(side, slots, length) for side, length in zip(examples.sides, lengths, strict=True)
    )
    return Batch(source, target[0] if target else None)
