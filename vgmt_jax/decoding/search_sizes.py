"""Chooses a search's static sizes for the device. They never depend on the other sentences.

A CPU is bound by arithmetic and by its caches, so it gets few slots and tight padding. An
accelerator is bound by kernel launches and by synchronization with the host, so it gets many
slots, few shapes to compile, and several steps between two tests of the loop's condition.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

from vgmt_jax.data.buckets import round_up
from vgmt_jax.data.examples import NUM_EOS_TOKENS
from vgmt_jax.decoding.batching import BatchSizes
from vgmt_jax.decoding.beam_search import SearchCapacity
from vgmt_jax.models.base import TranslationModel

LENGTH_MULTIPLE = 8  # floats in a vector register; attention is fastest over a multiple of this

_TYPICAL_LENGTH = 24  # on a CPU, longer sources get proportionally fewer slots
_PADDED_LENGTHS = _TYPICAL_LENGTH * 2 ** np.arange(12)
_SHORT_LENGTH = 16
_MIN_EXTRA_STEPS = 8  # by which an output may exceed its padded source and still fit the cache
_UNSHARED_FRACTION = 1 / 3  # a trained model's hypotheses share the rest of their prefix
_MAX_NARROW_WIDTH = 256
_PREFILLS_TO_FILL_SLOTS = 8
_SENTENCES_PER_SLOT = 16  # in one batch
_SENTENCES_PER_SLOT_WITH_IMAGES = 4

_CPU_HYPOTHESES_PER_STEP = 80
_ACCELERATOR_STEPS_PER_ITERATION = 4
_ACCELERATOR_SLOT_BYTES = 2**31  # for the keys, values and logits of all slots
_MAX_SLOTS = 1024
_MAX_SLOTS_WITH_IMAGES = 256  # the features of a whole batch are transferred, padding included


def get_padded_lengths(beam: int) -> np.ndarray:
    """Returns the source lengths for which a search is compiled, in ascending order."""
    if jax.default_backend() != "cpu":
        return _PADDED_LENGTHS[1:]
    if beam == 1:  # the encoder and the memory, which padding enlarges, are half of the cost
        return np.array([_SHORT_LENGTH, *_PADDED_LENGTHS])
    return _PADDED_LENGTHS


def compute_max_lengths(source_lengths: np.ndarray, model: TranslationModel) -> np.ndarray:
    """Returns the maximum translation length for each source length, in tokens without `</s>`."""
    return (2 * source_lengths + 10).clip(max=model.spec.transformer.max_positions - 1)


def compute_capacity(
    models: Sequence[TranslationModel], beam: int, padded_length: int
) -> SearchCapacity:
    """Returns the sizes of a search with an ensemble of `models` over sources of one length."""
    if jax.default_backend() == "cpu":
        slot_count, cache_size = _compute_cpu_sizes(models, beam, padded_length)
        steps_per_iteration = 1
    else:
        slot_count, cache_size = _compute_accelerator_sizes(models, beam, padded_length)
        steps_per_iteration = _ACCELERATOR_STEPS_PER_ITERATION
    slot_count = max(1, slot_count)
    prefill_batch_size = math.ceil(slot_count / _PREFILLS_TO_FILL_SLOTS)
    slot_count -= slot_count % prefill_batch_size

    max_length = int(compute_max_lengths(np.array(padded_length - NUM_EOS_TOKENS), models[0]))
    return SearchCapacity(
        slot_count, prefill_batch_size, cache_size, max_length, steps_per_iteration
    )


def compute_batch_sizes(
    models: Sequence[TranslationModel], beam: int, padded_length: int
) -> BatchSizes:
    """Returns how many sentences one call of the compiled search takes."""
    slot_count = compute_capacity(models, beam, padded_length).slot_count
    if any(model.sees_pictures for model in models):
        return BatchSizes(slot_count, slot_count * _SENTENCES_PER_SLOT_WITH_IMAGES)
    return BatchSizes(slot_count, slot_count * _SENTENCES_PER_SLOT)


def _compute_cache_size(step_count: int, beam: int, unshared_fraction: float) -> int:
    return round_up(math.ceil(step_count * (1 + unshared_fraction * (beam - 1))), LENGTH_MULTIPLE)


def _compute_cpu_sizes(
    models: Sequence[TranslationModel], beam: int, padded_length: int
) -> tuple[int, int]:
    """Returns (slot_count, cache_size): just enough hypotheses to amortize reading the weights."""
    width = max(model.spec.transformer.width for model in models)
    slot_count = max(_CPU_HYPOTHESES_PER_STEP, width // 3) // beam
    slot_count = slot_count * _TYPICAL_LENGTH // max(padded_length, _TYPICAL_LENGTH)
    step_count = padded_length + max(_MIN_EXTRA_STEPS, padded_length // 8)
    # Relying on shared prefixes risks a second search, which pays off only in a narrow model,
    # where attention dominates the cost.
    unshared_fraction = _UNSHARED_FRACTION if width <= _MAX_NARROW_WIDTH else 1
    return slot_count, _compute_cache_size(step_count, beam, unshared_fraction)


def _compute_accelerator_sizes(
    models: Sequence[TranslationModel], beam: int, padded_length: int
) -> tuple[int, int]:
    """Returns (slot_count, cache_size): as many slots as fit the memory budget.

    The cache has room for an output of the maximum length, since a second search compiles again.
    """
    cache_size = _compute_cache_size(2 * padded_length + _MIN_EXTRA_STEPS, beam, _UNSHARED_FRACTION)
    floats_per_slot = 0
    for model in models:
        settings = model.spec.transformer
        floats_per_slot += 2 * settings.layers * settings.width * (cache_size + padded_length)
        floats_per_slot += beam * model.spec.vocabulary_size
    has_images = any(model.sees_pictures for model in models)
    max_slots = _MAX_SLOTS_WITH_IMAGES if has_images else _MAX_SLOTS
    return min(max_slots, _ACCELERATOR_SLOT_BYTES // (4 * floats_per_slot)), cache_size
