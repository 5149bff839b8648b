"""A table, and its forms as text, CSV and Markdown.

pandas and tabulate could write the grids. But they would not keep users' text as text, since neither escapes Markdown.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from unlearn_lab.report.names import readable
from unlearn_lab.report.stat import Stat

MARKS = {"descending": " d", "nonlocal": " n", "unsettled": " u", "selected_on_test": " t"}
_MEANINGS = {
    "descending": "d: the estimate mostly measures that the loss still slopes down.",
    "nonlocal": "n: the chains went too far.",
    "unsettled": "u: the chains had not settled.",
    "selected_on_test": "t: biased by a choice that was made on the test rows.",
}
_TEXT_WIDTHS = (60, 40, 30, 24, 18)  # at which a column of text may be wrapped, in characters


class Chance(float):
    """A p-value, which is shown to two digits and no lower than 0.0001."""


class Notable(str):
    """A text that is shown in bold."""


@dataclass(frozen=True)
class Table:
    """A table of the report. Each row maps a column's name to a text, a number, a `Stat` or None.

    `about` has further columns for the CSV file, with the same value in each row. The page shows `limit` rows.
    """

    name: str
    title: str
    caption: str
    rows: list[dict[str, Any]]
    about: Mapping[str, Any] = field(default_factory=dict)
    limit: int | None = None

    @cached_property
    def columns(self) -> list[str]:
        """List the columns that are not empty."""
        names = dict.fromkeys(column for row in self.rows for column in row)
        return [name for name in names if any(shown(row.get(name)) for row in self.rows)]

    @cached_property
    def texts(self) -> list[list[str]]:
        return [[shown(row.get(column)) for column in self.columns] for row in self.rows]

    @property
    def headers(self) -> list[str]:
        return [*map(readable, self.columns)]

    @cached_property
    def bold(self) -> list[list[bool]]:
        cells = ([row.get(column) for column in self.columns] for row in self.rows)
        return [[isinstance(cell, Notable) or getattr(cell, "best", False) for cell in row] for row in cells]

    @property
    def legend(self) -> str:
        """Return the caption, with the meaning of each mark that the table has."""
        stats = [cell for row in self.rows for cell in row.values() if isinstance(cell, Stat) and cell.known]
        intervals = "A ± or a pair of brackets gives a 95% interval: between seeds if there are several."
        doubts = {stat.doubt for stat in stats}
        marks = [meaning for doubt, meaning in _MEANINGS.items() if doubt in doubts]
        return " ".join([self.caption, *[intervals] * any(stat.half > 0 for stat in stats), *marks]).strip()

    def is_text(self, at: int) -> bool:
        return any(isinstance(row.get(self.columns[at]), str) for row in self.rows)

    def pieces(self, room: int) -> list[dict[int, int]]:
        """Divide the columns among pieces that are at most `room` characters wide. Each maps a column to its width.

        Every piece repeats the first columns, which say what a row is about.
        """
        for most in _TEXT_WIDTHS:
            widths = {at: self._width(at, most) for at in range(len(self.columns))}
            if _total(widths.values()) <= room:
                return [widths]
        valued = (at for at, name in enumerate(self.columns) if any(isinstance(r.get(name), Stat) for r in self.rows))
        keys = {at: widths[at] for at in range(max(next(valued, self._telling()), 1))}
        while _total(keys.values()) > room - _TEXT_WIDTHS[-1] - 8:
            keys.popitem()
        pieces = [dict(keys)]
        for at in range(len(keys), len(widths)):
            if _total([*pieces[-1].values(), widths[at]]) > room:
                pieces.append(dict(keys))
            pieces[-1][at] = widths[at]
        return pieces

    def _telling(self) -> int:
        """Count the first columns that are needed to tell the rows apart."""
        counts = range(1, len(self.columns))
        return next((count for count in counts if len({(*row[:count],) for row in self.texts}) == len(self.rows)), 1)

    def _width(self, at: int, most: int) -> int:
        longest = max(len(row[at]) for row in self.texts)
        words = [min(len(word), most) for word in self.headers[at].split()]
        return max(min(longest, most) if self.is_text(at) else longest, *words)

    def frame(self) -> pd.DataFrame:
        """Return the table with unrounded values. A `Stat` adds columns for its 95% half-width and any doubt."""
        data: dict[str, list[Any]] = {name: [value] * len(self.rows) for name, value in self.about.items()}
        for column in self.columns:
            cells = [row.get(column) for row in self.rows]
            if not any(isinstance(cell, Stat) for cell in cells):
                data[column] = cells
                continue
            found = [cell or Stat() for cell in cells]
            data |= {column: [stat.value for stat in found], f"{column} ci95": [stat.half for stat in found]}
            data |= {f"{column} health": [stat.doubt for stat in found]} if any(stat.doubt for stat in found) else {}
        return pd.DataFrame(data)

    def markdown(self) -> str:
        header, *body = ("| " + " | ".join(map(_as_text, row)) + " |" for row in (self.headers, *self.texts))
        return "\n".join([header, "| --- " * len(self.columns) + "|", *body, ""])


def mark_best(rows: Iterable[dict[str, Any]], column: str, miss: Callable[[dict[str, Any]], float]) -> None:
    """Mark the column's `Stat` as the best in the rows with the least `miss`, unless no row is worse."""
    known = [(miss(row), row) for row in rows if isinstance(row.get(column), Stat) and row[column].known]
    misses = [own for own, _ in known if math.isfinite(own)]
    for own, row in known if len({*misses}) > 1 else ():
        row[column] = replace(row[column], best=own == min(misses))


def _total(widths: Iterable[int]) -> int:
    return sum(width + 2 for width in widths)


def _as_text(text: str) -> str:
    """Escape the text for Markdown. An underscore inside a word has no meaning there, and is left alone."""
    return re.sub(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def shown(cell: Any) -> str:
    if isinstance(cell, Chance):
        return "" if math.isnan(cell) else f"{cell:.2g}" if cell >= 0.0001 else "< 0.0001"
    if not isinstance(cell, Stat):
        return "" if cell is None else f"{cell:g}" if isinstance(cell, float) else str(cell)
    if not cell.known:
        return (cell.doubt or "").replace("_", " ") if cell.doubt not in MARKS else "undefined"
    interval = f" ± {number(cell.half, 2)}" if cell.half > 1e-4 * abs(cell.value) else ""  # or it is rounding
    low, high = max(cell.value - cell.half, cell.limits[0]), min(cell.value + cell.half, cell.limits[1])
    if interval and (low == cell.limits[0] or high == cell.limits[1]):
        interval = f" ({number(low, 2)} to {number(high, 2)})"
    return number(cell.value) + interval + MARKS.get(cell.doubt or "", "")


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "unknown"
    plain = abs(value) < 1e6 and (abs(value) >= 10 ** (digits - 1) or value == round(value))
    return f"{value + 0.0:,.0f}" if plain else f"{value:#.{digits}g}".rstrip(".")
