"""VTLM's encoder: one Transformer over an image's regions and the text (thesis, section 4.3)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from vgmt_jax.data.records import Regions
from vgmt_jax.models.layers import Linear
from vgmt_jax.models.noise import TrainingRng, dropout
from vgmt_jax.models.spec import IMAGE_LANGUAGE
from vgmt_jax.models.transformer import Encoder, States


class VisualEncoder(Encoder):
    """An encoder that can also embed regions, from their features and boxes."""

    def setup(self) -> None:
        super().setup()
        self.projector = Linear(self.spec.transformer.width)
        self.box_encoding = Linear(self.spec.transformer.width)

    def embed_regions(
        self,
        regions: Regions,
        rng: TrainingRng | None,
        is_masked: jax.Array | None = None,
        mask_vector: jax.Array | float = 0.0,
    ) -> States:
        """Returns the encoder's input for `regions`, with no position embedding and no norm.

        Args:
            regions: One image for each sequence.
            rng: For dropout. None outside training.
            is_masked: [batch, num_regions]. A masked region keeps only its box.
            mask_vector: Replaces the projected features of a masked region, [width].

        Returns:
            [batch, num_regions, width], in segment 1.
        """
        x = nn.relu(self.projector(regions.features.astype(jnp.float32)))
        if is_masked is not None:
            x = jnp.where(is_masked[..., None], mask_vector, x)
        x += nn.relu(self.box_encoding(regions.boxes))
        x += self.languages.embedding[self.spec.languages.index(IMAGE_LANGUAGE)]
        return States(dropout(x, rng, self.path, "regions"), regions.mask.astype(jnp.int32))
