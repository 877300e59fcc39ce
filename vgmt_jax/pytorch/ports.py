"""Finds the PyTorch port of an architecture."""

import importlib
import inspect
from pathlib import Path
from typing import Any

from vgmt_jax.errors import UserError
from vgmt_jax.pytorch import modules
from vgmt_jax.pytorch.modules.modeling_parts import VgmtConfig
from vgmt_jax.registry import ARCHITECTURES, TORCH_MODELS, load_plugin


def find_port(architecture: str) -> Any:
    """Returns the PyTorch class that is registered as `architecture`.

    If none is registered yet, `modeling_<architecture>.py` is imported from the directory of the
    architecture's file. That happens only here, so that training never imports PyTorch.
    """
    if architecture not in TORCH_MODELS.list_names():
        _import_port_file(architecture)
    port = TORCH_MODELS.get(architecture)
    if not issubclass(getattr(port, "config_class", None) or object, VgmtConfig):
        raise UserError(
            f"the PyTorch port of {architecture!r} is {port.__name__}, which must subclass "
            "VgmtTranslator or VgmtMaskedLM"
        )
    return port


def _import_port_file(architecture: str) -> None:
    module = inspect.getmodule(ARCHITECTURES.get(architecture))
    module_file = getattr(module, "__file__", None)
    package = getattr(module, "__package__", None)
    if not ARCHITECTURES.get_plugin(architecture):
        directory = Path(modules.__file__).parent
    elif module_file is None:  # a notebook
        directory = Path.cwd()
    else:
        directory = Path(module_file).parent
    path = directory / f"modeling_{architecture}.py"
    required_class = f'a VgmtTranslator subclass with @register_torch_model("{architecture}")'
    if not path.is_file():
        raise UserError(
            f"architecture {architecture!r} has no PyTorch port; write {path}, with "
            f"{required_class} (see docs/pytorch.md)"
        )
    if package and ARCHITECTURES.get_plugin(architecture):
        importlib.import_module(f"{package}.{path.stem}")  # so that its relative imports work
    else:
        load_plugin(path)
    if architecture not in TORCH_MODELS.list_names():
        raise UserError(f"{path}: registers no port of {architecture!r}; define {required_class}")
