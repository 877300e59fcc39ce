"""Multimodal self-attention (Yao and Wan 2020; ImagiT's section 3.4, equations 11 and 12)."""

import flax.linen as nn

from vgmt_jax.models.layers import EncoderLayer, Linear, make_layer_norm, make_segment_mask
from vgmt_jax.models.noise import TrainingRng, dropout
from vgmt_jax.models.spec import TransformerSettings
from vgmt_jax.models.transformer import States


class Aggregation(nn.Module):
    """One encoder layer whose queries are [visual; text]; keys and values are text only."""

    settings: TransformerSettings

    @nn.compact
    def __call__(self, text: States, visual: States | None, rng: TrainingRng | None) -> States:
        """Computes the decoder's memory.

        Args:
            text: The encoded source, [batch, source_length, width].
            visual: [batch, num_visual_tokens, any width], or None for a batch without images.
            rng: For dropout. None outside training.

        Returns:
            [batch, num_visual_tokens + source_length, width]
        """
        queries = text
        if visual is not None:
            projected = Linear(self.settings.width, name="projector")(visual.vectors)
            projected = dropout(projected, rng, self.path, "regions")
            queries = States(projected, visual.segments).followed_by(text)
        mask = make_segment_mask(queries.segments, text.segments)
        x = EncoderLayer(self.settings, name="layer")(queries.vectors, mask, rng, text.vectors)
        if self.settings.norm == "pre":
            x = make_layer_norm(self.settings, name="final_norm")(x)
        return States(x, queries.segments)
