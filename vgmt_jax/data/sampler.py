"""The batch sampler. A step's batch is a function of `(seed, step)`, so resuming is exact."""

import collections
import functools
from typing import NamedTuple

import numpy as np

from vgmt_jax.data.block_order import BlockOrder
from vgmt_jax.data.buckets import BatchIndices, Bucket, bucket_examples, round_up
from vgmt_jax.data.examples import EMPTY_SLOT, Examples, collate_batch
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.packing import pack_examples
from vgmt_jax.data.records import Batch


class HostShard(NamedTuple):
    """The slice of each global batch that one host loads.

    Attributes:
        examples: The examples of one epoch.
        batch_multiple: The global batch is padded with empty sequences to a multiple of this,
            which must itself be a multiple of `host_count`.
        host_index: This host's index.
        host_count: The number of hosts.
    """

    batch_multiple: int = 1
    host_index: int = 0
    host_count: int = 1


class BatchSampler:
    """Maps each step to a batch, so that every epoch contains each example exactly once.

    Examples are assigned to sequences once, on construction. An example with an image has its
    own sequence, in a length bucket or in a `BlockOrder`. Text-only examples are either packed
    or bucketed in the same way. Each epoch then shuffles the sequences of every bucket, splits
    them into batches and shuffles the batches, with a generator seeded by `(seed, epoch)`.

    Attributes:
        buckets: The buckets of all examples that are not in block order.
        steps_per_epoch: The number of batches in an epoch.
    """

    def __init__(
        self,
        examples: Examples,
        batch_size: int,
        seed: int,
        *,
        pack: bool,
        host_shard: HostShard = HostShard(),  # noqa: B008
        block_length: int = 0,
    ) -> None:
        """Assigns `examples` to sequences.

        Args:
            examples: The examples of one epoch.
            batch_size: The number of examples in a global batch: the mean for packed batches,
                and the maximum for others.
            seed: The seed for packing and shuffling.
            pack: Whether to pack text-only examples.
            host_shard: The slice of each batch to return.
            block_length: If positive, examples with an image are in a `BlockOrder` with blocks of
                this length. See `compute_block_length`.
        """
        self.examples, self._seed, self._host_shard = examples, seed, host_shard
        lengths = examples.get_lengths()
        has_image = examples.image_indices != NO_IMAGE
        multimodal, text_only = np.flatnonzero(has_image), np.flatnonzero(~has_image)

        self.buckets: list[Bucket] = []
        self._block_order: BlockOrder | None = None
        if block_length and len(multimodal):
            store_order = np.argsort(examples.image_indices[multimodal], kind="stable")
            self._block_order = BlockOrder(
                multimodal[store_order], lengths, batch_size, block_length
            )
        else:
            self.buckets += bucket_examples(multimodal, lengths, batch_size, has_images=True)
        if not pack:
            self.buckets += bucket_examples(text_only, lengths, batch_size, has_images=False)
        elif len(text_only):
            shuffled = np.random.default_rng(seed).permutation(text_only)
            self.buckets.append(pack_examples(shuffled, lengths, batch_size))

        # An epoch is a series of reads from the store: one per window, or else one per batch.
        num_bucketed = sum(bucket.num_batches for bucket in self.buckets)
        if self._block_order is None:
            self._steps_per_read = np.ones(num_bucketed, int)
        else:
            num_windows = self._block_order.num_windows
            window_indices = np.arange(num_bucketed) % num_windows  # as in `_shuffle_epoch`
            self._steps_per_read = block_length + np.bincount(window_indices, minlength=num_windows)
        self.steps_per_epoch = int(self._steps_per_read.sum())
        # Prefetching can be one epoch ahead of training.
        self._get_epoch = functools.lru_cache(maxsize=2)(self._shuffle_epoch)

    @property
    def is_block_ordered(self) -> bool:
        """Whether the features must be read a window at a time."""
        return self._block_order is not None

    def get_indices(self, step: int) -> BatchIndices:
        """Returns the example indices of this host's slice of the batch of `step`."""
        epoch, index = divmod(step, self.steps_per_epoch)
        shape, slots = self._get_epoch(epoch)[index]
        batch_multiple, host_index, host_count = self._host_shard
        batch_size = round_up(shape.num_sequences, batch_multiple)
        global_slots = np.full((batch_size, slots.shape[1]), EMPTY_SLOT, np.int32)
        global_slots[: len(slots)] = slots
        return BatchIndices(shape, global_slots.reshape(host_count, -1, slots.shape[1])[host_index])

    def get_image_indices(self, step: int) -> np.ndarray:
        """Returns each sequence's index in the store, [batch], or [0] for a text-only batch."""
        shape, slots = self.get_indices(step)
        example_indices = slots[:, 0] if shape.has_images else slots[:0, 0]
        image_indices = self.examples.image_indices[example_indices]
        return np.where(example_indices == EMPTY_SLOT, NO_IMAGE, image_indices)

    def get_batch(self, step: int, store: FeatureStore | None = None) -> Batch:
        """Returns this host's slice of the batch of `step`. Without `store`, it has no regions."""
        shape, slots = self.get_indices(step)
        batch = collate_batch(self.examples, slots, shape.lengths)
        if store is None or not shape.has_images:
            return batch
        return batch._replace(regions=store.lookup(self.get_image_indices(step)))

    def group_by_shape(self, steps: range) -> list[list[int]]:
        """Partitions `steps` into groups whose batches have the same shape."""
        steps_by_shape = collections.defaultdict(list)
        for step in steps:
            steps_by_shape[self.get_indices(step).shape].append(step)
        return list(steps_by_shape.values())

    def get_read_bounds(self, steps: range) -> np.ndarray:
        """Partitions `steps` into ranges whose features should be read from the store together.

        Returns:
            Ascending steps from `steps.start` to `steps.stop`, [num_reads + 1]. Read `i` covers
            `range(bounds[i], bounds[i + 1])`: a window in block order, and otherwise one batch.
        """
        first_epoch = steps.start // self.steps_per_epoch
        num_epochs = steps.stop // self.steps_per_epoch + 1 - first_epoch
        steps_per_read = np.tile(self._steps_per_read, num_epochs)
        ends = first_epoch * self.steps_per_epoch + steps_per_read.cumsum()
        inner_ends = ends[(steps.start < ends) & (ends < steps.stop)]
        return np.concatenate([[steps.start], inner_ends, [steps.stop]])

    def _shuffle_epoch(self, epoch: int) -> list[BatchIndices]:
        """Returns the global batches of `epoch`, in order."""
        rng = np.random.default_rng([self._seed, epoch + 1])
        bucketed_batches = [
            BatchIndices(bucket.shape, slots)
            for bucket in self.buckets
            for slots in np.array_split(rng.permutation(bucket.slots), bucket.num_batches)
        ]
        bucketed_batches = _shuffle_batches(bucketed_batches, rng)
        if self._block_order is None:
            return bucketed_batches
        # The bucketed batches, which are all text-only here, go to the windows round-robin.
        windows = self._block_order.shuffle_windows(rng)
        batches = []
        for index, window in enumerate(windows):
            batches += _shuffle_batches(window + bucketed_batches[index :: len(windows)], rng)
        return batches


def _shuffle_batches(batches: list[BatchIndices], rng: np.random.Generator) -> list[BatchIndices]:
    return [batches[index] for index in rng.permutation(len(batches))]
