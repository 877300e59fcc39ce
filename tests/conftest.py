import os
from pathlib import Path
from unittest import mock

import hypothesis
import jax
import pytest

from tests import tiny
from vgmt_jax.data import scenes

if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":  # set it to test on an accelerator
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_disable_most_optimizations", True)  # tiny models wait for the compiler
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Set VGMT_TEST_CACHE to a directory to keep compiled programs between test runs."""
    base = tmp_path_factory.getbasetemp()
    directory = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    directory = os.environ.get("VGMT_TEST_CACHE", directory)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = directory
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session", autouse=True)
def no_meteor():
    """Fast tests give the same scores with and without Java. `test_meteor` undoes this."""
    with mock.patch("vgmt_jax.metrics.meteor.find_jar", return_value=None):
        yield


@pytest.fixture(scope="session")
def real_data():
    if "VGMT_TEST_DATA" not in os.environ:
        pytest.skip("VGMT_TEST_DATA is not set")
    return Path(os.environ["VGMT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A small built-in corpus, with its store in `features`. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("corpus")
    scenes.write_corpus(directory, sizes={"train": 96, "val": 8, "test": 12})
    return directory


@pytest.fixture(scope="session")
def vtlm_run(corpus, tmp_path_factory):
    """A finished work directory. Copy it before changing it."""
    workdir = tmp_path_factory.mktemp("vtlm")
    assert tiny.run_train("vtlm", corpus, workdir) == 0
    return workdir


@pytest.fixture(scope="session")
def text_run(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("text")
    assert tiny.run_train("transformer", corpus, workdir) == 0
    return workdir


@pytest.fixture(scope="session")
def imagit_run(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("imagit")
    assert tiny.run_train("imagit", corpus, workdir, *tiny.IMAGIT_FLAGS) == 0
    return workdir
