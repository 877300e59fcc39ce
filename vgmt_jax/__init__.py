"""Visually grounded machine translation in JAX.

Each public name is imported on first use, so `import vgmt_jax` does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING

from vgmt_jax.registry import (
    load_plugin,
    register_architecture,
    register_extractor,
    register_metric,
    register_task,
    register_torch_model,
)

if TYPE_CHECKING:
    from vgmt_jax.decoding.translator import Translator
    from vgmt_jax.experiment.config import load_config
    from vgmt_jax.experiment.evaluate import evaluate
    from vgmt_jax.experiment.run import train
    from vgmt_jax.metrics.scores import compute_scores
    from vgmt_jax.report.analyze import analyze
    from vgmt_jax.report.write import write_report
    from vgmt_jax.runtime import configure_process

__all__ = [
    "Translator",
    "analyze",
    "compute_scores",
    "configure_process",
    "evaluate",
    "load_config",
    "load_plugin",
    "register_architecture",
    "register_extractor",
    "register_metric",
    "register_task",
    "register_torch_model",
    "train",
    "write_report",
]
__version__ = "0.1.0"

_LAZY_MODULES = {
    "Translator": "decoding.translator",
    "analyze": "report.analyze",
    "compute_scores": "metrics.scores",
    "configure_process": "runtime",
    "evaluate": "experiment.evaluate",
    "load_config": "experiment.config",
    "train": "experiment.run",
    "write_report": "report.write",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
