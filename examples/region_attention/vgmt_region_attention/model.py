"""A fusion method: each encoded token attends to the regions, and a gate admits the result."""

import jax
import jax.numpy as jnp
import optax

import vgmt_jax
from vgmt_jax.data.records import Regions, TokenBatch
from vgmt_jax.models.attention_maps import record_region_attention
from vgmt_jax.models.auxiliary import add_loss, log_value
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.models.layers import Attention, Linear, masked_mean
from vgmt_jax.models.noise import TrainingRng, dropout
from vgmt_jax.models.transformer import States
from vgmt_jax.settings import Settings, Weight


class RegionAttentionOptions(Settings, frozen=True):
    alignment_weight: Weight = 0.1  # of the cosine distance between a sentence and its image


@vgmt_jax.register_architecture("region_attention")
class RegionAttentionModel(TranslationModel):
    """Adds to each encoded token a gated summary of the regions that it attends to."""

    options_type = RegionAttentionOptions
    sees_pictures = True

    def setup(self) -> None:
        super().setup()
        self.projector = Linear(self.spec.transformer.width)
        self.cross_attention = Attention(self.spec.transformer)
        self.gate = Linear(self.spec.transformer.width)

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> States:
        text = self.encoder(self.embed(source, rng), rng)
        if regions is None:  # a batch of sentences that have no image
            return text

        image = self.projector(regions.features.astype(jnp.float32))  # [batch, regions, width]
        image = dropout(image, rng, self.path, "regions")
        key_values = self.cross_attention.project_key_values(image)
        attended, weights = self.cross_attention.attend(
            text.vectors, key_values, regions.mask[:, None], rng
        )
        gate = jax.nn.sigmoid(self.gate(jnp.concatenate([text.vectors, attended], axis=-1)))

        is_token, has_image = source.segments > 0, regions.mask.any(axis=1)
        distance = optax.cosine_distance(
            masked_mean(text.vectors, is_token), masked_mean(image, regions.mask), epsilon=1e-6
        )
        add_loss(self, "alignment", distance, has_image, self.options.alignment_weight)
        log_value(self, "gate", gate, is_token)
        record_region_attention(self, weights)
        return States(text.vectors + gate * attended * has_image[:, None, None], text.segments)
