"""Writing CSV files whose text a spreadsheet cannot run as a formula, and reading that text back."""

import re
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import compute

_FORMULA = r"'*(?:[\t\r]|\s*[=+\-@])"  # apostrophes before it count, so that the one that we add can be told apart


def to_csv(table: pd.DataFrame) -> str:
    """Return the table as CSV, with an apostrophe before any text that looks like a formula. Numbers are unchanged."""
    words = table.select_dtypes(exclude="number").columns
    safe = table.assign(**{column: table[column].map(_inert) for column in words})
    return safe.rename(columns=_inert).to_csv(index=False)


def restored(table: pa.Table) -> pa.Table:
    """Remove the apostrophes that `to_csv` has added."""
    columns = [
        compute.replace_substring_regex(own, f"^'({_FORMULA})", r"\1") if pa.types.is_large_string(own.type) else own
        for own in table.columns
    ]
    return pa.table(columns, schema=table.schema)


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell
