"""Sequence packing: several text-only examples in each fixed-length sequence."""

import math

import numpy as np

from vgmt_jax.data.buckets import BatchShape, Bucket, pad_and_reshape, round_up
from vgmt_jax.data.examples import EMPTY_SLOT

_MIN_PACKED_LENGTH = 48
_PACKED_LENGTH_MULTIPLE = 8
_POOL_SIZE = 2048  # examples that are packed together; a larger pool does not reduce padding


def pack_examples(example_indices: np.ndarray, lengths: np.ndarray, batch_size: int) -> Bucket:
    """Packs examples into sequences with the first-fit decreasing algorithm.

    The examples are divided into pools, which are packed independently. In each pool, they are
    sorted by the length of their longer side, descending. Each is then appended to the first
    sequence that has enough free positions on every side.

    Args:
        example_indices: [num_selected], the examples to pack. Consecutive ones form a pool.
        lengths: [num_examples, num_sides], the token counts of all examples.
        batch_size: The mean number of examples in a batch.

    Returns:
        One bucket, with the same sequence length on every side.
    """
    max_length = lengths[example_indices].max()
    capacity = max(_MIN_PACKED_LENGTH, round_up(max_length, _PACKED_LENGTH_MULTIPLE))
    pools = pad_and_reshape(min(len(example_indices), _POOL_SIZE), example_indices)
    pool_lengths = np.where(pools[..., None] == EMPTY_SLOT, 0, lengths[pools]).astype(np.int16)
    order = np.argsort(-pool_lengths.max(axis=2), axis=1, kind="stable")
    pools = np.take_along_axis(pools, order, axis=1)  # [num_pools, pool_size]
    pool_lengths = np.take_along_axis(pool_lengths, order[..., None], axis=1)

    sequence_indices, slot_indices = _assign_first_fit(pool_lengths, capacity)

    # Concatenate the sequences of all pools.
    sequence_counts = sequence_indices.max(axis=1) + 1
    sequence_indices += (np.cumsum(sequence_counts) - sequence_counts)[:, None]
    is_example = pools != EMPTY_SLOT
    num_slots = slot_indices[is_example].max() + 1
    slots = np.full((sequence_counts.sum(), num_slots), EMPTY_SLOT, np.int32)
    slots[sequence_indices[is_example], slot_indices[is_example]] = pools[is_example]

    num_sequences = min(len(slots), math.ceil(batch_size * len(slots) / len(example_indices)))
    side_lengths = tuple(capacity for _ in range(lengths.shape[1]))
    return Bucket(BatchShape(num_sequences, side_lengths, has_images=False), slots)


def _assign_first_fit(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Assigns each example to the first sequence of its pool in which it fits.

    The loop is vectorized over pools, so its iteration count is independent of the corpus size.

    Args:
        lengths: [num_pools, pool_size, num_sides], the token counts in order of assignment.
        capacity: The length of a sequence.

    Returns:
        (sequence_indices, slot_indices), each [num_pools, pool_size]: an example's sequence
        within its pool, and the number of examples before it in that sequence.
    """
    num_pools, pool_size, num_sides = lengths.shape
    pool_indices = np.arange(num_pools)
    # These two are indexed by sequence. A pool needs at most one sequence per example.
    free_positions = np.full((num_sides, num_pools, pool_size), capacity, np.int16)
    example_counts = np.zeros((num_pools, pool_size), np.int32)
    sequence_indices, slot_indices = np.zeros((2, num_pools, pool_size), np.int32)
    num_used = 0  # the largest number of non-empty sequences in any pool
    for index, example_lengths in enumerate(lengths.transpose(1, 2, 0)):  # [num_sides, num_pools]
        # The candidates include one empty sequence, in which any example fits.
        fits = (free_positions[..., : num_used + 1] >= example_lengths[..., None]).all(axis=0)
        first_fit = fits.argmax(axis=1)  # [num_pools]
        free_positions[:, pool_indices, first_fit] -= example_lengths
        sequence_indices[:, index] = first_fit
        slot_indices[:, index] = example_counts[pool_indices, first_fit]
        example_counts[pool_indices, first_fit] += 1
        num_used = max(num_used, first_fit.max() + 1)
    return sequence_indices, slot_indices
