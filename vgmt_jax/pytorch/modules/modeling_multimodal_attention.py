"""Multimodal self-attention over the regions of a real image."""

from torch import Tensor

from vgmt_jax.registry import register_torch_model

from .modeling_nmt import Regions, VgmtTranslator
from .modeling_parts import Aggregation, VgmtConfig


@register_torch_model("multimodal_attention")
class VgmtMultimodalAttention(VgmtTranslator):
    """The memory is the aggregation of the regions and the encoded source."""

    def add_parts(self, config: VgmtConfig) -> None:
        self.aggregation = Aggregation(config, config.feature_width)

    def encode(self, ids: Tensor, mask: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        return self.aggregation(self.encode_words(ids, mask), mask, regions.features, regions.mask)
