"""Formats an analysis as text, for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from vgmt_jax.analysis.records import Analysis
from vgmt_jax.analysis.result import Result
from vgmt_jax.metrics.formatting import format_scores

_INDENT = "  "
# Fields that are too long for a line. The JSON file has them.
_OMITTED_FIELDS = frozenset(
    {
        "boxes",
        "examples",
        "labels",
        "line_numbers",
        "other_words",
        "sentence_losses",
        "source",
        "target",
        "weights",
    }
)


def format_analysis(analysis: Analysis) -> str:
    """Returns a line for each result, then the analyses that did not run, then the verdict."""
    lines: list[str] = []
    for name, result in msgspec.structs.asdict(analysis.findings).items():
        if result:
            lines.extend(_format_result(name, result))
    for name, reason in analysis.get_not_run_reasons().items():
        lines.append(f"not run: {name} ({reason})")
    lines.append(f"On {analysis.split}, this model {analysis.verdict}. {analysis.reason}")
    return "\n".join(lines)


def _format_result(name: str, result: Result | Mapping[str, Any], depth: int = 0) -> Iterator[str]:
    """Yields a line of the result's values, then its nested results, indented."""
    fields = msgspec.structs.asdict(result) if isinstance(result, Result) else result
    values, nested_results = {}, {}
    for key, value in fields.items():
        if isinstance(value, Result | dict) and key != "ci95":
            nested_results[key] = value
        elif value is not None and key not in _OMITTED_FIELDS:
            values[key] = value
    yield f"{_INDENT * depth}{name}: {format_scores(values)}".rstrip()
    for key, nested_result in nested_results.items():
        yield from _format_result(key, nested_result, depth + 1)
