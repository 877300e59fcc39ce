"""Registries of named classes. The shipped classes and users' plugins enter them the same way."""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from vgmt_jax.errors import UserError

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "vgmt_jax.plugins"
_plugin_files: dict[str, str] = {}  # the file name of each module that was loaded from a path


class Registry:
    """Maps names to classes. It is filled on first use, so importing it is cheap."""

    def __init__(self, category: str, package: str) -> None:
        """Creates an empty registry.

        Args:
            category: What the classes are, for error messages.
            package: The package whose modules register the shipped classes.
        """
        self._category, self._package = category, package
        self._classes: dict[str, Any] = {}
        self._is_discovered = False

    def register[T: type](self, name: str) -> Callable[[T], T]:
        """Returns a class decorator that registers the class under `name`.

        Defining the same class again, as a notebook cell does, replaces it. Another class with
        the same name is rejected.
        """
        if not isinstance(name, str) or not name:
            raise UserError(f"{self._category} name must be a non-empty string, not {name!r}")

        def decorate(cls: T) -> T:
            existing = self._classes.get(name, cls)
            if _get_definition(existing) != _get_definition(cls):
                raise UserError(
                    f"{self._category} {name!r} is registered by both {existing.__module__} and "
                    f"{cls.__module__}; rename one"
                )
            self._classes[name] = cls
            return cls

        return decorate

    def get(self, name: str, plugin: str = "") -> Any:
        """Returns the class registered under `name`.

        Args:
            name: The registered name.
            plugin: The plugin that a stored file says provides it. It is only named in the error,
                and never imported, since data files run no code.
        """
        if not self._is_discovered or name not in self._classes:
            self._discover()
        if name in self._classes:
            return self._classes[name]
        if plugin:
            raise UserError(
                f"{self._category} {name!r} needs the plugin {plugin}: give --plugin={plugin}, "
                "install it, or import it first in Python"
            )
        raise UserError(
            f"unknown {self._category} {name!r}; choose one of {', '.join(self.list_names())}, or "
            "give --plugin"
        )

    def list_names(self) -> list[str]:
        """Returns all registered names, sorted."""
        if not self._is_discovered:
            self._discover()
        return sorted(self._classes)

    def get_plugin(self, name: str) -> str:
        """Returns the value of `--plugin` that provides `name`; empty for a shipped class."""
        module_name = self.get(name).__module__
        if module_name.partition(".")[0] == __package__:
            return ""
        if module_name == "__main__":
            return Path(getattr(sys.modules[module_name], "__file__", module_name)).name
        return _plugin_files.get(module_name, module_name)

    def _discover(self) -> None:
        """Imports the package's modules, and installed plugins.

        A module in the package may also register a class by assigning it to `MODEL`.
        """
        package = importlib.import_module(self._package)
        for module_info in pkgutil.iter_modules(package.__path__):
            module = importlib.import_module(f"{self._package}.{module_info.name}")
            if hasattr(module, "MODEL"):
                self.register(module_info.name.removeprefix("modeling_"))(module.MODEL)
        self._is_discovered = True
        _load_entry_points()


ARCHITECTURES = Registry("architecture", "vgmt_jax.models.architectures")
TASKS = Registry("objective", "vgmt_jax.tasks")
EXTRACTORS = Registry("extractor", "vgmt_jax.features.extractors")
METRICS = Registry("metric", "vgmt_jax.metrics")
TORCH_MODELS = Registry("PyTorch port", "vgmt_jax.pytorch.modules")

register_architecture = ARCHITECTURES.register
register_task = TASKS.register
register_extractor = EXTRACTORS.register
register_metric = METRICS.register
register_torch_model = TORCH_MODELS.register


def load_plugin(plugin: str | Path) -> ModuleType:
    """Imports a plugin, as `--plugin` does.

    Args:
        plugin: The path of a `.py` file or a package directory, or the name of a module that is
            installed or in the current directory.

    Returns:
        The imported module.
    """
    path = Path(plugin).expanduser()
    if path.suffix == ".py" or (path / "__init__.py").is_file():
        return _import_path(path)
    _append_import_path(Path.cwd())
    name = str(plugin)
    is_module_name = all(part.isidentifier() for part in name.split("."))
    if not is_module_name or importlib.util.find_spec(name.partition(".")[0]) is None:
        raise UserError(f"--plugin={plugin}: no such file or module")
    return importlib.import_module(name)


def has_plugins() -> bool:
    """Returns whether a plugin is installed, or has registered an architecture in this process."""
    has_entry_points = bool(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))
    return has_entry_points or any(map(ARCHITECTURES.get_plugin, ARCHITECTURES.list_names()))


def _import_path(path: Path) -> ModuleType:
    """Imports a file or package under its own name, unless another module has that name."""
    file = (path / "__init__.py" if path.is_dir() else path).resolve()
    if not file.is_file():
        raise UserError(f"--plugin={path}: no such file or module")
    root = file.parent if file.name == "__init__.py" else file
    _append_import_path(root.parent)  # a plugin may import the files beside it
    name = root.stem.replace(".", "_")
    while (module := sys.modules.get(name)) or importlib.util.find_spec(name):
        origin = getattr(module, "__file__", None) if module else _find_origin(name)
        if origin and Path(origin).resolve() == file:
            break
        name += "_plugin"
    _plugin_files[name] = root.name
    if module:
        return module
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _find_origin(module_name: str) -> str | None:
    spec = importlib.util.find_spec(module_name)
    return spec.origin if spec else None


def _append_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def _get_definition(cls: type) -> tuple[str, str]:
    """Identifies a class statement: its file (or its module, in a notebook) and its name."""
    file = getattr(inspect.getmodule(cls), "__file__", None)
    return str(Path(file).resolve()) if file else cls.__module__, cls.__qualname__


@functools.cache
def _load_entry_points() -> None:
    """A broken installed plugin is logged, so that it does not disable unrelated commands."""
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            logger.warning("The installed plugin %s failed to load: %r", entry_point.value, error)
