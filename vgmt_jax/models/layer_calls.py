"""Calls a stack's layers so that one of them is traced and optimized for all."""

from typing import Any

import flax.linen as nn
import jax

from vgmt_jax.models.layers import DecoderLayer, EncoderLayer
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.ops.matmul import get_activation_dtype

_DROPOUT_STREAMS = (
    "self_attention/attention",
    "self_residual/hidden",
    "cross_attention/attention",
    "cross_residual/hidden",
    "feed_forward_residual/hidden",
)


def call_layer(layer: EncoderLayer, rng: TrainingRng | None, x: jax.Array, *arguments: Any) -> Any:
    """Returns `layer(x, *arguments)`, rematerialized or from a shared trace where that applies.

    Args:
        layer: A bound layer.
        rng: The random state, which is also one of `arguments`.
        x: The layer's input, [batch, length, width].
        *arguments: The layer's other arguments.
    """
    if rng is not None and rng.rematerialize:
        return nn.remat(lambda layer, *arguments: layer(*arguments))(layer, x, *arguments)
    if type(layer) not in (EncoderLayer, DecoderLayer):
        return layer(x, *arguments)  # a subclass may depend on its path, its own fields or state
    if layer.is_initializing() or layer.is_mutable_collection("intermediates"):
        return layer(x, *arguments)

    unbound_layer, params = type(layer)(layer.settings, parent=None), layer.variables["params"]
    # The first layer's input must have the dtype of the others', or it would be traced again.
    x = x.astype(get_activation_dtype(params["feed_forward"]["expand"]["kernel"].dtype))
    if rng is None:
        return _apply_inlined(unbound_layer, params, x, *arguments)
    layer_rng = rng.reserve_streams(layer.path, _DROPOUT_STREAMS)
    arguments = tuple(layer_rng if argument is rng else argument for argument in arguments)
    return _apply_as_function(unbound_layer, params, x, *arguments)


def _apply_layer(layer: EncoderLayer, params: Any, *arguments: Any) -> Any:
    return layer.apply({"params": params}, *arguments)


_apply_inlined = jax.jit(_apply_layer, static_argnums=0, inline=True)
# XLA optimizes the function once and then inlines it. `scan` would also copy each activation.
_apply_as_function = jax.jit(_apply_layer, static_argnums=0, inline=jax.Inline.XLA_LATE)
