"""The output layer in the layout that is fastest in search: vocabulary first, bias included."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from vgmt_jax.models.base import OutputLayer
from vgmt_jax.ops.attention import MASK_VALUE
from vgmt_jax.ops.top_k import ROW_COUNT

_ALIGNMENT = 8  # matmuls are fastest if the contracted axis is a multiple of this


class SearchOutputLayer(NamedTuple):
    """Computes logits with a single matmul, whose left operand is the weights.

    A CPU repacks the right operand of every matmul, so that should be the few hidden states. The
    bias is one more column of the weights, which saves a pass over the logits.
    """

    matrix: jax.Array  # [vocabulary padded to `ROW_COUNT`, 1 + width padded to `_ALIGNMENT`]

    @classmethod
    def from_output_layer(cls, layer: OutputLayer) -> Self:
        """Rearranges a model's output layer. The padding tokens get a probability of 0."""
        width, vocabulary_size = layer.matrix.shape
        token_padding = -vocabulary_size % ROW_COUNT
        width_padding = -(width + 1) % _ALIGNMENT
        weights = jnp.pad(layer.matrix.T, ((0, token_padding), (0, width_padding)))
        bias = jnp.pad(layer.bias, (0, token_padding), constant_values=MASK_VALUE)
        return cls(jnp.concatenate([bias[:, None].astype(weights.dtype), weights], axis=1))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps hidden states [slots, beam, width] to float32 logits [vocabulary, slots, beam]."""
        slot_count, beam, width = x.shape
        padding = ((1, self.matrix.shape[1] - width - 1), (0, 0))
        columns = jnp.pad(x.reshape(-1, width).T, padding, constant_values=1)
        columns = columns.astype(self.matrix.dtype)
        logits = jnp.matmul(self.matrix, columns, preferred_element_type=jnp.float32)
        return logits.reshape(-1, slot_count, beam)
