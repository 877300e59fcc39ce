"""Gated fusion: a learned gate adds the pooled image to each encoded source token."""

from torch import Tensor, nn

from vgmt_jax.registry import register_torch_model

from .modeling_nmt import Regions, VgmtTranslator
from .modeling_parts import VgmtConfig, masked_mean


@register_torch_model("gated_fusion")
class VgmtGatedFusion(VgmtTranslator):
    """The memory is `text + sigmoid(W image + U text) * image`."""

    def add_parts(self, config: VgmtConfig) -> None:
        self.projector = nn.Linear(config.feature_width, config.d_model)
        self.region_dropout = nn.Dropout(config.region_dropout)
        self.picture_gate = nn.Linear(config.d_model, config.d_model)
        self.word_gate = nn.Linear(config.d_model, config.d_model, bias=False)

    def encode(self, ids: Tensor, mask: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        text = self.encode_words(ids, mask)
        pooled = masked_mean(regions.features, regions.mask)
        image = self.region_dropout(self.projector(pooled))[:, None]
        gate = (self.picture_gate(image) + self.word_gate(text)).sigmoid()
        has_image = regions.mask.any(dim=1)[:, None, None]
        return text + gate * image * has_image, mask
