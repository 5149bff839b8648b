"""A job's folder: writing it, and reading many of them back as one table. docs/results.md gives the format."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import OmegaConf

from unlearn_lab.compose import flatten, key_of
from unlearn_lab.config import BOOKKEEPING, Job
from unlearn_lab.errors import UserError, first_line, notify
from unlearn_lab.store import write_json, write_text

FORMAT = 1
AXES = ("model", "data", "forget", "method", "seed")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One measurement."""

    phase: str
    epoch: int
    split: str | None = None
    layer: str | None = None
    against: str | None = None
    repeat: int | None = None
    metric: str
    value: float
    stderr: float = math.nan
    health: str | None = None
    n_beta: float = math.nan
    dof: int | None = None


_TYPES = dict.fromkeys([*AXES, *(field.name for field in fields(Row))], "str") | {
    **dict.fromkeys(["value", "stderr", "n_beta"], "float64"),
    **dict.fromkeys(["seed", "epoch"], "int64"),
    **dict.fromkeys(["repeat", "dof"], "Int64"),
}


class JobFolder:
    """Is rewritten whole after each epoch, so it is always readable, and says how far the job has come."""

    def __init__(self, job: Job, command: str) -> None:
        self.job, self.path = job, job.folder
        self.rows: list[Row] = []
        self.record: dict[str, Any] = {
            "format": FORMAT,
            "status": "unfinished",
            "command": command,
            "choices": job.choices,
            "overrides": job.overrides,
            "settings": job.settings(),
        }
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "error.log").unlink(missing_ok=True)
        write_text(self.path / "config.yaml", OmegaConf.to_yaml(job.settings()))
        self.save()

    def save(self, **facts: Any) -> None:
        self.record |= facts
        table = pd.DataFrame([self.job.identity | asdict(row) for row in self.rows], columns=list(_TYPES))
        write_text(self.path / "results.csv", table.astype({"repeat": "Int64", "dof": "Int64"}).to_csv(index=False))
        write_json(self.path / "job.json", self.record)


def load_results(folder: str | PathLike[str]) -> pd.DataFrame:
    """All jobs at or below `folder`, one measurement a row.

    Beside the columns of results.csv there are `job`, `status`, `model.pretrained`, and one for each setting that was
    overridden or that differs between the jobs. A job that several sweeps share appears once.
    """
    found = sorted(path.parent for path in Path(folder).expanduser().rglob("job.json"))
    if not found:
        raise UserError(f"There are no results in {folder}. Give a run's output_dir, or a folder below its runs/.")
    return read_jobs(found)


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "job.json").read_text(encoding="utf-8"))
        newer = record["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {folder / 'job.json'}: {first_line(error)}. Run that job again.") from None
    if newer:
        raise UserError(f"{folder} has format {record['format']}, from a later release. Upgrade unlearn_lab.")
    return record


def read_jobs(folders: Iterable[Path]) -> pd.DataFrame:
    tables: dict[str, pd.DataFrame] = {}
    records: dict[str, dict[str, Any]] = {}
    for folder in folders:
        record, table, name = read_record(folder), _read_table(folder / "results.csv"), folder.resolve().name
        if any(other.rpartition("/")[2] == name and table.equals(tables[other]) for other in tables):
            continue
        if name in tables:
            notify(f"Two jobs are named {name} and have different results: one is unfinished, or an input has changed.")
            name = folder.as_posix()
        if record["status"] not in ("finished", "diverged"):
            notify(f"The job {name} is {record['status']}, so its results are incomplete.")
        tables[name], records[name] = table, record
    settings = _telling_settings(list(records.values()))
    named = [
        table.assign(job=name, status=records[name]["status"], **values)
        for (name, table), values in zip(tables.items(), settings, strict=True)
    ]
    return pd.concat(named, ignore_index=True)


def _read_table(path: Path) -> pd.DataFrame:
    try:
        options = {"keep_default_na": False, "na_values": [""], "float_precision": "round_trip"}
        return pd.read_csv(path, dtype=_TYPES, **options)[list(_TYPES)]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Run that job again.") from None


def _telling_settings(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    flat = [
        {key: json.dumps(value) if isinstance(value, list) else value for key, value in settings.items()}
        for settings in (record["choices"] | flatten(record["settings"]) for record in records)
    ]
    overridden = {key_of(override) for record in records for override in record["overrides"]} | {"model.pretrained"}
    keys = [
        key
        for key in dict.fromkeys(key for settings in flat for key in settings)
        if key not in AXES and key.partition(".")[0] not in BOOKKEEPING
        if key in overridden or len({settings.get(key) for settings in flat}) > 1
    ]
    return [{key: settings.get(key) for key in keys} for settings in flat]
