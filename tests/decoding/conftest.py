"""The stored sample models, which need no training."""

from pathlib import Path

import pytest

from vgmt_jax import Translator
from vgmt_jax.data.feature_store import FeatureStore


@pytest.fixture(scope="session")
def samples():
    return Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture(scope="session")
def sample_store(samples):
    return FeatureStore(samples / "corpus/features")


@pytest.fixture(scope="session")
def mmt_translator(samples):
    return Translator.load(samples / "mmt")
