"""Block shuffling: the order of examples whose features are too large to read at random.

A block is `block_length` examples whose images are contiguous in the feature store, so it takes
one sequential read. Each epoch permutes the blocks and distributes them over windows. A window
of `num_sequences` blocks yields `block_length` batches, and sequence `i` of every one of them
comes from block `i`. As a result:

- Each batch mixes examples from distant regions of the store.
- Only one window's features need to be in memory.
- A host that loads a slice of the batch axis reads entire blocks, which no other host reads.
"""

import math

import numpy as np

from vgmt_jax.data.buckets import (
    LENGTH_MULTIPLE,
    BatchIndices,
    BatchShape,
    compute_bucket_limits,
    pad_and_reshape,
    round_up,
)
from vgmt_jax.data.examples import EMPTY_SLOT

LARGE_STORE_BYTES = 2**32  # features below this total size fit in memory or in the page cache
_WINDOW_BYTES = 2**27
_MAX_BLOCK_LENGTH = 256
_MIN_BATCH_SIZE = 4  # a smaller batch could consist entirely of padding


def compute_block_length(image_count: int, record_bytes: int, batch_size: int) -> int:
    """Returns the number of examples per block, or 0 if the features can be read at random.

    Args:
        image_count: The number of distinct images that the examples use.
        record_bytes: The size of one image's record in the feature store.
        batch_size: The number of examples in a global batch.
    """
    if image_count * record_bytes < LARGE_STORE_BYTES or batch_size < _MIN_BATCH_SIZE:
        return 0
    return min(_MAX_BLOCK_LENGTH, max(1, _WINDOW_BYTES // (batch_size * record_bytes)))


class BlockOrder:
    """Shuffles examples by block, as the module's docstring describes.

    Attributes:
        num_windows: The number of windows in an epoch.
    """

    def __init__(
        self, example_indices: np.ndarray, lengths: np.ndarray, batch_size: int, block_length: int
    ) -> None:
        """Partitions examples into blocks, and chooses the batch shapes for all epochs.

        Args:
            example_indices: [num_selected], sorted by the index of their images in the store.
            lengths: [num_examples, num_sides], the token counts of all examples.
            batch_size: The maximum number of examples in a batch.
            block_length: The number of examples in a block.
        """
        # EMPTY_SLOT is -1, so as an index it selects the last entry of these two arrays: a length
        # of 0, and a block of padding.
        self._max_lengths = np.append(lengths.max(axis=1), 0)
        blocks = pad_and_reshape(block_length, example_indices)
        self._blocks = np.append(blocks, np.full((1, block_length), EMPTY_SLOT), axis=0)

        self.num_windows = math.ceil(len(blocks) / batch_size)
        num_sequences = math.ceil(len(blocks) / self.num_windows)
        # The batch lengths of one sample epoch stand in for those of every epoch.
        sample_epoch = self._sample_windows(np.random.default_rng(0))
        batch_lengths = self._max_lengths[sample_epoch].max(axis=2)
        self._limits = compute_bucket_limits(batch_lengths.repeat(num_sequences), num_sequences)
        self._shapes = []
        for limit in self._limits:
            side_lengths = tuple(round_up(limit, LENGTH_MULTIPLE) for _ in range(lengths.shape[1]))
            self._shapes.append(BatchShape(num_sequences, side_lengths, has_images=True))

    def shuffle_windows(self, rng: np.random.Generator) -> list[list[BatchIndices]]:
        """Returns one epoch: the batches of each window, from the shortest to the longest."""
        windows = self._sample_windows(rng)
        shape_indices = np.searchsorted(self._limits, self._max_lengths[windows].max(axis=2))
        return [
            [
                BatchIndices(self._shapes[shape_index], example_indices[:, None])
                for example_indices, shape_index in zip(window, window_shapes, strict=True)
            ]
            for window, window_shapes in zip(windows, shape_indices, strict=True)
        ]

    def _sample_windows(self, rng: np.random.Generator) -> np.ndarray:
        """Returns example indices, [num_windows, block_length, num_sequences].

        Batch `n` of a window takes the `n`-th shortest example of each block, which reduces
        padding. Ties are broken at random.
        """
        permutation = rng.permutation(len(self._blocks) - 1)
        block_indices = pad_and_reshape(self.num_windows, permutation).T
        examples = self._blocks[block_indices]  # [num_windows, num_sequences, block_length]
        order = np.argsort(self._max_lengths[examples] + rng.random(examples.shape), axis=2)
        return np.take_along_axis(examples, order, axis=2).swapaxes(1, 2)
