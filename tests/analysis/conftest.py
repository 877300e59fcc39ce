import pytest

from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.feature_store import FeatureStore


@pytest.fixture
def read_split(corpus):
    """A function that reads a split of the built-in corpus, with its images."""
    store = FeatureStore(corpus / "features")
    return lambda name: Corpus(corpus, "en", "de").read(name, store, "error")
