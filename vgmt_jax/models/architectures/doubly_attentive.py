"""The doubly-attentive decoder (Calixto et al. 2017), with Transformer layers in place of a GRU."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax

from vgmt_jax.data.records import Regions, TokenBatch
from vgmt_jax.models.attention_maps import record_target_region_attention
from vgmt_jax.models.base import TranslationModel, Variables
from vgmt_jax.models.layers import Attention, DecoderLayer, KVCache, Linear, Memory
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.region_projection import RegionProjection, calibrate_region_projection
from vgmt_jax.models.transformer import Decoder
from vgmt_jax.registry import register_architecture


class TextAndImage(NamedTuple):
    """The memory of a batch with images: the fields of `States`, and the projected regions."""

    vectors: jax.Array
    segments: jax.Array
    region_vectors: jax.Array  # [batch, num_regions, width]
    region_mask: jax.Array  # [batch, num_regions]


class TextAndImageCache(NamedTuple):
    """A `TextAndImage` as one layer reads it."""

    text: KVCache
    regions: KVCache
    region_mask: jax.Array  # [batch, 1, num_regions]


class DoublyAttentiveLayer(DecoderLayer):
    """One state attends to the text and, separately, to the regions, and the results are added.

    The image's term is multiplied by the paper's gating scalar, and by `gate_scale`, which is
    learned and starts at 0, so that a model that starts from a text-only one first equals it.
    """

    def setup(self) -> None:
        super().setup()
        self.region_attention = Attention(self.settings)
        self.gate = Linear(1)
        self.gate_scale = self.param("gate_scale", nn.initializers.zeros, self.settings.width)

    def project_memory(self, memory: Memory) -> KVCache | TextAndImageCache:
        text = super().project_memory(memory)
        if not isinstance(memory, TextAndImage):
            return text
        regions = self.region_attention.project_key_values(memory.region_vectors)
        return TextAndImageCache(text, regions, memory.region_mask[:, None])

    def apply_cross_attention(
        self,
        x: jax.Array,
        memory: KVCache | TextAndImageCache,
        memory_mask: jax.Array,
        rng: TrainingRng | None,
    ) -> jax.Array:
        if not isinstance(memory, TextAndImageCache):
            return super().apply_cross_attention(x, memory, memory_mask, rng)
        queries, region_mask = self.cross_residual.normalize_input(x), memory.region_mask
        text = self.cross_attention(queries, memory.text, memory_mask, rng)
        image, weights = self.region_attention.attend(queries, memory.regions, region_mask, rng)
        record_target_region_attention(self, weights)
        gate = nn.sigmoid(self.gate(queries)) * region_mask.any(axis=-1, keepdims=True)
        update = text + self.gate_scale.astype(image.dtype) * gate * image
        return self.cross_residual.add_update(x, update, rng)


class DoublyAttentiveDecoder(Decoder):
    """A decoder of `DoublyAttentiveLayer`s."""

    layer_type = DoublyAttentiveLayer


@register_architecture("doubly_attentive")
class DoublyAttentiveModel(TranslationModel):
    """The encoder reads only the source, and each decoder layer also attends to the regions."""

    sees_pictures = True
    decoder_type = DoublyAttentiveDecoder

    def setup(self) -> None:
        super().setup()
        self.region_projection = RegionProjection(self.spec.transformer)

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> Memory:
        text = self.encoder(self.embed(source, rng), rng)
        if regions is None:
            return text
        return TextAndImage(*text, self.region_projection(regions, rng), regions.mask)

    @nn.nowrap
    def calibrate(self, variables: Variables, sample: Callable[[], Regions]) -> Variables:
        return calibrate_region_projection(variables, sample())
