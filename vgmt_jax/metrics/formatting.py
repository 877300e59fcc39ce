"""Formats scores as one line of text, for the terminal and the log."""

from collections.abc import Mapping
from typing import Any

_OMITTED_KEYS = ("signature", "ci95")


def format_scores(scores: Mapping[str, Any]) -> str:
    """Returns `key value` pairs on one line, with nested scores in parentheses.

    A metric that has an entry in `ci95` is followed by that margin.
    """
    margins = scores.get("ci95", {})
    return "  ".join(
        f"{key} {_format_value(key, value, margins.get(key))}"
        for key, value in scores.items()
        if key not in _OMITTED_KEYS
    )


def _format_value(key: str, value: object, margin: float | None) -> str:
    if isinstance(value, dict):
        return f"({format_scores(value)})"
    decimals = 4 if key.startswith("loss") else 2
    if key.endswith("_ci95") and isinstance(value, list | tuple):
        return f"[{value[0]:+.{decimals}f}, {value[1]:+.{decimals}f}]"
    if not isinstance(value, float):
        return str(value)
    if key.endswith("_difference"):
        return f"{value:+.{decimals}f}"
    if margin is not None:
        return f"{value:.2f} ±{margin:.2f}"
    if key.endswith("p_value"):
        return f"{value:.3g}"
    return f"{value:.{decimals}f}"
