"""Scaled dot-product attention, with a float32 softmax whatever the inputs' dtype."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from vgmt_jax.ops.matmul import matmul, prevent_fusion

MASK_VALUE = -1e9  # the score of a masked key; finite, so that a fully masked query stays finite


def attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    apply_dropout: Callable[[jax.Array], jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Computes `softmax(queries @ keys / sqrt(head_width)) @ values`.

    Args:
        queries: [batch, heads, query_length, head_width]
        keys: [batch, heads, head_width, key_length], transposed as the matmul reads them.
        values: [batch, heads, key_length, value_width]
        mask: True where a query may attend to a key, [batch, query_length or 1, key_length].
        apply_dropout: Scales each weight by a factor that does not depend on it.

    Returns:
        The output [batch, heads, query_length, value_width], and the weights before dropout
        [batch, heads, query_length, key_length].
    """
    weights = _softmax(matmul(queries, keys), mask, 1 / math.sqrt(queries.shape[-1]))
    kept = weights if apply_dropout is None else apply_dropout(weights)
    return matmul(kept, values), weights


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _softmax(scores: jax.Array, mask: jax.Array, scale: float) -> jax.Array:
    """Computes in float32, and stores only its result, in the dtype of `scores`."""
    scaled = jnp.where(mask[:, None], scores.astype(jnp.float32) * scale, MASK_VALUE)
    weights = jax.nn.softmax(scaled).astype(scores.dtype)
    return prevent_fusion(weights)  # fused into the next matmul, it slows a CPU's search by 4%


def _compute_forward(
    scores: jax.Array, mask: jax.Array, scale: float
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    weights = _softmax(scores, mask, scale)
    return weights, (weights, mask)


def _compute_backward(
    scale: float, residuals: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, None]:
    weights, mask = residuals
    exact, cotangent = weights.astype(jnp.float32), cotangent.astype(jnp.float32)
    scores_grad = exact * (cotangent - (exact * cotangent).sum(axis=-1, keepdims=True))
    return jnp.where(mask[:, None], scores_grad * scale, 0).astype(weights.dtype), None


_softmax.defvjp(_compute_forward, _compute_backward)
