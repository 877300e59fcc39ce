"""The imagination network: from an encoded sentence to a grid of visual tokens (section 3.2)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vgmt_jax.models.imagination.batch_norm import BatchNorm
from vgmt_jax.models.layers import Linear, masked_softmax
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.transformer import States


class Condition(NamedTuple):
    """The Gaussian from which conditioning augmentation samples."""

    mean: jax.Array  # [batch, condition_size]
    log_variance: jax.Array  # [batch, condition_size]


class ConvBatchNorm(nn.Module):
    """A 3x3 convolution and a batch norm, on [batch, height, width, channels]."""

    channels: int

    @nn.compact
    def __call__(self, x: jax.Array, example_mask: jax.Array | None) -> jax.Array:
        x = nn.Conv(self.channels, (3, 3), use_bias=False, name="convolution")(x)
        return BatchNorm(name="norm")(x, example_mask)


class Generator(nn.Module):
    """The two stages, F0 and F1. `ImagiTOptions` describes the fields."""

    channels: int
    grid: int
    up_blocks: int
    pool: int
    condition_size: int
    noise_size: int
    output_width: int

    def setup(self) -> None:
        self.condition = Linear(2 * self.condition_size)
        self.grid_projection = Linear(self.grid**2 * self.channels, use_bias=False, name="seed")
        self.grid_norm = BatchNorm(name="seed_norm")
        self.f0_up = [ConvBatchNorm(self.channels) for _ in range(self.up_blocks)]
        self.text_projection = Linear(self.channels, use_bias=False, name="word_projection")
        self.residual_in = [ConvBatchNorm(2 * self.channels) for _ in range(2)]
        self.residual_out = [ConvBatchNorm(2 * self.channels) for _ in range(2)]
        self.f1_up = ConvBatchNorm(self.channels)
        self.output = Linear(self.output_width)

    def __call__(
        self, text: States, rng: TrainingRng | None, has_images: bool
    ) -> tuple[jax.Array, Condition]:
        """Generates visual tokens.

        Args:
            text: The encoded source, [batch, source_length, width].
            rng: With None, the conditioning mean and z = 0 are used.
            has_images: Only training batches with images use and update the batch statistics.
                Text-only data has another topic distribution, whose mean would shift every imagined
                image at test time.

        Returns:
            The tokens [batch, num_cells, output_width], and the conditioning distribution.
        """
        batch_size = len(text.segments)
        example_mask = None
        if rng is not None and has_images:
            example_mask = text.segments[:, 0] > 0
        augmented, condition = self.augment_condition(text.vectors[:, 0], rng)
        z_shape = (batch_size, self.noise_size)
        z = jnp.zeros(z_shape) if rng is None else rng.normal("z", z_shape)
        f0 = self.compute_f0(z, augmented, example_mask)
        f1 = self.compute_f1(f0, self.attend_to_text(f0, text), example_mask)
        side = f1.shape[1] // self.pool
        pooled = f1.reshape(batch_size, side, self.pool, side, self.pool, -1).mean(axis=(2, 4))
        return self.output(pooled.reshape(batch_size, side**2, -1)), condition

    def augment_condition(
        self, sentence: jax.Array, rng: TrainingRng | None
    ) -> tuple[jax.Array, Condition]:
        """Equation 5: returns a sample [batch, condition_size] and its distribution."""
        condition = Condition(*jnp.split(self.condition(sentence).astype(jnp.float32), 2, axis=-1))
        if rng is None:
            return condition.mean, condition
        epsilon = rng.normal("condition", condition.mean.shape)
        return condition.mean + jnp.exp(condition.log_variance / 2) * epsilon, condition

    def compute_f0(
        self, z: jax.Array, augmented: jax.Array, example_mask: jax.Array | None
    ) -> jax.Array:
        """Equation 6: returns the first feature map, [batch, side, side, channels]."""
        x = self.grid_projection(jnp.concatenate([z, augmented], axis=-1))
        x = nn.relu(self.grid_norm(x, example_mask))
        x = x.reshape(-1, self.grid, self.grid, self.channels)
        for convolution in self.f0_up:
            x = _apply_up_block(convolution, x, example_mask)
        return x

    def attend_to_text(self, f0: jax.Array, text: States) -> jax.Array:
        """Equation 8, word attention: returns each cell's context vector, shaped like `f0`."""
        projected = self.text_projection(text.vectors)
        scores = jnp.einsum("bhwc,blc->bhwl", f0, projected)
        weights = masked_softmax(scores, text.segments[:, None, None] > 0)
        return jnp.einsum("bhwl,blc->bhwc", weights, projected)

    def compute_f1(
        self, f0: jax.Array, context: jax.Array, example_mask: jax.Array | None
    ) -> jax.Array:
        """Equation 7: two residual blocks and an up-block, [batch, 2 side, 2 side, channels]."""
        x = jnp.concatenate([f0, context], axis=-1)
        for first, second in zip(self.residual_in, self.residual_out, strict=True):
            x += second(nn.relu(first(x, example_mask)), example_mask)
        return _apply_up_block(self.f1_up, x, example_mask)


def _apply_up_block(
    convolution: ConvBatchNorm, x: jax.Array, example_mask: jax.Array | None
) -> jax.Array:
    """Doubles the height and the width by nearest-neighbor upsampling, then convolves."""
    return nn.relu(convolution(x.repeat(2, axis=1).repeat(2, axis=2), example_mask))
