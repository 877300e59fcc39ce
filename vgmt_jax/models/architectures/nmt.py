"""The text-only Transformer."""

from vgmt_jax.data.records import Regions, TokenBatch
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.transformer import States
from vgmt_jax.registry import register_architecture


@register_architecture("nmt")
class NMTModel(TranslationModel):
    """The memory is the encoded source. Images are ignored."""

    is_standard_transformer = True

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> States:
        return self.encoder(self.embed(source, rng), rng)
