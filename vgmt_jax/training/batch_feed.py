"""Feeds batches to the devices: by index if the data fits there, and otherwise from threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vgmt_jax import distributed
from vgmt_jax.data.buckets import BatchIndices, BatchShape
from vgmt_jax.data.examples import EMPTY_SLOT, Examples, RaggedTokens, collate_batch
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.records import Batch, Regions
from vgmt_jax.data.sampler import BatchSampler
from vgmt_jax.training.data_parallel import DataParallel

type StepInputs = Batch | BatchIndices

_MAX_DEVICE_MEMORY_FRACTION = 1 / 8
_MAX_HOST_BYTES = 2**27  # for a CPU, which gains little from a second copy of the data
_MAX_BYTES = 2**32  # keeps token offsets within int32, and bounds the host's transient copy
_NUM_PLACED_BATCHES = 2

jax.tree_util.register_static(BatchShape)
jax.tree_util.register_dataclass(RaggedTokens)
jax.tree_util.register_dataclass(Examples)


class BatchSource(NamedTuple):
    """The batches of one split.

    Attributes:
        sampler: Maps a step to its examples. Its shard must be `get_host_shard`'s.
        store: The image features, if the split has any.
        stream: Yields this process's shard of the batch of each step in a range.
    """

    sampler: BatchSampler
    store: FeatureStore | None
    stream: Callable[[range], Iterator[Batch]]


class ResidentData(NamedTuple):
    """A whole split, on each device.

    Attributes:
        examples: Their `image_indices` refer to `regions`.
        regions: The distinct images, [num_images, num_regions, ...]. The first is all padding.
    """

    examples: Examples
    regions: Regions | None


class BatchFeed:
    """Produces the inputs of each step, which `gather_batch` turns into its batch.

    Attributes:
        resident_data: The second argument of `gather_batch`; None if the batches are streamed.
    """

    def __init__(self, source: BatchSource, data_parallel: DataParallel) -> None:
        self._source, self._data_parallel = source, data_parallel
        self.resident_data: ResidentData | None = None
        fits = distributed.run_on_main_process(lambda: _count_bytes(source) <= _get_byte_limit())
        if fits and data_parallel.keeps_arrays_on_devices and not source.sampler.is_block_ordered:
            self.resident_data = data_parallel.replicate(load_resident_data(source))

    def get_inputs(self, step: int) -> StepInputs:
        """Returns what `stream` yields for `step`."""
        sampler, store, _ = self._source
        if self.resident_data is None:
            return self._data_parallel.shard_batch(sampler.get_batch(step, store))
        indices = sampler.get_indices(step)
        # Within one process, a compiled function transfers a small array faster itself.
        return self._data_parallel.shard_batch(indices) if jax.process_count() > 1 else indices

    def stream(self, steps: range) -> Iterator[StepInputs]:
        """Yields the inputs of each step."""
        if self.resident_data is not None:
            yield from map(self.get_inputs, steps)
            return
        shard_batch, batches = self._data_parallel.shard_batch, self._source.stream(steps)
        with ThreadPoolExecutor(max_workers=1) as executor:
            yield from executor.map(shard_batch, batches, buffersize=_NUM_PLACED_BATCHES)


def gather_batch(inputs: StepInputs, resident_data: ResidentData | None) -> Batch:
    """Returns one device's shard of the batch, as `BatchSampler.get_batch` would, under `jit`."""
    if isinstance(inputs, Batch):
        return inputs
    assert resident_data is not None
    (shape, slots), (examples, regions) = inputs, resident_data
    batch = collate_batch(examples, slots, shape.lengths)
    if regions is None or not shape.has_images:
        return batch
    image_indices = jnp.where(slots[:, 0] == EMPTY_SLOT, 0, examples.image_indices[slots[:, 0]])
    return batch._replace(regions=jax.tree.map(lambda field: field[image_indices], regions))


def load_resident_data(source: BatchSource) -> ResidentData:
    """Reads the features of the split's images into host memory."""
    examples = source.sampler.examples
    # `NO_IMAGE` sorts first, and its regions are all masked.
    indices, inverse = np.unique(np.append(examples.image_indices, NO_IMAGE), return_inverse=True)
    regions = None if source.store is None else source.store.lookup(indices)
    return ResidentData(Examples(examples.sides, inverse[:-1]), regions)


def _count_bytes(source: BatchSource) -> int:
    examples = source.sampler.examples
    num_bytes = sum(array.nbytes for array in jax.tree.leaves(examples))
    if source.store is not None:
        num_bytes += len(np.unique(examples.image_indices)) * source.store.spec.record.itemsize
    return num_bytes


def _get_byte_limit() -> float:
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" not in memory_stats:
        return _MAX_HOST_BYTES
    return min(_MAX_BYTES, _MAX_DEVICE_MEMORY_FRACTION * memory_stats["bytes_limit"])
