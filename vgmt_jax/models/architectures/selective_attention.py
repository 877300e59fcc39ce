"""Selective attention (Li et al. 2022): each encoded token attends to the image, through a gate."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import msgspec

from vgmt_jax.data.records import Regions, TokenBatch
from vgmt_jax.models.attention_maps import record_region_attention
from vgmt_jax.models.base import TranslationModel, Variables
from vgmt_jax.models.layers import Attention, Linear
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.region_projection import RegionProjection, calibrate_region_projection
from vgmt_jax.models.transformer import States
from vgmt_jax.registry import register_architecture


@register_architecture("selective_attention")
class SelectiveAttention(TranslationModel):
    """The memory is `(1 - gate) * text + gate * attended`, from single-head attention to regions.

    The gate is `gate_scale * sigmoid(W [text; attended])`. The paper has no `gate_scale`: it is
    learned and starts at 0, so that a model that starts from a text-only one first equals it.
    """

    sees_pictures = True

    def setup(self) -> None:
        super().setup()
        settings = self.spec.transformer
        self.region_projection = RegionProjection(settings)
        self.region_attention = Attention(msgspec.structs.replace(settings, heads=1))
        self.gate = Linear(settings.width)
        self.gate_scale = self.param("gate_scale", nn.initializers.zeros, settings.width)

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> States:
        text = self.encoder(self.embed(source, rng), rng)
        if regions is None:
            return text
        key_values = self.region_attention.project_key_values(self.region_projection(regions, rng))
        region_mask = regions.mask[:, None]
        attended, weights = self.region_attention.attend(text.vectors, key_values, region_mask, rng)
        record_region_attention(self, weights)
        gate = nn.sigmoid(self.gate(jnp.concatenate([text.vectors, attended], axis=-1)))
        gate = self.gate_scale * gate * region_mask.any(axis=-1, keepdims=True)
        return text._replace(vectors=(1 - gate) * text.vectors + gate * attended)

    @nn.nowrap
    def calibrate(self, variables: Variables, sample: Callable[[], Regions]) -> Variables:
        return calibrate_region_projection(variables, sample())
