"""Finds which tokens name which detected objects, in any language, from co-occurrence counts."""

import jax
import jax.numpy as jnp
import numpy as np

from vgmt_jax.data.examples import Examples
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.records import Regions
from vgmt_jax.objectives.corpus_statistics import make_token_indicators, sample_examples_with_images

_MAX_TOKENS_PER_LABEL = 8
_MIN_DETECTION_SCORE = 0.7
_MAX_EXAMPLES = 100_000
_MIN_COOCCURRENCES = 3
_MIN_CORRELATION = 0.3
_LOOKUP_BATCH_SIZE = 1024


def find_object_tokens(examples: Examples, store: FeatureStore, vocabulary_size: int) -> np.ndarray:
    """Finds the tokens that name each of the store's labels.

    A token names a label if its presence in the text correlates with the label's presence in the
    image (the phi coefficient), at least half as strongly as the label's best token does.

    Args:
        examples: The training examples. Only their first side is read.
        store: The features of their images.
        vocabulary_size: The number of token ids.

    Returns:
        Token ids, [num_labels, 8], padded with -1.
    """
    examples = sample_examples_with_images(examples, _MAX_EXAMPLES)
    num_examples = len(examples)
    if not num_examples:
        return np.full((len(store.spec.labels), _MAX_TOKENS_PER_LABEL), -1)
    has_label = _make_label_indicators(examples, store)
    has_token = make_token_indicators(examples, vocabulary_size)

    cooccurrences = (has_token.T @ has_label).T  # [num_labels, vocabulary_size]
    label_means = has_label.mean(axis=0)[:, None]
    token_means = has_token.sum(axis=0) / num_examples
    covariances = cooccurrences / num_examples - label_means * token_means
    std_products = np.sqrt(label_means * (1 - label_means) * token_means * (1 - token_means))
    correlations = covariances / np.maximum(std_products, 1e-6)
    correlations[cooccurrences < _MIN_COOCCURRENCES] = 0

    top_tokens = np.argsort(-correlations, axis=1, kind="stable")[:, :_MAX_TOKENS_PER_LABEL]
    top_correlations = np.take_along_axis(correlations, top_tokens, axis=1)
    thresholds = np.maximum(_MIN_CORRELATION, top_correlations[:, :1] / 2)
    return np.where(top_correlations >= thresholds, top_tokens, -1)


def make_object_token_mask(
    tokens: jax.Array, regions: Regions, object_tokens: np.ndarray
) -> jax.Array:
    """Marks the tokens that name an object detected in their sequence's image.

    Args:
        tokens: [batch, length]
        regions: One image for each sequence.
        object_tokens: The result of `find_object_tokens`.

    Returns:
        Boolean, [batch, length].
    """
    is_detected = regions.mask & (regions.scores >= _MIN_DETECTION_SCORE)
    candidates = jnp.where(is_detected[..., None], jnp.asarray(object_tokens)[regions.labels], -1)
    return (tokens[..., None] == candidates.reshape(len(tokens), 1, -1)).any(axis=-1)


def _make_label_indicators(examples: Examples, store: FeatureStore) -> np.ndarray:
    """Returns [num_examples, num_labels], 1 where the label is detected in the example's image."""
    indicators = np.zeros((len(examples), len(store.spec.labels)), np.float32)
    for start in range(0, len(examples), _LOOKUP_BATCH_SIZE):
        regions = store.lookup(examples.image_indices[start : start + _LOOKUP_BATCH_SIZE])
        is_detected = regions.mask & (regions.scores >= _MIN_DETECTION_SCORE)
        batch_indices, _ = np.nonzero(is_detected)
        indicators[start + batch_indices, regions.labels[is_detected]] = 1
    return indicators
