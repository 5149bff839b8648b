"""rows.parquet: the per-row values from which a job's verdict is worked out. docs/results.md describes its columns."""

from pathlib import Path

import pandas as pd
import pyarrow

from unlearn_lab.errors import UserError, first_line
from unlearn_lab.migration.jobs import upgraded_rows
from unlearn_lab.store.files import write_bytes

FORMAT, FILE = 2, "rows.parquet"


def write_rows(folder: Path, rows: pd.DataFrame) -> None:
    """Write rows.parquet atomically, together with the table's `attrs`."""
    rows.attrs["format"] = FORMAT
    write_bytes(folder / FILE, rows.to_parquet(index=False, compression="zstd"))


def read_rows(folder: Path) -> pd.DataFrame | None:
    """Read rows.parquet, or return None if the job has not written it."""
    if not (path := folder / FILE).exists():
        return None
    try:
        rows = pd.read_parquet(path)
        newer = rows.attrs["format"] > FORMAT
    except (OSError, KeyError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error).rstrip('.')}. Run that job again.") from None
    if newer:
        raise UserError(f"{path} has format {rows.attrs['format']}, from a later release. Upgrade unlearn_lab.")
    return rows if rows.attrs["format"] == FORMAT else upgraded_rows(rows)
