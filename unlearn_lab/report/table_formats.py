"""A table, and its forms as text, CSV, LaTeX and Markdown.

pandas and tabulate could write the grids, which take six lines here. But they would not keep users' text as text:
neither escapes Markdown, and neither escapes all that LaTeX reads specially at the start of a row.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

from unlearn_lab.report.stat import Stat

MARKS = {"descending": " d", "nonlocal": " n", "unsettled": " u", "selected_on_test": " t"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "\n": " "}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


@dataclass(frozen=True)
class Table:
    """A table of the report. Each row maps a column's name to a text, a number, a `Stat` or None."""

    name: str
    title: str
    caption: str
    rows: list[dict[str, Any]]

    @property
    def columns(self) -> list[str]:
        """List the columns that are not empty."""
        names = dict.fromkeys(column for row in self.rows for column in row)
        return [name for name in names if any(shown(row.get(name)) for row in self.rows)]

    @property
    def texts(self) -> list[list[str]]:
        columns = self.columns
        return [[shown(row.get(column)) for column in columns] for row in self.rows]

    def frame(self) -> pd.DataFrame:
        """Return the table with unrounded values. A `Stat` adds columns for its 95% half-width and any doubt."""
        data: dict[str, list[Any]] = {}
        for column in self.columns:
            cells = [row.get(column) for row in self.rows]
            if not any(isinstance(cell, Stat) for cell in cells):
                data[column] = cells
                continue
            found = [cell or Stat() for cell in cells]
            data |= {column: [stat.value for stat in found], f"{column} ci95": [stat.half for stat in found]}
            data |= {f"{column} health": [stat.doubt for stat in found]} if any(stat.doubt for stat in found) else {}
        return pd.DataFrame(data)

    def latex(self) -> str:
        """Return the table as a LaTeX `tabular`, which needs the package booktabs."""
        header, *body = (" & ".join(map(_escaped, row)) + r" \\" for row in (self.columns, *self.texts))
        start = r"\begin{tabular}{" + "l" * len(self.columns) + "}"
        return "\n".join([start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

    def markdown(self) -> str:
        header, *body = ("| " + " | ".join(map(_as_text, row)) + " |" for row in (self.columns, *self.texts))
        return "\n".join([header, "| --- " * len(self.columns) + "|", *body, ""])


def _as_text(text: str) -> str:
    """Escape the text for Markdown. An underscore inside a word has no meaning there, and is left alone."""
    return re.sub(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def shown(cell: Any) -> str:
    if not isinstance(cell, Stat):
        return "" if cell is None else f"{cell:g}" if isinstance(cell, float) else str(cell)
    if not cell.known:
        return (cell.doubt or "").replace("_", " ") if cell.doubt not in MARKS else "undefined"
    interval = f" ± {number(cell.half, 2)}" if cell.half > 0 else ""
    low, high = max(cell.value - cell.half, cell.limits[0]), min(cell.value + cell.half, cell.limits[1])
    if interval and (low == cell.limits[0] or high == cell.limits[1]):
        interval = f" ({number(low, 2)} to {number(high, 2)})"
    return number(cell.value) + interval + MARKS.get(cell.doubt or "", "")


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "unknown"
    plain = abs(value) < 1e6 and (abs(value) >= 10 ** (digits - 1) or value == round(value))
    return f"{value + 0.0:,.0f}" if plain else f"{value:#.{digits}g}".rstrip(".")


def _escaped(text: str) -> str:
    return re.sub("|".join(map(re.escape, _LATEX)), lambda match: _LATEX[match[0]], text)
