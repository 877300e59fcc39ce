"""Subword noise: at each step, random tokens are split into two shorter ones.

As with BPE dropout (Provilkov et al. 2020), a model then learns how words are composed.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from vgmt_jax.data.records import TokenBatch
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.tokenization.tokenizer import PAD


@dataclasses.dataclass(frozen=True)
class SubwordSplitter:
    """Splits random tokens of a batch.

    Attributes:
        split_table: From the tokenizer's `build_split_table`, [vocabulary_size, num_splits, 2].
        probability: The probability that a token is split, if it can be.
        max_positions: The length beyond which a sequence does not grow.
    """

    split_table: np.ndarray
    probability: float
    max_positions: int

    def __call__(self, text: TokenBatch, rng: TrainingRng, stream_name: str) -> TokenBatch:
        """Returns `text` with split tokens, in arrays that are longer by `probability`.

        Once a sequence is full, its remaining tokens are not split, so no token is dropped.
        """
        input_length = text.tokens.shape[1]
        length = min(math.ceil(input_length * (1 + self.probability)), self.max_positions)
        padding = max(0, length - input_length)
        text = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, padding))), text)
        is_token, shape = text.segments > 0, text.tokens.shape

        split_indices = rng.integers(f"{stream_name}/way", shape, self.split_table.shape[1])
        token_pairs = jnp.asarray(self.split_table)[text.tokens, split_indices]
        is_splittable = is_token & (token_pairs[..., 0] != PAD)
        is_sampled = is_splittable & (rng.uniform(stream_name, shape) < self.probability)
        new_lengths = is_token.sum(axis=1, keepdims=True) + is_sampled.cumsum(axis=1)
        return _insert_token_pairs(text, token_pairs, is_sampled & (new_lengths <= length))


def _insert_token_pairs(
    text: TokenBatch, token_pairs: jax.Array, is_split: jax.Array
) -> TokenBatch:
    """Replaces each `is_split` token by its pair [batch, length, 2], shifting later ones right."""
    batch_indices = jnp.arange(len(is_split))[:, None]
    output_indices = jnp.arange(is_split.shape[1])
    end_indices = (1 + is_split).cumsum(axis=1)  # where each input token ends in the output
    input_indices = (end_indices[:, None, :] <= output_indices[:, None]).sum(axis=-1)
    shifted, is_split, end_indices = jax.tree.map(
        lambda x: x[batch_indices, input_indices], (text, is_split, end_indices)
    )
    pair_indices = (output_indices + 1 == end_indices).astype(int)
    split_tokens = token_pairs[batch_indices, input_indices, pair_indices]
    tokens = jnp.where(is_split, split_tokens, shifted.tokens)
    sentence_starts = jax.lax.cummax(jnp.where(shifted.positions == 0, output_indices, 0), axis=1)
    return shifted._replace(
        tokens=jnp.where(shifted.segments > 0, tokens, PAD),
        positions=output_indices - sentence_starts,
    )
