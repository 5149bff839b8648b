"""Writing CSV files whose text a spreadsheet cannot run as a formula."""

from typing import Any

import pandas as pd


def to_csv(table: pd.DataFrame) -> str:
    """Return the table as CSV, with an apostrophe before any text that looks like a formula. Numbers are unchanged."""
    words = table.select_dtypes(exclude="number").columns
    safe = table.assign(**{column: table[column].map(_inert) for column in words})
    return safe.rename(columns=_inert).to_csv(index=False)


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@")))
    return f"'{cell}" if risky else cell
