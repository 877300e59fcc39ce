"""A model's attention weights as arrays, for `vgmt analyze` and `Translator`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from vgmt_jax.data.records import Batch, Regions, TokenBatch
from vgmt_jax.errors import UserError
from vgmt_jax.models.base import Model, Variables

_COLLECTION = "intermediates"


class _Recorder(NamedTuple):
    """A public function that records attention to regions."""

    function_name: str
    query_axis: str

    @property
    def variable_name(self) -> str:
        return f"attention:{self.query_axis}"  # not an identifier, so no submodule has this name

    @property
    def axes(self) -> str:
        return f"[batch, heads, {self.query_axis}, num_regions]"


_SOURCE_RECORDER = _Recorder("record_region_attention", "source_length")
_TARGET_RECORDER = _Recorder("record_target_region_attention", "target_length")


class AttentionMaps(NamedTuple):
    """Attention weights without dropout. A field that does not apply to the model is None.

    Attributes:
        regions: From each source token to each region,
            [batch, layers, heads, source_length, num_regions].
        encoder: The encoder's self-attention over all of its inputs, visual ones included,
            [batch, layers, heads, input_length, input_length].
        cross: The decoder's cross-attention, [batch, layers, heads, target_length, memory_length].
        memory_segments: 0 for the memory's padding, [batch, memory_length].
        memory_is_visual: True where the memory is not the source text, [batch, memory_length].
        target_regions: From each target position to each region,
            [batch, layers, heads, target_length, num_regions].
    """

    regions: jax.Array | None
    encoder: jax.Array | None
    cross: jax.Array | None
    memory_segments: jax.Array | None
    memory_is_visual: jax.Array | None
    target_regions: jax.Array | None


def record_region_attention(module: nn.Module, weights: jax.Array) -> None:
    """Exposes text-to-image attention to `vgmt analyze` and `Translator`.

    Each call is one layer of `AttentionMaps.regions`. It does nothing in training and in search.
    A model whose encoder runs over the regions and the text together does not need it.

    Args:
        module: The calling module, `self`.
        weights: [batch, heads, source_length, num_regions], of one shape in all calls.
    """
    _record_weights(module, weights, _SOURCE_RECORDER)


def record_target_region_attention(module: nn.Module, weights: jax.Array) -> None:
    """Exposes a decoder's attention to the image to `vgmt analyze` and `Translator`.

    Each call is one layer of `AttentionMaps.target_regions`. It does nothing in training and in
    search. A model whose regions are part of the decoder's memory does not need it.

    Args:
        module: The calling module, `self`.
        weights: [batch, heads, target_length, num_regions], of one shape in all calls.
    """
    _record_weights(module, weights, _TARGET_RECORDER)


def _record_weights(module: nn.Module, weights: jax.Array, recorder: _Recorder) -> None:
    if jnp.ndim(weights) != 4:
        raise UserError(
            f"{recorder.function_name}: weights must be {recorder.axes}, "
            f"not of shape {jnp.shape(weights)}"
        )
    module.sow(_COLLECTION, recorder.variable_name, weights)


def compute_attention_maps(model: Model, variables: Variables, batch: Batch) -> AttentionMaps:
    """Runs the model once and returns its attention weights. It can be jitted with `model` static.

    `regions` is what the model passed to `record_region_attention`. Otherwise, if the encoder has a
    position for each region, it is the text-to-region block of the encoder's self-attention, which
    sums to less than 1. Likewise `target_regions` is what it passed to
    `record_target_region_attention`, or else the regions' block of the cross-attention. `encoder`
    and `cross` are None unless every layer records weights.

    Args:
        model: Any model, unbound.
        variables: Its variables.
        batch: Without `target`, the decoder is not run, so its attention is None.
    """
    bound_model = model.bind(variables, mutable=[_COLLECTION])
    memory_segments = bound_model.run_attention_layers(batch)
    recorded = bound_model.variables.get(_COLLECTION, {})
    num_layers = model.spec.transformer.layers
    encoder = _stack_layers(recorded.get("encoder", {}), "self_attention", num_layers)
    cross = _stack_layers(recorded.get("decoder", {}), "cross_attention", num_layers)

    memory_is_visual = None
    if memory_segments is not None:
        is_visual = _find_visual_positions(memory_segments, batch.source)
        memory_is_visual = jnp.broadcast_to(is_visual, memory_segments.shape)
    regions = _stack_region_attention(recorded, _SOURCE_RECORDER, batch.source, batch.regions)
    if regions is None:
        regions = _slice_region_attention(encoder, memory_is_visual, batch)
    target_regions = _stack_region_attention(
        recorded, _TARGET_RECORDER, batch.target, batch.regions
    )
    if target_regions is None:
        target_regions = _slice_cross_attention(cross, memory_is_visual, batch)
    return AttentionMaps(regions, encoder, cross, memory_segments, memory_is_visual, target_regions)


def _stack_layers(
    recorded: Mapping[str, Any], attention_name: str, num_layers: int
) -> jax.Array | None:
    """Returns [batch, layers, heads, queries, keys] from the first call of each layer."""
    layer_weights = []
    for index in range(num_layers):
        calls = recorded.get(f"layers_{index}", {}).get(attention_name, {}).get("weights")
        if not calls:
            return None
        layer_weights.append(calls[0])
    if len({weights.shape for weights in layer_weights}) > 1:
        return None
    return jnp.stack(layer_weights, axis=1)


def _stack_region_attention(
    recorded: Mapping[str, Any],
    recorder: _Recorder,
    queries: TokenBatch | None,
    regions: Regions | None,
) -> jax.Array | None:
    """Returns the weights that were passed to `recorder`, stacked along the layer axis."""
    layer_weights = []
    for path, calls in traverse_util.flatten_dict(recorded).items():
        if path[-1] == recorder.variable_name:
            layer_weights.extend(calls)
    if not layer_weights or queries is None or regions is None:
        return None
    batch_size, query_length = queries.tokens.shape
    expected = (batch_size, layer_weights[0].shape[1], query_length, regions.mask.shape[1])
    for weights in layer_weights:
        if weights.shape != expected:
            raise UserError(
                f"{recorder.function_name}: weights has shape {weights.shape}, but "
                f"{recorder.axes} is {expected}"
            )
    return jnp.stack(layer_weights, axis=1)


def _slice_cross_attention(
    cross: jax.Array | None, memory_is_visual: jax.Array | None, batch: Batch
) -> jax.Array | None:
    """Returns the regions' block of cross-attention over [regions; text] or the reverse."""
    if cross is None or memory_is_visual is None or batch.regions is None:
        return None
    source_length, num_regions = batch.source.tokens.shape[1], batch.regions.mask.shape[1]
    if cross.shape[-1] != num_regions + source_length:
        return None
    return jnp.where(memory_is_visual[0, 0], cross[..., :num_regions], cross[..., source_length:])


