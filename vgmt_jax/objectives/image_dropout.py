"""Image dropout: at each step, random examples lose their image or get a blank one."""

import dataclasses

import jax
import jax.numpy as jnp

from vgmt_jax.data.records import Regions
from vgmt_jax.models.noise import TrainingRng


@dataclasses.dataclass(frozen=True)
class ImageDropout:
    """Removes or blanks random images of a batch.

    Attributes:
        rate: The probability that all of an image's regions become padding, with which a model
            computes what it does with `regions=None`.
        blank_rate: The probability that a remaining image keeps its regions with zero features and
            boxes, as in the blank condition of `vgmt analyze`.
    """

    rate: float
    blank_rate: float

    def __call__(self, regions: Regions, rng: TrainingRng) -> tuple[Regions, jax.Array]:
        """Returns the new regions, and whether each sequence's image is unchanged, [batch]."""
        shape = regions.mask.shape[:1]
        is_dropped = rng.uniform("image dropout", shape) < self.rate
        is_kept = ~is_dropped & (rng.uniform("image dropout/blank", shape) >= self.blank_rate)
        regions = regions._replace(
            features=jnp.where(is_kept[:, None, None], regions.features, 0),
            boxes=jnp.where(is_kept[:, None, None], regions.boxes, 0),
            mask=regions.mask & ~is_dropped[:, None],
        )
        return regions, is_kept
