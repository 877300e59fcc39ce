"""VTLM's multimodal translator: the encoder reads [regions; source] (thesis, section 4.5.2)."""

from vgmt_jax.data.records import Regions, TokenBatch
from vgmt_jax.models.base import TranslationModel
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.transformer import States
from vgmt_jax.models.visual_encoder import VisualEncoder
from vgmt_jax.registry import register_architecture


@register_architecture("mmt")
class MMTModel(TranslationModel):
    """The memory is the joint encoding of the regions and the source."""

    sees_pictures = True
    is_standard_transformer = True
    encoder_type = VisualEncoder

    def encode(
        self, source: TokenBatch, regions: Regions | None, rng: TrainingRng | None
    ) -> States:
        inputs = self.embed(source, rng)
        if regions is not None:
            inputs = self.encoder.embed_regions(regions, rng).followed_by(inputs)
        return self.encoder(inputs, rng)
