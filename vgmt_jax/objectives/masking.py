"""Sampling and corrupting the tokens and regions to predict (thesis, section 4.3.1).

The names of the random streams are hashed, so changing one changes every run's masks.
"""

import math
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import msgspec

from vgmt_jax.data.records import Regions, TokenBatch
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.objectives.base import all_gather_batch
from vgmt_jax.settings import Fraction, Settings, Weight
from vgmt_jax.tokenization.tokenizer import MASK

TOKEN_STREAM, REGION_STREAM = "words", "regions"
# Fractions of the sampled positions. The rest stay unchanged.
_MASKED_FRACTION, _REPLACED_FRACTION = 0.8, 0.1
type PositiveProbability = Annotated[float, msgspec.Meta(gt=0, le=1)]


class MaskingSettings(Settings, frozen=True):
    """A masked LM stage's `masking` settings.

    Attributes:
        word_rate: The probability that a token is predicted.
        region_rate: The probability that a region is predicted.
        regions: Whether a masked region takes the mask embedding, has zero features, or stays.
        object_preference: The relative sampling weight of a token that names a detected object.
        label_weight: The weight of the region loss, on labels or on features.
        min_label_score: A label with a lower detector score is not predicted.
        regress_features: Whether a region's features are predicted even if the store has labels.
    """

    word_rate: PositiveProbability = 0.15
    region_rate: PositiveProbability = 0.15
    regions: Literal["embedding", "zero", "none"] = "embedding"
    object_preference: Annotated[float, msgspec.Meta(ge=1)] = 1.0
    label_weight: Weight = 1.0
    min_label_score: Fraction = 0.0
    regress_features: bool = False


class MaskedPositions(NamedTuple):
    """The positions to predict, padded to a static count, so that only these need logits."""

    positions: jax.Array  # [batch, max_count]
    is_valid: jax.Array  # [batch, max_count]: false for the padding of `positions`
    is_selected: jax.Array  # [batch, length]: true at each valid position

    def gather(self, values: jax.Array) -> jax.Array:
        """Returns `values` [batch, length] at `positions`, [batch, max_count]."""
        return jnp.take_along_axis(values, self.positions, axis=1)


def sample_positions(
    is_eligible: jax.Array,
    probability: float,
    rng: TrainingRng,
    stream_name: str,
    sampling_weights: jax.Array | None = None,
) -> MaskedPositions:
    """Samples each eligible position with `probability`.

    A sequence's count is `probability` times its number of eligible positions, rounded
    stochastically. That bounds the count, which independent draws would not.

    Args:
        is_eligible: [batch, length]
        probability: The expected fraction of the eligible positions.
        rng: The step's random state.
        stream_name: The prefix of the random streams' names.
        sampling_weights: [batch, length]. They change which positions are sampled, not how many.
    """
    batch_size, length = is_eligible.shape
    max_count = math.ceil(probability * length)
    rounding_offsets = rng.uniform(f"{stream_name}/count", (batch_size,))
    counts = jnp.floor(probability * is_eligible.sum(axis=1) + rounding_offsets)
    random_scores = rng.uniform(f"{stream_name}/lottery", is_eligible.shape)
    if sampling_weights is not None:
        random_scores **= 1 / sampling_weights  # Efraimidis and Spirakis (2006)
    top_scores, positions = jax.lax.top_k(jnp.where(is_eligible, random_scores, 0), max_count)
    is_valid = (jnp.arange(max_count) < counts[:, None]) & (top_scores > 0)
    one_hot = (positions[..., None] == jnp.arange(length)) & is_valid[..., None]
    return MaskedPositions(positions, is_valid, one_hot.any(axis=1))


def sample_token_positions(
    text: TokenBatch, probability: float, rng: TrainingRng, sampling_weights: jax.Array | None
) -> MaskedPositions:
    """Applies `sample_positions` to all tokens but each example's first."""
    previous_segments = jnp.pad(text.segments[:, :-1], ((0, 0), (1, 0)))
    is_eligible = (text.segments > 0) & (text.segments == previous_segments)
    return sample_positions(is_eligible, probability, rng, TOKEN_STREAM, sampling_weights)


def corrupt_tokens(
    text: TokenBatch, positions: MaskedPositions, vocabulary_size: int, rng: TrainingRng
) -> TokenBatch:
    """Returns `text` with 80% of `positions` masked, and 10% replaced by random tokens."""
    is_masked, is_replaced = _sample_corruption_types(positions, rng, TOKEN_STREAM)
    random_tokens = rng.integers(f"{TOKEN_STREAM}/random", text.tokens.shape, vocabulary_size)
    tokens = jnp.select([is_masked, is_replaced], [MASK, random_tokens], text.tokens)
    return text._replace(tokens=tokens)


def corrupt_regions(
    regions: Regions, positions: MaskedPositions, strategy: str, rng: TrainingRng
) -> tuple[Regions, jax.Array | None]:
    """Masks 80% of `positions`, and replaces the features of 10% with a random region's.

    Args:
        regions: The batch's regions.
        positions: The regions to predict.
        strategy: A value of `MaskingSettings.regions`.
        rng: The step's random state.

    Returns:
        The corrupted regions, and for the strategy "embedding" those that take the mask embedding,
        [batch, num_regions].
    """
    if strategy == "none":
        return regions, None
    is_masked, is_replaced = _sample_corruption_types(positions, rng, REGION_STREAM)
    features = jnp.where(is_replaced[..., None], _sample_features(regions, rng), regions.features)
    if strategy == "zero":
        return regions._replace(features=jnp.where(is_masked[..., None], 0, features)), None
    return regions._replace(features=features), is_masked


def _sample_corruption_types(
    positions: MaskedPositions, rng: TrainingRng, stream_name: str
) -> tuple[jax.Array, jax.Array]:
    """Returns (is_masked, is_replaced), each [batch, length]."""
    samples = rng.uniform(f"{stream_name}/fate", positions.is_selected.shape)
    is_masked = positions.is_selected & (samples < _MASKED_FRACTION)
    is_replaced = positions.is_selected & (samples > 1 - _REPLACED_FRACTION)
    return is_masked, is_replaced


def _sample_features(regions: Regions, rng: TrainingRng) -> jax.Array:
    """Returns for each region the features of a random non-padding region of the global batch."""
    mask = all_gather_batch(regions.mask).ravel()
    features = all_gather_batch(regions.features).reshape(len(mask), -1)
    valid_indices = jnp.flatnonzero(mask, size=len(mask))
    num_valid = jnp.maximum(mask.sum(), 1)
    samples = rng.integers(f"{REGION_STREAM}/random", regions.mask.shape, num_valid)
    return features[valid_indices[samples]]
