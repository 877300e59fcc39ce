"""Source masking: at each step, words of a source that has an image are replaced by `MASK`.

The target keeps them, so the model must recover them from the image. As with `data.degrade` and
`vgmt analyze`, all tokens of a word become one `MASK`, and each word of a run has its own.
"""

import dataclasses
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from vgmt_jax.data.records import TokenBatch
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.settings import Fraction, Settings, Weight
from vgmt_jax.tokenization.tokenizer import MASK, PAD
from vgmt_jax.tokenization.word_table import WordTable

_PROBABILITY_DECIMALS = 3  # so that the host's floating-point rounding changes no mask


class SourceMaskingSettings(Settings, frozen=True):
    """A translation stage's `source_masking` settings.

    Attributes:
        word_rate: The probability that a content word is masked. 0 turns source masking off.
        intact_fraction: The fraction of the examples with an image in which no word is masked.
        association_threshold: The value of `compute_image_association` from which a word is a
            content word. Below it, the probability is proportionally lower. With 0, all words have
            the same probability.
    """

    word_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    intact_fraction: Fraction = 0.5
    association_threshold: Weight = 0.5


@dataclasses.dataclass(frozen=True)
class SourceMasker:
    """Masks random words of a batch that has one sentence in each sequence.

    Attributes:
        word_table: From the tokenizer's `build_word_table`.
        token_probabilities: [vocabulary_size]. A word is masked with the maximum over its tokens.
        intact_fraction: The probability that a sentence is left unchanged.
    """

    word_table: WordTable
    token_probabilities: np.ndarray
    intact_fraction: float

    @classmethod
    def from_association(
        cls, settings: SourceMaskingSettings, word_table: WordTable, association: np.ndarray
    ) -> Self:
        """Builds the masker for `association`, the result of `compute_image_association`."""
        probabilities = settings.word_rate * word_table.is_alphanumeric
        if settings.association_threshold:
            probabilities *= np.minimum(association / settings.association_threshold, 1)
        probabilities = probabilities.round(_PROBABILITY_DECIMALS).astype(np.float32)
        return cls(word_table, probabilities, settings.intact_fraction)

    def __call__(self, text: TokenBatch, is_eligible: jax.Array, rng: TrainingRng) -> TokenBatch:
        """Returns `text`, in the same shape, with masks in sequences that are eligible [batch]."""
        word_starts = self._find_word_starts(text.tokens)
        is_same_word = word_starts[:, :, None] == word_starts[:, None, :]
        token_probabilities = jnp.asarray(self.token_probabilities)[text.tokens]
        probabilities = jnp.where(is_same_word, token_probabilities[:, None, :], 0).max(axis=-1)
        samples = rng.uniform("source masking/words", text.tokens.shape)
        is_masked = jnp.take_along_axis(samples, word_starts, axis=1) < probabilities
        is_intact = rng.uniform("source masking/intact", is_eligible.shape) < self.intact_fraction
        is_masked &= (is_eligible & ~is_intact)[:, None]

        is_word_start = word_starts == jnp.arange(text.tokens.shape[1])
        text = text._replace(tokens=jnp.where(is_masked, MASK, text.tokens))
        return _select_tokens(text, (text.segments > 0) & (is_word_start | ~is_masked))

    def _find_word_starts(self, tokens: jax.Array) -> jax.Array:
        """Returns the index of the first token of each token's word, [batch, length]."""
        table = jax.tree.map(lambda column: jnp.asarray(column)[tokens], self.word_table)
        continues_word = table.joins_previous & jnp.roll(table.joins_next, 1, axis=1)
        return jax.lax.cummax(jnp.where(continues_word, 0, jnp.arange(tokens.shape[1])), axis=1)


def _select_tokens(text: TokenBatch, is_kept: jax.Array) -> TokenBatch:
    """Shifts the `is_kept` tokens [batch, length] to the left, and pads after them."""
    indices = jnp.arange(is_kept.shape[1])
    is_token = indices < is_kept.sum(axis=1, keepdims=True)
    input_indices = jnp.argsort(~is_kept, axis=1, stable=True)
    return TokenBatch(
        tokens=jnp.where(is_token, jnp.take_along_axis(text.tokens, input_indices, axis=1), PAD),
        positions=jnp.where(is_token, indices, 0),
        languages=jnp.where(is_token, text.languages, 0),
        segments=jnp.where(is_token, text.segments, 0),
    )
