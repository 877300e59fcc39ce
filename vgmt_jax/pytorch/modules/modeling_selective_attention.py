"""Selective attention: each encoded source token attends to the image, through a gate."""

import torch
from torch import Tensor, nn

from vgmt_jax.registry import register_torch_model

from .layers import Attention
from .modeling_nmt import Regions, VgmtTranslator
from .modeling_parts import RegionProjection, VgmtConfig


@register_torch_model("selective_attention")
class VgmtSelectiveAttention(VgmtTranslator):
    """The memory is `(1 - gate) * text + gate * attended`."""

    def add_parts(self, config: VgmtConfig) -> None:
        self.region_projection = RegionProjection(config)
        self.region_attention = Attention(config, heads=1)
        self.gate = nn.Linear(2 * config.d_model, config.d_model)
        self.gate_scale = nn.Parameter(torch.zeros(config.d_model))

    def encode(self, ids: Tensor, mask: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        text = self.encode_words(ids, mask)
        image = self.region_projection(regions.features)
        attended = self.region_attention(text, image, regions.mask)
        gate = self.gate(torch.cat([text, attended], dim=-1)).sigmoid()
        gate = self.gate_scale * gate * regions.mask.any(dim=1)[:, None, None]
        return (1 - gate) * text + gate * attended, mask
