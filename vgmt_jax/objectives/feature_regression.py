"""vTLM's region loss for features that have no detector labels, such as a backbone's grid."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from vgmt_jax.data.examples import Examples
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.models.region_projection import fit_standardization
from vgmt_jax.objectives.corpus_statistics import sample_examples_with_images

_MAX_FITTED_IMAGES = 500


@dataclasses.dataclass(frozen=True)
class FeatureRegression:
    """The cosine distance between a prediction and a region's standardized features.

    Standardizing removes the component that all regions share, which a constant would predict.

    Attributes:
        mean: [feature_width], from `fit_standardization`.
        scale: [feature_width], likewise.
    """

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, examples: Examples, store: FeatureStore) -> Self:
        """Fits the standardization to a sample of the images of `examples`."""
        sample = sample_examples_with_images(examples, _MAX_FITTED_IMAGES)
        return cls(*fit_standardization(store.lookup(sample.image_indices)))

    def __call__(self, predictions: jax.Array, features: jax.Array) -> jax.Array:
        """Returns a loss from 0 to 2, [...], for arrays of shape [..., feature_width]."""
        targets = (features.astype(jnp.float32) - self.mean) * self.scale
        return optax.cosine_distance(predictions.astype(jnp.float32), targets, epsilon=1e-6)
