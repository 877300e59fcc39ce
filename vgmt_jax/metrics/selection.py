"""Looks up registered metrics, and selects those to compute."""

from collections.abc import Iterable

from vgmt_jax.errors import UserError
from vgmt_jax.metrics.base import Metric
from vgmt_jax.registry import METRICS

# `results.json` lists these first, in this order. Other metrics follow alphabetically.
_LEADING_KEYS = ("bleu", "chrf", "bleu_tokenized", "bleu_unaccented")
# A metric's score is stored under its name, beside these keys of results and validation logs.
RESERVED_KEYS = frozenset(
    {
        "baseline",
        "ci95",
        "contrastive_accuracy",
        "imagination",
        "loss",
        "meteor",
        "meteor_modules",
        "mlt_accuracy",
        "mlt_words",
        "picture_words",
        "retrieval",
        "sentences",
        "signature",
        "skipped",
        "train_overlap",
        "with_picture",
    }
)
_RESERVED_SUFFIXES = ("_difference", "_ci95", "_p_value")


def get_metric_type(name: str) -> type[Metric]:
    """Returns the class registered under `name`, and rejects one that results could not hold."""
    metric_type = METRICS.get(name)
    origin = f"metric {name!r} of {metric_type.__module__}"
    if not issubclass(metric_type, Metric):
        raise UserError(f"{origin} must be a subclass of vgmt_jax.metrics.base.Metric")
    if name in RESERVED_KEYS or name.endswith(_RESERVED_SUFFIXES):
        raise UserError(f"{origin} has a name that is reserved in results.json; rename it")
    return metric_type


def get_metric_title(name: str) -> str:
    """Returns a metric's heading, or `name` if it has none or its plugin is not loaded."""
    if name not in METRICS.list_names():
        return name
    # An inherited title would show a subclass of BLEU under the heading of BLEU itself.
    return vars(METRICS.get(name)).get("title") or name


def select_metrics(requested: Iterable[str] = ()) -> list[str]:
    """Returns the names of the default metrics and the `requested` ones, in the results' order."""
    requested_types = {name: get_metric_type(name) for name in requested}
    defaults = {name for name in METRICS.list_names() if get_metric_type(name).is_default}
    selected = defaults.union(requested_types)
    leading = [name for name in _LEADING_KEYS if name in selected]
    return leading + sorted(selected.difference(leading))
