import functools

import jax
import numpy as np
import pytest

from vgmt_jax import trace_cache
from vgmt_jax.commands import translate
from vgmt_jax.main import main
from vgmt_jax.runtime import COMPILER_OPTIONS
from vgmt_jax.trace_cache import call_saved_executable, enable_trace_cache, load_or_compute


@pytest.fixture
def source_file(tmp_path, monkeypatch):
    """Stands in for the package. Its unique content gives each test its own cache entries."""
    monkeypatch.setattr(trace_cache, "_PACKAGE_DIRECTORY", tmp_path)
    path = tmp_path / "module.py"
    path.write_text(f"# {tmp_path}")
    return path


@pytest.fixture
def run_scale(source_file):
    """Returns a function that acts as a new process would, and reports whether it traced."""

    def run(factor, size=3):
        traced_factors = []

        @functools.partial(jax.jit, static_argnums=0, compiler_options=COMPILER_OPTIONS)
        def scale(factor, x):
            traced_factors.append(factor)
            return factor * x

        x = np.arange(size, dtype=np.float32)
        with enable_trace_cache():
            actual = call_saved_executable(factor, scale, factor, jax.device_put(x))
        np.testing.assert_array_equal(actual, factor * x)
        return bool(traced_factors)

    return run


def find_entry(run):
    """Returns the path of the entry that `run` writes."""
    directory = trace_cache.as_path(jax.config.values["jax_compilation_cache_dir"]) / "traced"
    paths = []
    with pytest.MonkeyPatch.context() as patch:
        write = trace_cache.storage.write_atomically

        def record_write(path, content):
            paths.append(path)
            write(path, content)

        patch.setattr(trace_cache.storage, "write_atomically", record_write)
        run()
    (path,) = paths
    assert path.parent == directory
    return path


def test_call_saved_executable_traces_once_per_key_and_shape(run_scale):
    assert [run_scale(2), run_scale(3), run_scale(2, size=4)] == [True, True, True]
    assert [run_scale(2), run_scale(3), run_scale(2, size=4)] == [False, False, False]


def test_call_saved_executable_traces_after_source_or_setting_changes(run_scale, source_file):
    assert run_scale(2)
    source_file.write_text(source_file.read_text() + " edited")
    assert run_scale(2)
    with jax.default_matmul_precision("bfloat16"):
        assert run_scale(2)
    assert not run_scale(2)


def test_call_saved_executable_replaces_corrupt_entry(run_scale):
    """JAX's own cache must not supply the replacement, which would then lack its code."""
    name = "jax_persistent_cache_min_compile_time_secs"
    previous = jax.config.values[name]
    jax.config.update(name, 0)
    try:
        path = find_entry(lambda: run_scale(2))
        path.write_bytes(path.read_bytes()[:-1])
        assert [run_scale(2), run_scale(2)] == [True, False]
    finally:
        jax.config.update(name, previous)


def test_load_or_compute_saves_nothing_if_source_changes_during_run(source_file):
    original = source_file.read_text()
    with enable_trace_cache():
        source_file.write_text("edited")
        load_or_compute("key", lambda: "from the edited source")
    source_file.write_text(original)
    with enable_trace_cache():
        assert load_or_compute("key", lambda: "first") == "first"
        assert load_or_compute("key", lambda: "second") == "first"
    assert load_or_compute("key", lambda: "disabled") == "disabled"


def test_translate_command_with_plugin_does_not_use_trace_cache(tmp_path, monkeypatch):
    is_enabled = []

    def load_translator(flags):
        is_enabled.append(trace_cache._cache is not None)
        raise OSError("no model")

    monkeypatch.setattr(translate, "load_translator", load_translator)
    (tmp_path / "empty_plugin.py").touch()
    for has_plugins, flags in (
        (False, []),
        (True, []),
        (False, [f"--plugin={tmp_path}/empty_plugin.py"]),
    ):
        monkeypatch.setattr(translate, "has_plugins", lambda value=has_plugins: value)
        main(["translate", "--model=unused", *flags])
    assert is_enabled == [True, False, False]
