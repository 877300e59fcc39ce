"""Length buckets. Every distinct batch shape is compiled, so examples are grouped into a few."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from vgmt_jax.data.examples import EMPTY_SLOT

LENGTH_MULTIPLE = 4  # of a bucket's padded length
_MAX_BUCKETS = 5
_MIN_POSITIONS_SAVED = 20_000  # per epoch, for another shape to justify its compilation


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """The static shape of a global batch.

    Attributes:
        num_sequences: The size of the batch axis, before it is padded for the devices.
        lengths: The padded sequence length of the source and, if there is one, the target.
        has_images: Whether the batch includes regions.
    """

    num_sequences: int
    lengths: tuple[int, ...]
    has_images: bool


class BatchIndices(NamedTuple):
    """The examples of one batch, before any text or feature is loaded.

    Attributes:
        shape: The shape of the global batch.
        slots: [batch, num_slots], the example indices in each sequence, padded with `EMPTY_SLOT`.
    """

    shape: BatchShape
    slots: np.ndarray


@dataclasses.dataclass(frozen=True)
class Bucket:
    """All sequences that are batched with the same shape.

    Attributes:
        shape: The shape of one batch.
        slots: [total_sequences, num_slots], the example indices in each sequence, padded with
            `EMPTY_SLOT`.
    """

    shape: BatchShape
    slots: np.ndarray

    @property
    def num_batches(self) -> int:
        """The number of batches per epoch."""
        return math.ceil(len(self.slots) / self.shape.num_sequences)


def bucket_examples(
    example_indices: np.ndarray, lengths: np.ndarray, batch_size: int, *, has_images: bool
) -> list[Bucket]:
    """Groups examples by the length of their longer side, with one example per sequence.

    Args:
        example_indices: [num_selected], the examples to group.
        lengths: [num_examples, num_sides], the token counts of all examples.
        batch_size: The maximum number of examples in a batch.
        has_images: Whether the selected examples have images.

    Returns:
        The non-empty buckets, in ascending order of length.
    """
    if not len(example_indices):
        return []
    max_lengths = lengths[example_indices].max(axis=1)
    bucket_ids = np.searchsorted(compute_bucket_limits(max_lengths, batch_size), max_lengths)
    buckets = []
    for bucket_id in np.unique(bucket_ids):
        indices = example_indices[bucket_ids == bucket_id]
        side_lengths = tuple(
            round_up(length, LENGTH_MULTIPLE) for length in lengths[indices].max(axis=0)
        )
        # Batches of equal size avoid a final batch that is mostly padding.
        num_batches = math.ceil(len(indices) / batch_size)
        shape = BatchShape(math.ceil(len(indices) / num_batches), side_lengths, has_images)
        buckets.append(Bucket(shape, indices[:, None]))
    return buckets


def compute_bucket_limits(lengths: np.ndarray, batch_size: int) -> list[int]:
    """Chooses bucket boundaries greedily, to minimize the padded positions of an epoch.

    It starts with one bucket, and adds the boundary that saves the most positions for as long as
    the saving justifies another compilation.

    Args:
        lengths: [num_examples], the token counts.
        batch_size: The number of examples in a batch. A bucket costs at least one full batch.

    Returns:
        The maximum length of each bucket, ascending. The last is `lengths.max()`.
    """
    histogram = np.bincount(lengths)
    all_lengths = np.arange(len(histogram))

    def count_positions(limits: list[int]) -> int:
        bucket_sizes = np.bincount(np.searchsorted(limits, all_lengths), weights=histogram)
        return int(np.maximum(bucket_sizes, batch_size) @ limits)

    limits = [len(histogram) - 1]
    while len(limits) < _MAX_BUCKETS:
        candidates = [
            sorted({*limits, limit})
            for limit in range(LENGTH_MULTIPLE, len(histogram), LENGTH_MULTIPLE)
        ]
        best_limits = min(candidates, key=count_positions, default=limits)
        if count_positions(limits) - count_positions(best_limits) < _MIN_POSITIONS_SAVED:
            break
        limits = best_limits
    return limits


def pad_and_reshape(width: int, indices: np.ndarray) -> np.ndarray:
    """Reshapes `indices`, [n], to [ceil(n / width), width], padding the end with `EMPTY_SLOT`."""
    return np.pad(indices, (0, -len(indices) % width), constant_values=EMPTY_SLOT).reshape(
        -1, width
    )


def round_up(number: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `number`."""
    return math.ceil(number / multiple) * multiple
