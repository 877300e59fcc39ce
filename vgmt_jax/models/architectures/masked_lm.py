"""The model that MLM, TLM and vTLM pre-train: an encoder with a token head and a label head."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from vgmt_jax.data.records import Batch, Regions, TokenBatch
from vgmt_jax.models.base import Model
from vgmt_jax.models.layers import Linear
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.visual_encoder import VisualEncoder
from vgmt_jax.ops.matmul import linear, transpose
from vgmt_jax.registry import register_architecture
from vgmt_jax.tokenization.tokenizer import MASK


class MaskedLMInputs(NamedTuple):
    """A corrupted input, and the positions to predict."""

    text: TokenBatch
    token_positions: jax.Array | None  # [batch, count]; None predicts every token and region
    regions: Regions | None = None
    region_positions: jax.Array | None = None  # [batch, count]
    masked_regions: jax.Array | None = None  # [batch, num_regions]: these take the mask embedding


@register_architecture("masked_lm")
class MaskedLanguageModel(Model):
    """Encodes [regions; text], and predicts masked tokens, and regions' labels or features."""

    is_standard_transformer = True
    encoder_type = VisualEncoder

    def setup(self) -> None:
        super().setup()
        labels = self.spec.features.labels if self.spec.features else ()
        self.label_head = Linear(len(labels)) if labels else None

    def __call__(
        self, masked_inputs: MaskedLMInputs, rng: TrainingRng | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Computes logits at the positions that `masked_inputs` lists.

        Returns:
            Token logits [batch, num_token_positions, vocabulary_size], and label logits
            [batch, num_region_positions, num_labels] or None without region positions or labels.
        """
        token_logits, region_states = self._encode(masked_inputs, rng)
        if not region_states.shape[1] or self.label_head is None:
            return token_logits, None
        return token_logits, self.label_head(region_states)

    def predict_features(
        self, masked_inputs: MaskedLMInputs, rng: TrainingRng | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """As `__call__`, with features [batch, num_region_positions, feature_width] for labels.

        The feature head is tied to the region projector, as the token head is to the embedding, so
        the model has the same weights whatever it predicts.
        """
        token_logits, region_states = self._encode(masked_inputs, rng)
        if not region_states.shape[1]:
            return token_logits, None
        kernel = self.encoder.projector.get_variable("params", "kernel")
        return token_logits, linear(region_states, transpose(kernel))

    def _encode(
        self, masked_inputs: MaskedLMInputs, rng: TrainingRng | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns token logits, and region states [batch, num_region_positions, width]."""
        inputs = self.embed(masked_inputs.text, rng)
        num_regions = 0
        if masked_inputs.regions is not None:
            mask_vector = self.token_embedding.embedding[MASK]
            regions = self.encoder.embed_regions(
                masked_inputs.regions, rng, masked_inputs.masked_regions, mask_vector
            )
            inputs = regions.followed_by(inputs)
            num_regions = regions.segments.shape[1]

        query_positions, num_region_outputs = _make_query_positions(masked_inputs, num_regions)
        x = self.encoder(inputs, rng, query_positions).vectors
        return self.project_to_logits(x[:, num_region_outputs:], rng), x[:, :num_region_outputs]

    def compute_logits(self, batch: Batch) -> jax.Array:
        token_logits, _ = self(MaskedLMInputs(batch.source, None, batch.regions))
        return token_logits


def _make_query_positions(
    masked_inputs: MaskedLMInputs, num_regions: int
) -> tuple[jax.Array | None, int]:
    """Returns the positions to predict in [regions; text], and how many of them are regions."""
    if masked_inputs.token_positions is None:
        return None, num_regions
    token_positions = masked_inputs.token_positions + num_regions
    region_positions = masked_inputs.region_positions
    if region_positions is None:
        return token_positions, 0
    return jnp.concatenate([region_positions, token_positions], axis=1), region_positions.shape[1]
