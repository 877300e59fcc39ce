"""The doubly-attentive decoder: each layer attends to the source and, separately, to the image."""

from typing import Any

import torch
from torch import Tensor, nn

from vgmt_jax.registry import register_torch_model

from .layers import Attention, DecoderLayer
from .modeling_nmt import Regions, VgmtTranslator
from .modeling_parts import RegionProjection, VgmtConfig


class DoublyAttentiveLayer(DecoderLayer):
    """Adds gated attention over the regions to the cross-attention's output."""

    def add_parts(self, config: VgmtConfig) -> None:
        self.region_attention = Attention(config)
        self.gate = nn.Linear(config.d_model, 1)
        self.gate_scale = nn.Parameter(torch.zeros(config.d_model))

    def apply_cross_attention(
        self, x: Tensor, memory: Tensor, mask: Tensor | None, **kwargs: Any
    ) -> Tensor:
        vectors, is_region = memory[..., :-1], memory[..., -1] > 0
        norm = self.encoder_attn_layer_norm
        queries = self._normalize_input(x, norm)
        text, _ = self.encoder_attn(
            queries, key_value_states=vectors, attention_mask=mask, **kwargs
        )
        image = self.region_attention(queries, vectors, is_region)
        gate = self.gate(queries).sigmoid() * is_region.any(dim=1)[:, None, None]
        return self._add_update(x, text + self.gate_scale * gate * image, norm)


@register_torch_model("doubly_attentive")
class VgmtDoublyAttentive(VgmtTranslator):
    """The memory is [regions; text], since the stock decoder passes one tensor to its layers.

    The memory's mask selects the text, and an additional last channel is 1 at each present region.
    """

    decoder_layer_type = DoublyAttentiveLayer

    def add_parts(self, config: VgmtConfig) -> None:
        self.region_projection = RegionProjection(config)

    def encode(self, ids: Tensor, mask: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        image = self.region_projection(regions.features)
        vectors = torch.cat([image, self.encode_words(ids, mask)], dim=1)
        is_region = torch.cat([regions.mask, torch.zeros_like(mask)], dim=1)
        is_text = torch.cat([torch.zeros_like(regions.mask), mask], dim=1)
        return torch.cat([vectors, is_region[..., None].to(vectors.dtype)], dim=-1), is_text
