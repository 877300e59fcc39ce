"""VTLM's multimodal translation model."""

import torch
from torch import Tensor

from vgmt_jax.registry import register_torch_model

from .modeling_nmt import Regions, VgmtTranslator
from .modeling_parts import RegionEmbedding, VgmtConfig, run_encoder


@register_torch_model("mmt")
class VgmtVisualTranslator(VgmtTranslator):
    """The encoder's input is [regions; source]."""

    def add_parts(self, config: VgmtConfig) -> None:
        self.regions = RegionEmbedding(config)

    def encode(self, ids: Tensor, mask: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        if regions.boxes is None:
            raise ValueError("this model needs `boxes`; give zeros if its features have no boxes")
        visual = self.regions(regions.features, regions.boxes)
        x = torch.cat([visual, self.embed_words(ids, mask)], dim=1)
        mask = torch.cat([regions.mask, mask], dim=1)
        return run_encoder(self.model.encoder, x, mask), mask
