"""Batch normalization over the global batch, without its padding."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from vgmt_jax.data.records import BATCH_AXIS


class BatchNorm(nn.Module):
    """Replaces Flax's, whose mean of per-device means is wrong if devices hold unequal padding."""

    momentum: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: jax.Array, example_mask: jax.Array | None) -> jax.Array:
        """Normalizes each channel of `x`.

        Args:
            x: [batch, ..., channels]
            example_mask: False for padding, [batch]. The statistics of the other examples, over all
                devices, are used and update the running statistics. With None, or a microbatch that
                is all padding, the running statistics are used and stay unchanged.
        """
        channels = x.shape[-1]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_variance = self.variable("batch_stats", "var", jnp.ones, channels)
        mean, variance = running_mean.value, running_variance.value
        if example_mask is not None:
            mask = jnp.repeat(example_mask, x[0].size // channels)
            flat = jnp.where(mask[:, None], x.reshape(-1, channels).astype(jnp.float32), 0)
            sums = mask.sum(dtype=jnp.float32), flat.sum(axis=0), (flat**2).sum(axis=0)
            count, total, squares = jax.lax.psum(sums, BATCH_AXIS)
            divisor = jnp.maximum(count, 1)  # `where` alone would let NaN into the gradient
            mean = jnp.where(count > 0, total / divisor, mean)
            variance = jnp.where(count > 0, jnp.maximum(squares / divisor - mean**2, 0), variance)
            running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
            running_variance.value += (1 - self.momentum) * (variance - running_variance.value)
        scale = self.param("scale", nn.initializers.ones, channels)
        bias = self.param("bias", nn.initializers.zeros, channels)
        normalized = (x - mean) * (scale * jax.lax.rsqrt(variance + self.epsilon)) + bias
        return normalized.astype(x.dtype)
