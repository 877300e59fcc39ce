"""The exact GELU activation, which stores only its input for the backward pass."""

import math

import jax
import jax.numpy as jnp


@jax.checkpoint
def gelu(x: jax.Array) -> jax.Array:
    """Returns `jax.nn.gelu(x, approximate=False)`, computed from `erf` instead of `erfc`."""
    exact = x.astype(jnp.float32)
    return (0.5 * exact * (1 + jax.lax.erf(exact / math.sqrt(2)))).astype(x.dtype)
