"""rows.parquet: the per-row values from which a job's verdict is worked out. docs/results.md describes its columns."""

from pathlib import Path

import pandas as pd
import pyarrow

from unlearn_lab.errors import UserError, first_line

FORMAT, FILE = 1, "rows.parquet"


def write_rows(folder: Path, rows: pd.DataFrame) -> None:
    """Replace the file in one step. The table's `attrs` are saved with it."""
    draft = folder / f"{FILE}.draft"
    rows.attrs["format"] = FORMAT
    try:
        rows.to_parquet(draft, index=False, compression="zstd")
        draft.replace(folder / FILE)
    finally:
        draft.unlink(missing_ok=True)


def read_rows(folder: Path) -> pd.DataFrame | None:
    """None for a job that has not written the table, such as one of the first release."""
    if not (path := folder / FILE).exists():
        return None
    try:
        rows = pd.read_parquet(path)
        newer = rows.attrs["format"] > FORMAT
    except (OSError, KeyError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)} Run that job again.") from None
    if newer:
        raise UserError(f"{path} has format {rows.attrs['format']}, from a later release. Upgrade unlearn_lab.")
    return rows
