"""Statistics of the training sentences and their images, computed once on the host."""

import numpy as np
import scipy.sparse

from vgmt_jax.data.examples import Examples
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.models.imagination.whitening import fit_whitening

_MAX_ASSOCIATION_EXAMPLES = 20_000
_NUM_COMPONENTS = 32
_LOOKUP_BATCH_SIZE = 256


def sample_examples_with_images(examples: Examples, max_count: int) -> Examples:
    """Returns at most `max_count` of the examples that have an image, evenly spaced."""
    indices = np.flatnonzero(examples.image_indices != NO_IMAGE)
    return examples[indices[:: len(indices) // max_count + 1]]


def make_token_indicators(examples: Examples, vocabulary_size: int) -> scipy.sparse.csr_array:
    """Returns [num_examples, vocabulary_size], 1 where the token is in the example's first side."""
    indicators = scipy.sparse.lil_array((len(examples), vocabulary_size), dtype=np.float32)
    for sentences in examples.sides[0]:
        spans = zip(sentences.starts, sentences.lengths, strict=True)
        for index, (start, length) in enumerate(spans):
            indicators[index, sentences.ids[start : start + length]] = 1
    return indicators.tocsr()


def compute_image_association(
    examples: Examples, store: FeatureStore, vocabulary_size: int
) -> np.ndarray:
    """Measures how much the images of the sources that contain a token differ from all images.

    The measure is the squared Mahalanobis distance between the two means, in the 32 leading
    principal components of the pooled features, so the features' scale does not affect it. Sampling
    error adds about 32 / count, which is kept: a rare token is probably in a content word.

    Returns:
        [vocabulary_size]. It is near 0 for a function word, and infinite for an unseen token.
    """
    examples = sample_examples_with_images(examples, _MAX_ASSOCIATION_EXAMPLES)
    association = np.full(vocabulary_size, np.inf)
    if not len(examples):
        return association
    pooled = _pool_images(examples.image_indices, store)
    whitening = fit_whitening(pooled, _NUM_COMPONENTS)
    whitened = (pooled - whitening["mean"]) @ whitening["projection"]
    has_token = make_token_indicators(examples, vocabulary_size)
    counts = has_token.sum(axis=0)
    squared_sums = ((has_token.T @ whitened) ** 2).sum(axis=1)
    return np.divide(squared_sums, counts**2, out=association, where=counts > 0)


def _pool_images(image_indices: np.ndarray, store: FeatureStore) -> np.ndarray:
    """Returns the mean of each image's regions, [num_images, feature_width]."""
    unique_indices, inverse = np.unique(image_indices, return_inverse=True)
    means = []
    for start in range(0, len(unique_indices), _LOOKUP_BATCH_SIZE):
        regions = store.lookup(unique_indices[start : start + _LOOKUP_BATCH_SIZE])
        sums = regions.features.sum(axis=1, dtype=np.float32)  # padding is zero
        means.append(sums / regions.mask.sum(axis=1, keepdims=True).clip(1))
    return np.concatenate(means)[inverse]
