"""The discriminator between real regions and imagined tokens (the paper's figure 3)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from vgmt_jax.models.layers import Linear, masked_mean

_NEGATIVE_SLOPE = 0.2  # of the leaky ReLU


class Discriminator(nn.Module):
    """A shared trunk with an unconditional head, D(x), and a conditional one, D(x, s)."""

    width: int

    def setup(self) -> None:
        self.trunk = [Linear(self.width), Linear(self.width)]
        self.unconditional_head = Linear(1)
        self.joint = Linear(self.width)
        self.conditional_head = Linear(1)

    def encode_image(self, tokens: jax.Array, mask: jax.Array) -> jax.Array:
        """Applies the trunk to each visual token and averages, since regions have no order.

        Args:
            tokens: [batch, num_tokens, visual_width]
            mask: False for padding, [batch, num_tokens].

        Returns:
            [batch, width]
        """
        for layer in self.trunk:
            tokens = nn.leaky_relu(layer(tokens), _NEGATIVE_SLOPE)
        return masked_mean(tokens, mask)

    def score_unconditional(self, image: jax.Array) -> jax.Array:
        """Returns the logit of D(x), [batch], for the result of `encode_image`."""
        return self.unconditional_head(image)[:, 0].astype(jnp.float32)

    def score_conditional(self, image: jax.Array, sentence: jax.Array) -> jax.Array:
        """Returns the logit of D(x, s), [batch]. No gradient reaches `sentence` [batch, width]."""
        pair = jnp.concatenate([image, jax.lax.stop_gradient(sentence)], axis=-1)
        logits = self.conditional_head(nn.leaky_relu(self.joint(pair), _NEGATIVE_SLOPE))
        return logits[:, 0].astype(jnp.float32)
