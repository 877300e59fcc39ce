"""The captioner, which reconstructs the source sentence from an image (section 3.3, equation 9)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from vgmt_jax.models.imagination.lstm import LSTM
from vgmt_jax.models.layers import Linear, make_embedding
from vgmt_jax.models.noise import TrainingRng, dropout
from vgmt_jax.ops.matmul import linear, transpose


class Captioner(nn.Module):
    """A one-layer LSTM language model whose initial state is computed from the pooled image."""

    vocabulary_size: int
    width: int

    @nn.compact
    def __call__(self, image: jax.Array, tokens: jax.Array, rng: TrainingRng | None) -> jax.Array:
        """Computes teacher-forced logits of each next token.

        Args:
            image: [batch, visual_width]
            tokens: [batch, length]
            rng: For dropout. None outside training.

        Returns:
            [batch, length, vocabulary_size]
        """
        token_embedding = make_embedding(self.vocabulary_size, self.width, name="words")
        cell, hidden = jnp.split(Linear(2 * self.width, name="start")(image), 2, axis=-1)
        inputs = dropout(token_embedding(tokens) * self.width**0.5, rng, (*self.path, "inputs"))
        states = LSTM(name="lstm")(inputs, cell, jnp.tanh(hidden))
        outputs = dropout(states, rng, self.path)
        bias = self.param("word_bias", nn.initializers.zeros, self.vocabulary_size)
        matrix = transpose(token_embedding.embedding.astype(bias.dtype))
        return linear(Linear(self.width, name="output")(outputs), matrix, bias)
