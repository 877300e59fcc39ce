"""A model as a plugin would write it: its decoder layers have a second attention, over regions."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import msgspec

from tests import tiny
from vgmt_jax.models.auxiliary import add_loss, log_value
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.models.layers import Attention, DecoderLayer, Linear, Residual
from vgmt_jax.models.transformer import Decoder
from vgmt_jax.settings import Settings


class DoublyAttentiveOptions(Settings, frozen=True):
    gate_weight: float = 0.0


class TextAndRegions(NamedTuple):
    vectors: jax.Array
    segments: jax.Array
    region_features: jax.Array
    region_mask: jax.Array


class DoublyAttentiveLayer(DecoderLayer):
    gate_weight: float

    def setup(self):
        super().setup()
        self.region_attention = Attention(self.settings)
        self.region_residual = Residual(self.settings)
        self.gate = Linear(1)

    def project_memory(self, memory):
        return {
            "text": super().project_memory(memory),
            "regions": self.region_attention.project_key_values(memory.region_features),
            "region_mask": memory.region_mask[:, None],
        }

    def apply_cross_attention(self, x, memory, memory_mask, rng):
        x = super().apply_cross_attention(x, memory["text"], memory_mask, rng)
        queries = self.region_residual.normalize_input(x)
        update = self.region_attention(queries, memory["regions"], memory["region_mask"], rng)
        gate = nn.sigmoid(self.gate(queries))
        is_token = memory_mask.any(axis=-1)
        add_loss(self, "gate", gate**2, is_token, self.gate_weight)
        log_value(self, "gate", gate, is_token)
        return self.region_residual.add_update(x, gate * update, rng)


class DoublyAttentiveDecoder(Decoder):
    def build_layer(self):
        return DoublyAttentiveLayer(self.spec.transformer, self.options.gate_weight)


class DoublyAttentiveModel(TranslationModel):
    sees_pictures = True
    options_type = DoublyAttentiveOptions
    decoder_type = DoublyAttentiveDecoder

    def encode(self, source, regions, rng):
        text = self.encoder(self.embed(source, rng), rng)
        return TextAndRegions(text.vectors, text.segments, regions.features, regions.mask)


@functools.cache
def build_doubly_attentive_model(gate_weight=0.5):
    spec = tiny.build_tiny_model("nmt")[0].spec
    spec = msgspec.structs.replace(spec, options={"gate_weight": gate_weight})
    model = DoublyAttentiveModel(spec, options=DoublyAttentiveOptions(gate_weight))
    return model, tiny.make_random_variables(model)
