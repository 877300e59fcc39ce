"""Batches examples for inference, without packing, across all devices and hosts.

An example's padded length and batch size depend on that example alone. The same compiled program
therefore computes it whatever the other examples are, and its result is bit-identical.
"""

import collections
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from vgmt_jax import distributed
from vgmt_jax.data.buckets import pad_and_reshape, round_up
from vgmt_jax.data.examples import EMPTY_SLOT, Examples, RaggedTokens, collate
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.records import Batch
from vgmt_jax.models.base import Variables

_PADDED_LENGTHS = 2 ** np.arange(5, 16)
_CPU_BATCH_TOKENS = 256  # on each side of a batch, including padding
_ACCELERATOR_BATCH_TOKENS = 4096
_MAX_THREADS = 16


class BatchSizes(NamedTuple):
    """The sizes of the batches of one padded length."""

    parallel: int  # examples that are computed at once; batches are filled in multiples of this
    padded: int  # the size of the batch axis


class _BatchPlan(NamedTuple):
    example_indices: np.ndarray  # [batch], padded with EMPTY_SLOT
    padded_length: int


def make_inference_examples(
    sides: Sequence[Sequence[RaggedTokens]], image_indices: np.ndarray | None
) -> Examples:
    """Builds examples from the source side and any target side. None means no images."""
    if image_indices is None:
        image_indices = np.full(len(sides[0][0].lengths), NO_IMAGE)
    return Examples(tuple(map(tuple, sides)), image_indices)


def round_up_lengths(lengths: np.ndarray, choices: np.ndarray = _PADDED_LENGTHS) -> np.ndarray:
    """Returns, for each length, the smallest of the ascending `choices` that is not below it."""
    return choices[np.searchsorted(choices, lengths)]


def map_batched(
    examples: Examples,
    store: FeatureStore | None,
    compute: Callable[..., Any],
    variables: Variables | Sequence[Variables],
    *extras: Sequence[np.ndarray],
    padded_lengths: np.ndarray | None = None,
    get_batch_sizes: Callable[[int], BatchSizes] | None = None,
) -> list[Any]:
    """Applies a function to batches of examples. Every host must call it with the same examples.

    Args:
        examples: The examples.
        store: The store that the examples' image indices refer to.
        compute: Called as `compute(variables, batch, *extras)`. It returns a pytree of arrays
            with a leading batch axis.
        variables: They are replicated on the devices.
        *extras: Further inputs, each with one array per example, which are stacked for each batch.
        padded_lengths: [examples]. By default, each length is rounded up to a power of two.
        get_batch_sizes: The sizes for a padded length, if padding examples cost `compute` nothing.

    Returns:
        Each example's slice of the outputs, as NumPy arrays, in the order of `examples`.
    """
    if padded_lengths is None:
        padded_lengths = round_up_lengths(examples.get_lengths().max(axis=1))
    thread_count = _get_thread_count()
    # Hosts may have different thread counts, but all must make the same plan.
    worker_count = sum(distributed.all_gather_object(thread_count))
    get_batch_sizes = get_batch_sizes or _get_dense_sizes
    plans = _plan_batches(examples, padded_lengths, get_batch_sizes, worker_count)
    plans = plans[distributed.process_index :: distributed.process_count]
    replicas = [jax.device_put(variables, device) for device in jax.local_devices()[: len(plans)]]

    def run_batch(batch_index: int) -> dict[int, Any]:
        indices = plans[batch_index].example_indices
        batch = _make_batch(examples, store, plans[batch_index])
        extra_indices = np.where(indices == EMPTY_SLOT, indices[0], indices)
        stacks = (np.stack([extra[index] for index in extra_indices]) for extra in extras)
        with jax.default_matmul_precision("highest"):  # or an accelerator would round float32
            outputs = compute(replicas[batch_index % len(replicas)], batch, *stacks)
        arrays, structure = jax.tree.flatten(jax.device_get(outputs))
        unstacked = (jax.tree.unflatten(structure, leaves) for leaves in zip(*arrays, strict=True))
        return dict(zip(indices[indices != EMPTY_SLOT].tolist(), unstacked, strict=False))

    with ThreadPoolExecutor(thread_count) as pool:
        local_outputs = list(pool.map(run_batch, range(len(plans))))
    results: dict[int, Any] = {}
    for host_outputs in distributed.all_gather_object(local_outputs):
        for batch_outputs in host_outputs:
            results |= batch_outputs
    return [results[index] for index in range(len(examples))]


def _make_batch(examples: Examples, store: FeatureStore | None, plan: _BatchPlan) -> Batch:
    indices, length = plan
    source, *target = (collate(side, indices[:, None], length) for side in examples.sides)
    image_indices = np.where(indices == EMPTY_SLOT, NO_IMAGE, examples.image_indices[indices])
    regions = None
    if store is not None and image_indices[0] != NO_IMAGE:
        regions = store.lookup(image_indices)
    return Batch(source, target[0] if target else None, regions)


def _get_thread_count() -> int:
    """Returns the number of batches in flight.

    On a CPU, one step of one batch is too little work to parallelize, so each core gets a batch.
    An accelerator computes one batch while the next is collated.
    """
    if jax.default_backend() != "cpu":
        return 2 * jax.local_device_count()
    return max(min(os.process_cpu_count() or 1, _MAX_THREADS), jax.local_device_count())


def _get_dense_sizes(padded_length: int) -> BatchSizes:
    is_cpu = jax.default_backend() == "cpu"
    token_count = _CPU_BATCH_TOKENS if is_cpu else _ACCELERATOR_BATCH_TOKENS
    batch_size = max(1, token_count // padded_length)
    return BatchSizes(batch_size, batch_size)


def _plan_batches(
    examples: Examples,
    padded_lengths: np.ndarray,
    get_batch_sizes: Callable[[int], BatchSizes],
    worker_count: int,
) -> list[_BatchPlan]:
    """Groups examples by shape, longest first, and divides each group evenly among the workers."""
    lengths = examples.get_lengths().max(axis=1)
    has_image = examples.image_indices != NO_IMAGE
    indices_by_shape = collections.defaultdict(list)
    for index in np.argsort(-lengths, kind="stable"):
        indices_by_shape[int(padded_lengths[index]), has_image[index]].append(index)
    plans = []
    for (padded_length, _), indices in indices_by_shape.items():
        sizes = get_batch_sizes(padded_length)
        batch_count = round_up(math.ceil(len(indices) / sizes.padded), worker_count)
        filled_size = round_up(math.ceil(len(indices) / batch_count), sizes.parallel)
        batches = pad_and_reshape(filled_size, np.array(indices))
        padding = ((0, 0), (0, sizes.padded - filled_size))
        batches = np.pad(batches, padding, constant_values=EMPTY_SLOT)
        plans += [_BatchPlan(batch, padded_length) for batch in batches]
    return plans
