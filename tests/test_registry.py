import importlib.metadata
import sys

import pytest

from vgmt_jax import load_plugin, registry
from vgmt_jax.errors import UserError
from vgmt_jax.registry import Registry

PLUGIN = """
from vgmt_jax import registry

@registry.METRICS.register("mine")
class Mine: ...
"""


@pytest.fixture
def metrics(monkeypatch):
    """An empty registry in place of the metrics', with the import state restored afterwards."""
    empty = Registry("metric", "vgmt_jax.ops")
    monkeypatch.setattr(registry, "METRICS", empty)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry, "_plugin_files", {})
    yield empty
    for name in ("my_method", "json_plugin", "my_package"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("argument", ["my_method.py", "./my_method.py", "my_method"])
def test_load_plugin_takes_a_file_or_a_module(metrics, tmp_path, monkeypatch, argument):
    (tmp_path / "my_method.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    module = load_plugin(argument)
    assert load_plugin(tmp_path / "my_method.py") is module
    assert metrics.get("mine") is module.Mine
    assert metrics.get_plugin("mine") == "my_method.py"


def test_load_plugin_takes_a_package_directory(metrics, tmp_path):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/__init__.py").write_text(PLUGIN)
    assert load_plugin(tmp_path / "my_package").Mine is metrics.get("mine")


def test_load_plugin_does_not_shadow_a_module_with_the_same_name(metrics, tmp_path):
    (tmp_path / "json.py").write_text(PLUGIN)
    assert load_plugin(tmp_path / "json.py").Mine is metrics.get("mine")
    assert hasattr(importlib.import_module("json"), "dumps")


@pytest.mark.parametrize("argument", ["missing.py", "missing_module", "missing/directory"])
def test_load_plugin_rejects_a_missing_plugin(metrics, argument):
    with pytest.raises(UserError, match=f"--plugin={argument}: no such file or module"):
        load_plugin(argument)


def test_register_rejects_another_class_with_the_same_name(metrics):
    for _ in range(2):
        redefined = metrics.register("mine")(type("Mine", (), {}))
    assert metrics.get("mine") is redefined
    with pytest.raises(UserError, match="'mine' is registered by both"):
        metrics.register("mine")(type("Other", (), {}))


def test_get_names_a_recorded_plugin_without_importing_it(metrics, tmp_path):
    (tmp_path / "my_method.py").write_text(PLUGIN)
    sys.path.append(str(tmp_path))
    with pytest.raises(UserError, match="give --plugin=my_method,"):
        metrics.get("mine", plugin="my_method")
    assert "my_method" not in sys.modules


def test_registry_loads_entry_points_despite_a_broken_one(metrics, tmp_path):
    (tmp_path / "my_method.py").write_text(PLUGIN)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    entry_points = "[vgmt_jax.plugins]\nbroken = missing_module\nmine = my_method\n"
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(entry_points)
    sys.path.append(str(tmp_path))
    registry._load_entry_points.cache_clear()
    assert metrics.list_names() == ["mine"]
    assert metrics.get_plugin("mine") == "my_method"
