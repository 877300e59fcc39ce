"""A table of typed cells that can be rendered as HTML, JSON and LaTeX."""

import dataclasses
import json
from collections.abc import Sequence
from typing import NamedTuple, Self

from vgmt_jax.metrics.differences import Comparison, format_difference

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "±": r"$\pm$", "→": r"$\rightarrow$", "↓": r"$\downarrow$", "\n": " "}
)


class Number(NamedTuple):
    """A value shown with `digits` decimals, and with `± spread` if it has a spread."""

    value: float
    spread: float | None = None
    digits: int = 1


class PValue(NamedTuple):
    """A p-value, shown with three decimals."""

    value: float


class Difference(NamedTuple):
    """A difference, shown with its sign and its 95% interval."""

    comparison: Comparison
    digits: int = 1


type Cell = str | int | float | Number | PValue | Difference | None
type Row = dict[str, Cell]  # by column heading


def format_cell(cell: Cell) -> str:
    """Returns the cell's text, unescaped."""
    match cell:
        case None:
            return ""
        case PValue(value):
            return "< 0.001" if value < 0.001 else f"{value:.3f}"
        case Difference(comparison, digits):
            return format_difference(comparison, digits)
        case Number(value, None, digits):
            return f"{value:.{digits}f}"
        case Number(value, spread, digits):
            return f"{value:.{digits}f} ± {spread:.{digits}f}"
        case float():
            return f"{cell:.1f}"
        case int():
            return f"{cell:,}"
    return cell


def make_comparison_cells(
    comparison: Comparison | None, difference_column: str, p_column: str, digits: int = 1
) -> Row:
    """Returns the cells of a difference and its p-value. Empty cells still fix the column order."""
    if comparison is None:
        return {difference_column: None, p_column: None}
    return {difference_column: Difference(comparison, digits), p_column: PValue(comparison.p_value)}


@dataclasses.dataclass(frozen=True)
class Table:
    """A titled table. Rows from `num_measured_rows` on are quoted from publications."""

    title: str
    note: str
    columns: list[str]
    rows: list[list[Cell]]
    num_measured_rows: int

    @classmethod
    def from_rows(
        cls, title: str, note: str, rows: Sequence[Row], published_rows: Sequence[Row] = ()
    ) -> Self:
        """Builds a table with columns in order of first appearance, omitting empty columns."""
        all_rows = [*rows, *published_rows]
        headings = dict.fromkeys(heading for row in all_rows for heading in row)
        columns = [
            heading for heading in headings if any(row.get(heading) is not None for row in all_rows)
        ]
        cells = [[row.get(heading) for heading in columns] for row in all_rows]
        return cls(title, note, columns, cells, num_measured_rows=len(rows))

    def is_text_column(self, index: int) -> bool:
        """Returns whether the column holds text, which is aligned left."""
        return any(isinstance(row[index], str) for row in self.rows)

    def to_json(self) -> str:
        """Returns the title and an object for each row, with unrounded values."""
        rows = [dict(zip(self.columns, map(_encode_cell, row), strict=True)) for row in self.rows]
        return json.dumps({"title": self.title, "rows": rows}, indent=1, ensure_ascii=False)

    def to_latex(self) -> str:
        """Returns a `tabular` environment, which needs the booktabs package."""
        alignment = "".join(
            "l" if self.is_text_column(index) else "r" for index in range(len(self.columns))
        )
        body = [_format_latex_row(row) for row in self.rows]
        if self.num_measured_rows < len(body):
            body.insert(self.num_measured_rows, r"\midrule")
        lines = [
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            _format_latex_row(self.columns),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines)


def _encode_cell(cell: Cell) -> object:
    match cell:
        case Difference(comparison):
            return {"value": comparison.difference, "ci95": comparison.ci95}
        case Number(value, None) | PValue(value):
            return value
        case Number(value, spread):
            return {"value": value, "spread": spread}
    return cell


def _format_latex_row(cells: Sequence[Cell]) -> str:
    return " & ".join(format_cell(cell).translate(_LATEX_ESCAPES) for cell in cells) + r" \\"
