"""A frozen PCA whitening, which maps real regions into the space of the imagined tokens."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vgmt_jax.errors import UserError

COLLECTION = "constants"  # no optimizer updates it; a learned projection could collapse


class Whitening(nn.Module):
    """Maps [..., feature_width] to [..., width], with the constants from `fit_whitening`."""

    width: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        feature_width = features.shape[-1]
        mean = self.variable(COLLECTION, "mean", jnp.zeros, feature_width)
        projection = self.variable(COLLECTION, "projection", jnp.eye, feature_width, self.width)
        return (features.astype(jnp.float32) - mean.value) @ projection.value


def fit_whitening(features: np.ndarray, width: int) -> dict[str, np.ndarray]:
    """Fits the map that gives the leading principal components mean 0 and variance 1.

    Args:
        features: [num_regions, feature_width]
        width: The number of components.

    Returns:
        The variables of `Whitening`: `mean` [feature_width], `projection` [feature_width, width].
    """
    if not len(features):
        raise UserError("data.features: the training images have 0 regions to fit the whitening to")
    features = features.astype(np.float32)
    mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    centered = features - mean
    covariance = (centered.T @ centered / len(centered)).astype(np.float64)
    variances, components = np.linalg.eigh(covariance)
    variances, components = variances[::-1][:width], components[:, ::-1][:, :width]
    min_variance = 1e-6 * variances[0] + 1e-12  # so that a constant direction is not amplified
    projection = components / np.sqrt(variances.clip(min_variance))
    return {"mean": mean, "projection": projection.astype(np.float32)}
