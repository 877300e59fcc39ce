"""The fraction of the decoder's cross-attention that falls on visual positions of the memory."""

import functools

import jax
import msgspec
import numpy as np

from vgmt_jax.analysis.inputs import AnalysisInputs, NotApplicableError
from vgmt_jax.analysis.result import Result
from vgmt_jax.data.records import Batch
from vgmt_jax.decoding.batching import map_batched
from vgmt_jax.decoding.forced import encode_split
from vgmt_jax.models.attention_maps import compute_attention_maps
from vgmt_jax.models.base import Model, Variables


class DecoderAttention(Result, frozen=True):
    """Cross-attention on visual positions, as means over heads, target tokens and sentences.

    Attributes:
        percent_by_layer: The percentage of each decoder layer's attention.
        uniform_percent: The percentage that uniform attention would give.
    """

    percent_by_layer: list[float] = msgspec.field(name="layers")
    uniform_percent: float | None = msgspec.field(default=None, name="even")


def analyze_decoder_attention(inputs: AnalysisInputs) -> DecoderAttention:
    """Averages the attention on regions or imagined tokens, with the references as targets."""
    split, store = inputs.split, None
    if inputs.sees_images or not inputs.model.imagines:
        inputs.require_image_input()
        split, store = split.select_with_images(), split.store
    fractions = map_batched(
        encode_split(inputs.trained, split),
        store,
        functools.partial(compute_visual_fractions, inputs.model),
        inputs.trained.variables,
    )
    by_layer, uniform = zip(*fractions, strict=True)
    if not np.any(uniform):
        raise NotApplicableError("the decoder's memory has no visual position")
    if by_layer[0] is None:
        raise NotApplicableError("the decoder's layers record no cross-attention over the memory")
    return DecoderAttention(
        percent_by_layer=(100 * np.mean(by_layer, axis=0, dtype=float)).round(2).tolist(),
        uniform_percent=round(100 * float(np.mean(uniform)), 2),
    )


@functools.partial(jax.jit, static_argnums=0)
def compute_visual_fractions(
    model: Model, variables: Variables, batch: Batch
) -> tuple[jax.Array | None, jax.Array]:
    """Computes the fraction of each example's cross-attention that is on visual positions.

    Returns:
        The model's fractions [batch, layers], or None if its layers record no weights over the
        memory; and the fractions of uniform attention [batch].
    """
    maps = compute_attention_maps(model, variables, batch)
    assert batch.target is not None
    assert maps.memory_segments is not None and maps.memory_is_visual is not None
    is_visual, is_present = maps.memory_is_visual, maps.memory_segments > 0
    uniform = (is_present & is_visual).sum(axis=1) / is_present.sum(axis=1)
    if maps.cross is None or maps.cross.shape[-1] != is_visual.shape[1]:
        return None, uniform
    by_head = maps.cross.sum(axis=-1, where=is_visual[:, None, None, None])
    by_token = by_head.mean(axis=2)  # [batch, layers, target_length]
    return by_token.mean(axis=-1, where=batch.target.segments[:, None] > 0), uniform
