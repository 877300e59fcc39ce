"""Gated fusion (Wu et al. 2021): a learned gate adds the pooled image to each token's state."""

import flax.linen as nn
import jax.numpy as jnp

from vgmt_jax.data.records import Regions, TokenBatch
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.models.layers import Linear, masked_mean
from vgmt_jax.models.noise import TrainingRng, dropout
from vgmt_jax.models.transformer import States
from vgmt_jax.registry import register_architecture


@register_architecture("gated_fusion")
class GatedFusion(TranslationModel):
    """The memory is `text + sigmoid(W image + U text) * image`."""

    sees_pictures = True

    def setup(self) -> None:
        super().setup()
        width = self.spec.transformer.width
        self.projector = Linear(width)
        self.image_gate = Linear(width, name="picture_gate")
        self.text_gate = Linear(width, use_bias=False, name="word_gate")

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> States:
        text = self.encoder(self.embed(source, rng), rng)
        if regions is None:
            return text
        pooled = masked_mean(regions.features.astype(jnp.float32), regions.mask)
        image = dropout(self.projector(pooled), rng, self.path, "regions")[:, None]
        gate = nn.sigmoid(self.image_gate(image) + self.text_gate(text.vectors))
        has_image = regions.mask.any(axis=1)[:, None, None]
        return text._replace(vectors=text.vectors + gate * image * has_image)
