"""Layer normalization in float32, which stores only its input for the backward pass."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

type _Residuals = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # x, mean, 1 / std, scale


class LayerNorm(nn.Module):
    """Equals Flax's `LayerNorm`, but the result has the dtype of the input."""

    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, width)
        bias = self.param("bias", nn.initializers.zeros, width)
        # A CPU sums the gradients faster over one leading axis.
        return _normalize(self.epsilon, x.reshape(-1, width), scale, bias).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(epsilon: float, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    output, _ = _compute_forward(epsilon, x, scale, bias)
    return output


def _compute_forward(
    epsilon: float, x: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[jax.Array, _Residuals]:
    exact = x.astype(jnp.float32)
    mean = exact.mean(axis=-1, keepdims=True)
    variance = jnp.maximum((exact * exact).mean(axis=-1, keepdims=True) - mean * mean, 0)
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    output = (exact - mean) * inverse_std * scale + bias
    return output.astype(x.dtype), (x, mean, inverse_std, scale)


def _compute_backward(
    epsilon: float, residuals: _Residuals, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x, mean, inverse_std, scale = residuals
    cotangent = cotangent.astype(jnp.float32)
    # Not the forward pass's expression, whose float32 result XLA would then store.
    normalized = x.astype(jnp.float32) * inverse_std - mean * inverse_std
    scaled = cotangent * scale
    projection = (scaled * normalized).mean(axis=-1, keepdims=True)
    x_grad = (scaled - scaled.mean(axis=-1, keepdims=True) - normalized * projection) * inverse_std
    scale_grad = (cotangent * normalized).astype(x.dtype).sum(axis=0, dtype=jnp.float32)
    return x_grad.astype(x.dtype), scale_grad, cotangent.sum(axis=0)


_normalize.defvjp(_compute_forward, _compute_backward)
