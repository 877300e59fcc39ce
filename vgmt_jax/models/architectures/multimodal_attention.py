"""Multimodal self-attention on real regions: ImagiT's baselines MNMT and "+ ground truth"."""

import jax.numpy as jnp

from vgmt_jax.data.records import Regions, TokenBatch
from vgmt_jax.models.aggregation import Aggregation
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.transformer import States
from vgmt_jax.registry import register_architecture


@register_architecture("multimodal_attention")
class MultimodalAttention(TranslationModel):
    """ImagiT's aggregation layer, with the image's regions in place of imagined tokens."""

    sees_pictures = True

    def setup(self) -> None:
        super().setup()
        self.aggregation = Aggregation(self.spec.transformer)

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> States:
        text = self.encoder(self.embed(source, rng), rng)
        if regions is None:
            return self.aggregation(text, None, rng)
        visual = States(regions.features.astype(jnp.float32), regions.mask.astype(jnp.int32))
        return self.aggregation(text, visual, rng)
