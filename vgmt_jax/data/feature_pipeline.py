"""Prefetches batches on background threads, in the order that a `BatchSampler` defines."""

import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vgmt_jax.data.feature_records import gather_regions
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.records import Batch
from vgmt_jax.data.sampler import BatchSampler

_NUM_READER_THREADS = 2
_NUM_PREFETCHED_BATCHES = 4


def stream_batches(
    sampler: BatchSampler, store: FeatureStore | None, steps: range
) -> Iterator[Batch]:
    """Yields `sampler.get_batch(step, store)` for each of `steps`.

    Only a store that is large enough for block order needs TensorFlow.
    """
    if store is not None and sampler.is_block_ordered:
        yield from _stream_windows(sampler, store, steps)
        return
    with ThreadPoolExecutor(_NUM_READER_THREADS) as executor:
        get_batch = functools.partial(sampler.get_batch, store=store)
        yield from executor.map(get_batch, steps, buffersize=_NUM_PREFETCHED_BATCHES)


def _stream_windows(sampler: BatchSampler, store: FeatureStore, steps: range) -> Iterator[Batch]:
    """Reads the records with `tf.data`, one range of `sampler.get_read_bounds` at a time."""
    if not steps:
        return
    from vgmt_jax.data.tensorflow_on_cpu import tf  # slow to import, and optional

    bounds = sampler.get_read_bounds(steps)

    def read_records(read_index: np.int64) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sorted image indices of one read, and their records as bytes."""
        read_steps = range(bounds[read_index], bounds[read_index + 1])
        indices = np.unique(np.concatenate([*map(sampler.get_image_indices, read_steps)]))
        return indices, store.read(indices).view(np.uint8)

    @tf.autograph.experimental.do_not_convert  # it has no control flow to rewrite
    def read_in_graph(read_index: tf.Tensor) -> tuple[tf.Tensor, ...]:
        dtypes = [tf.int64, tf.uint8]
        return tuple(tf.numpy_function(read_records, [read_index], dtypes, stateful=False))

    # Not `from_generator`: that resets glibc's trim threshold, which slows every step on a CPU.
    dataset = tf.data.Dataset.range(len(bounds) - 1).map(read_in_graph, _NUM_READER_THREADS)
    options = tf.data.Options()
    options.autotune.enabled = False  # it would add a buffer of entire windows
    reads = dataset.with_options(options).as_numpy_iterator()
    for (start, stop), (indices, content) in zip(itertools.pairwise(bounds), reads, strict=True):
        records = content.view(store.spec.record)
        for step in range(start, stop):
            record_indices = np.searchsorted(indices, sampler.get_image_indices(step))
            regions = gather_regions(records, record_indices) if len(record_indices) else None
            yield sampler.get_batch(step)._replace(regions=regions)
