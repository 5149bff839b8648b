"""CSV files in which text stays text."""

from typing import Any

import pandas as pd


def to_csv(table: pd.DataFrame) -> str:
    """A text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers are left alone."""
    words = table.select_dtypes(exclude="number").columns
    safe = table.assign(**{column: table[column].map(_inert) for column in words})
    return safe.rename(columns=_inert).to_csv(index=False)


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@")))
    return f"'{cell}" if risky else cell
