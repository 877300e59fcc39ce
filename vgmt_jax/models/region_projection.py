"""Maps region features of any scale to the Transformer's width."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vgmt_jax.data.records import Regions
from vgmt_jax.errors import UserError
from vgmt_jax.models.base import Variables
from vgmt_jax.models.imagination.whitening import COLLECTION
from vgmt_jax.models.layers import Linear, make_layer_norm
from vgmt_jax.models.noise import TrainingRng, dropout
from vgmt_jax.models.spec import TransformerSettings

_MAX_FITTED_REGIONS = 20_000
_MIN_RELATIVE_STD = 0.1  # of the mean over dimensions, so that a rarely active one is not amplified


class RegionProjection(nn.Module):
    """Standardizes each feature dimension with frozen statistics, then projects and normalizes.

    A model holds it as `self.region_projection`, and calls `calibrate_region_projection`.
    """

    settings: TransformerSettings

    @nn.compact
    def __call__(self, regions: Regions, rng: TrainingRng | None) -> jax.Array:
        """Returns [batch, num_regions, width]."""
        feature_width = regions.features.shape[-1]
        mean = self.variable(COLLECTION, "mean", jnp.zeros, feature_width)
        scale = self.variable(COLLECTION, "scale", jnp.ones, feature_width)
        x = (regions.features.astype(jnp.float32) - mean.value) * scale.value
        x = Linear(self.settings.width, name="linear")(x)
        return dropout(make_layer_norm(self.settings, "norm")(x), rng, self.path, "regions")


def calibrate_region_projection(variables: Variables, regions: Regions) -> Variables:
    """Returns `variables` with the statistics of `region_projection` fitted to `regions`."""
    mean, scale = fit_standardization(regions)
    return variables | {COLLECTION: {"region_projection": {"mean": mean, "scale": scale}}}


def fit_standardization(regions: Regions) -> tuple[np.ndarray, np.ndarray]:
    """Returns (mean, scale), each [feature_width]: `(features - mean) * scale` has variance 1."""
    stride = int(regions.mask.sum()) // _MAX_FITTED_REGIONS + 1
    features = regions.features[::stride][regions.mask[::stride]].astype(np.float32)
    if not len(features):
        raise UserError("data.features: the training images have 0 regions to standardize")
    std = features.std(axis=0)
    return features.mean(axis=0), 1 / std.clip(_MIN_RELATIVE_STD * std.mean() + 1e-6)