def _slice_region_attention(
    self_attention: jax.Array | None, memory_is_visual: jax.Array | None, batch: Batch
) -> jax.Array | None:
    """Returns the text-to-region block of self-attention over [regions; text] or the reverse."""
    if self_attention is None or batch.regions is None:
        return None
    source_length, num_regions = batch.source.tokens.shape[1], batch.regions.mask.shape[1]
    length = num_regions + source_length
    if self_attention.shape[-2:] != (length, length):
        return None
    if_regions_first = self_attention[..., num_regions:, :num_regions]
    if memory_is_visual is None or memory_is_visual.shape[1] != length:
        return if_regions_first
    if_text_first = self_attention[..., :source_length, source_length:]
    return jnp.where(memory_is_visual[0, 0], if_regions_first, if_text_first)


def _find_visual_positions(segments: jax.Array, source: TokenBatch) -> jax.Array:
    """Returns [memory_length], true for each position of `segments` that is not the source text's.

    The text is last, as in every shipped model, unless its padding shows that it is first.
    """
    length, text_length = segments.shape[1], source.segments.shape[1]
    if length <= text_length:
        return jnp.zeros(length, bool)
    text_is_last = (segments[:, -text_length:] == source.segments).all()
    text_is_first = (segments[:, :text_length] == source.segments).all() & ~text_is_last
    indices = jnp.arange(length)
    return jnp.where(text_is_first, indices >= text_length, indices < length - text_length)
