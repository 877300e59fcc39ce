"""The PyTorch port. Its submodules have the Flax model's names, by which the weights are copied."""

import torch
from torch import Tensor, nn

from vgmt_jax import register_torch_model
from vgmt_jax.pytorch.modules.layers import Attention
from vgmt_jax.pytorch.modules.modeling_nmt import Regions, VgmtTranslator
from vgmt_jax.pytorch.modules.modeling_parts import VgmtConfig


@register_torch_model("region_attention")
class RegionAttentionPort(VgmtTranslator):
    def add_parts(self, config: VgmtConfig) -> None:
        self.projector = nn.Linear(config.feature_width, config.d_model)
        self.region_dropout = nn.Dropout(config.region_dropout)
        self.cross_attention = Attention(config)
        self.gate = nn.Linear(2 * config.d_model, config.d_model)

    def encode(self, ids: Tensor, mask: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        text = self.encode_words(ids, mask)
        image = self.region_dropout(self.projector(regions.features))
        attended = self.cross_attention(text, image, regions.mask)
        gate = self.gate(torch.cat([text, attended], dim=-1)).sigmoid()
        has_image = regions.mask.any(dim=1)[:, None, None]
        return text + gate * attended * has_image, mask
