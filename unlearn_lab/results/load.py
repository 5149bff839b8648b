"""Reading jobs' folders back, one by one or as one table."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from unlearn_lab.config.additions import added
from unlearn_lab.config.dotted import key_of
from unlearn_lab.errors import UserError, first_line, notify
from unlearn_lab.migration.cut_tables import is_complete
from unlearn_lab.migration.jobs import join_hashes
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.record import ENDED, RECORD, as_cell, flat_settings, read_record
from unlearn_lab.results.revisions import outdated
from unlearn_lab.results.table import AXES, COLUMNS, FLOATS, OPTIONAL_INTEGERS

CUT_SHORT = "truncated"  # the status of a job that ended, and whose results.csv has since lost rows
_TYPES = dict.fromkeys(COLUMNS, pa.large_string()) | dict.fromkeys(FLOATS, pa.float64())
_TYPES |= dict.fromkeys(("seed", "epoch", *OPTIONAL_INTEGERS), pa.int64())
_CSV = {
    "read_options": csv.ReadOptions(use_threads=False),
    "parse_options": csv.ParseOptions(newlines_in_values=True),
    "convert_options": csv.ConvertOptions(
        column_types=_TYPES, include_columns=COLUMNS, null_values=[""], strings_can_be_null=True
    ),
}


@dataclass(frozen=True, eq=False)
class StoredJob:
    name: str
    folder: Path
    record: dict[str, Any]
    table: pa.Table

    @cached_property
    def rows(self) -> pd.DataFrame:
        return _frame(self.table)

    @cached_property
    def metrics(self) -> set[str]:
        return set(self.table["metric"].unique().to_pylist())


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Load all jobs at or below `folder` into one table, with one measurement in each row.

    Beside the columns of results.csv there are `job`, `status`, `model.pretrained`, and one for each setting that was
    overridden or that differs between the jobs. A job that several sweeps share appears once. A job whose results.csv
    was cut short has the status `truncated`.
    """
    return read_jobs(job_folders(folder))


def walk(folder: str | os.PathLike[str]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder at or below this one once, with its files' names. Follow links, and skip any store."""
    seen = set()
    for parent, children, files in os.walk(Path(folder).expanduser(), followlinks=True):
        if (place := ((status := Path(parent).stat()).st_dev, status.st_ino)) in seen:
            children.clear()
            continue
        seen.add(place)
        children.sort()
        if "store" in children and "runs" in children:  # an output_dir, whose store is large and holds no job
            children.remove("store")
        yield Path(parent), files


def job_folders(folder: str | os.PathLike[str]) -> list[Path]:
    found = [parent for parent, files in walk(folder) if RECORD in files]
    if not found:
        raise UserError(f"There are no results in {folder}. Give a run's output_dir, or a folder below its runs/.")
    return sorted(found)


def stored_job(folder: Path) -> StoredJob:
    record, path = read_record(folder), folder / "results.csv"
    try:
        content = path.read_bytes() if path.exists() else b""
        lines = content[: content.rfind(b"\n") + 1]  # drop an unfinished last line, which may end mid-number
        table = csv.read_csv(pa.BufferReader(lines), **_CSV) if lines else pa.schema(_TYPES).empty_table()
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Run that job again.") from None
    table = spreadsheet.restored(table) if b"'" in lines else table
    if record["status"] in ENDED and (
        len(table) < record["rows"] if "rows" in record else not is_complete(table, record)
    ):
        cause = "its results.csv was cut short; the job's own command rebuilds it from the store"
        record |= {"status": CUT_SHORT, "error": cause}
    return StoredJob(Path(os.path.realpath(folder)).name, folder, record, table)


def stored_jobs(folders: Iterable[Path]) -> list[StoredJob]:
    """Load the jobs in these folders. A job that several sweeps share is returned once."""
    jobs: list[StoredJob] = []
    namesakes: dict[str, list[StoredJob]] = defaultdict(list)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:  # threads help, since Arrow releases the GIL while it parses
        found = list(pool.map(stored_job, folders))
    join_hashes([job.record for job in found])
    for job in found:
        others = namesakes[job.name]
        if any(job.table.equals(other.table) for other in others):
            continue
        if job.record["status"] == CUT_SHORT:
            notify(f"The job in {job.folder} does not count as finished: {job.record['error']}.")
        elif any(other.record["status"] != CUT_SHORT for other in others):
            notify(
                f"The jobs in {others[0].folder} and {job.folder} have the same settings and different results. One is "
                "unfinished, or the data, the model or the code changed between them. Both are kept, under their paths."
            )
        jobs.append(replace(job, name=job.folder.as_posix()) if others else job)
        others.append(job)
    return jobs


def read_jobs(folders: Iterable[Path]) -> pd.DataFrame:
    jobs = stored_jobs(folders)
    for job in jobs:
        if job.record["status"] not in (*ENDED, CUT_SHORT):
            notify(f"The job {job.name} is {job.record['status']}, so its results are incomplete.")
    if old := next((job for job in jobs if outdated(job.record) and outdated(job.record, job.metrics)), None):
        notify(
            f"An earlier release measured {', '.join(sorted(outdated(old.record, old.metrics)))} in {old.name}, and "
            "perhaps in other jobs, by a definition that has been corrected. Run their commands again to update them."
        )
    about = {"job": [job.name for job in jobs], "status": [job.record["status"] for job in jobs]}
    about |= _telling_settings([job.record for job in jobs])
    owners = np.repeat(np.arange(len(jobs)), [len(job.table) for job in jobs])
    results = _frame(pa.concat_tables(job.table for job in jobs))
    columns = {key: pd.Series(values, dtype=object if None in values else None) for key, values in about.items()}
    return pd.concat([results, pd.DataFrame(columns).take(owners).reset_index(drop=True)], axis=1)


def _frame(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas().astype(dict.fromkeys(OPTIONAL_INTEGERS, "Int64"))


def _telling_settings(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return each job's value of every setting that was overridden or that differs between the jobs."""
    flat = [flat_settings(record) for record in records]
    overridden = {*map(key_of, {override for record in records for override in record["overrides"]})}
    overridden.add("model.pretrained")
    names = dict.fromkeys(key for settings in flat for key in settings)
    # A dict fits in no cell.
    earlier = {key: getattr(mark, "old", mark) for key, mark in added().items() if not isinstance(mark, dict)}
    # A job lacks the settings that were added after it ran, so it gets their defaults.
    keys = {key: as_cell(earlier.get(key)) for key in names if key not in AXES}
    columns = {key: [settings.get(key, default) for settings in flat] for key, default in keys.items()}
    return {key: values for key, values in columns.items() if key in overridden or len(set(values)) > 1}
