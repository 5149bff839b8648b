"""A job's folder: writing it, and reading many of them back as one table. docs/results.md gives the format."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import OmegaConf

from unlearn_lab import sheets
from unlearn_lab.compose import flatten, key_of
from unlearn_lab.config import BOOKKEEPING, Job
from unlearn_lab.errors import UserError, first_line, notify, writing
from unlearn_lab.store import locked, write_text

FORMAT = 1
AXES = ("model", "data", "forget", "method", "seed")
ENDED = ("finished", "diverged")
JOB_LOCK = ".lock"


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


@dataclass(frozen=True)
class Outcome:
    """How a command's try at a job ended. `mirror` says where its W&B run is."""

    folder: Path
    status: str
    error: str | None = None
    mirror: str | None = None

    @classmethod
    def read(cls, folder: Path, command: str, otherwise: str) -> "Outcome":
        """For a job whose launcher failed before it could report."""
        record = read_record(folder)
        if record["command"] == command and record["status"] != "unfinished":
            return cls(folder, record["status"], record.get("error"))
        return cls(folder, "failed", otherwise)


class JobFolder:
    """Is rewritten whole after each epoch, so it is always readable, and says how far the job has come.

    The results of a job that has ended stand for as long as a rerun only repeats them.
    """

    @classmethod
    def reserve(cls, job: Job) -> None:
        """List a new job as unfinished, so that it is not missed if it never starts."""
        if not (job.folder / "job.json").exists():
            with _holding(job):
                if not (job.folder / "job.json").exists():
                    cls(job, "")

    @classmethod
    @contextmanager
    def open(cls, job: Job, command: str) -> Iterator["JobFolder"]:
        with _holding(job):
            yield cls(job, command)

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
        self._standing = ""
        with suppress(UserError, OSError):
            if read_record(self.path)["status"] in ENDED:
                self._standing = (self.path / "results.csv").read_bytes().decode(errors="replace")
        (self.path / "error.log").unlink(missing_ok=True)
        write_text(self.path / "config.yaml", OmegaConf.to_yaml(job.settings()))
        self.save()

    def save(self, **facts: Any) -> None:
        self.record |= facts
        table = pd.DataFrame([self.job.identity | asdict(row) for row in self.rows], columns=list(_TYPES))
        text = sheets.to_csv(table.astype({"repeat": "Int64", "dof": "Int64"}))
        if self.record["status"] not in ENDED and self._standing.startswith(text):
            return
        self._standing = ""
        # In the order in which a stop between the two never leaves a part of the results marked as whole.
        files = [("results.csv", text), ("job.json", json.dumps(self.record, indent=1))]
        for name, content in files if self.record["status"] in ENDED else reversed(files):
            write_text(self.path / name, content)


def _holding(job: Job) -> Any:
    with writing(f"to output_dir={job.output_dir}", "Give another folder."):
        return locked(job.folder / JOB_LOCK, f"another command, which is running {job.name}")


def job_folders(folder: str | PathLike[str]) -> list[Path]:
    if found := sorted(path.parent for path in Path(folder).expanduser().rglob("job.json")):
        return found
    raise UserError(f"There are no results in {folder}. Give a run's output_dir, or a folder below its runs/.")


def load_results(folder: str | PathLike[str]) -> pd.DataFrame:
    """All jobs at or below `folder`, one measurement a row.

    Beside the columns of results.csv there are `job`, `status`, `model.pretrained`, and one for each setting that was
    overridden or that differs between the jobs. A job that several sweeps share appears once.
    """
    return read_jobs(job_folders(folder))


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "job.json").read_text(encoding="utf-8"))
        newer = record["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {folder / 'job.json'}: {first_line(error)}. Run that job again.") from None
    if newer:
        raise UserError(f"{folder} has format {record['format']}, from a later release. Upgrade unlearn_lab.")
    return record


@dataclass(frozen=True, eq=False)
class StoredJob:
    name: str
    folder: Path
    record: dict[str, Any]
    rows: pd.DataFrame


def stored_jobs(folders: Iterable[Path]) -> list[StoredJob]:
    """A job that several sweeps share comes once."""
    jobs: dict[str, StoredJob] = {}
    for folder in folders:
        record, name = read_record(folder), folder.resolve().name
        table = _read_table(folder / "results.csv", record["status"])
        if any(other.rpartition("/")[2] == name and table.equals(jobs[other].rows) for other in jobs):
            continue
        if name in jobs:
            notify(f"Two jobs are named {name} and have different results: one is unfinished, or an input has changed.")
            name = folder.as_posix()
        jobs[name] = StoredJob(name, folder, record, table)
    return list(jobs.values())


def read_jobs(folders: Iterable[Path]) -> pd.DataFrame:
    jobs = stored_jobs(folders)
    for job in jobs:
        if job.record["status"] not in ENDED:
            notify(f"The job {job.name} is {job.record['status']}, so its results are incomplete.")
    settings = _telling_settings([job.record for job in jobs])
    named = [
        job.rows.assign(job=job.name, status=job.record["status"], **values)
        for job, values in zip(jobs, settings, strict=True)
    ]
    return pd.concat(named, ignore_index=True)


def flat_settings(record: dict[str, Any]) -> dict[str, Any]:
    """The choices and the settings that bear on a job's results, under their dotted names."""
    return {
        key: json.dumps(value) if isinstance(value, list) else value
        for key, value in (flatten(record["settings"]) | record["choices"]).items()
        if key.partition(".")[0] not in BOOKKEEPING
    }


def _read_table(path: Path, status: str) -> pd.DataFrame:
    if status not in ENDED and not path.exists():
        return pd.DataFrame(columns=list(_TYPES)).astype(_TYPES)
    try:
        # Floats are read as text first: pandas' own parser can change their last digit.
        as_read = {name: "str" if kind == "float64" else kind for name, kind in _TYPES.items()}
        table = pd.read_csv(path, dtype=as_read, keep_default_na=False, na_values=[""])[list(_TYPES)]
        return table.astype({name: kind for name, kind in _TYPES.items() if kind == "float64"})
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Run that job again.") from None


def _telling_settings(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    flat = [flat_settings(record) for record in records]
    overridden = {key_of(override) for record in records for override in record["overrides"]} | {"model.pretrained"}
    keys = [
        key
        for key in dict.fromkeys(key for settings in flat for key in settings)
        if key not in AXES
        if key in overridden or len({settings.get(key) for settings in flat}) > 1
    ]
    return [{key: settings.get(key) for key in keys} for settings in flat]
