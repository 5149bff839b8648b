"""Writing a job's folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pandas as pd
from filelock import Timeout
from omegaconf import OmegaConf

from unlearn_lab.config import Job
from unlearn_lab.errors import UserError, notify, writing
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.load import CUT_SHORT, stored_job
from unlearn_lab.results.record import ENDED, FORMAT, JOB_LOCK, KEYS, RECORD, read_record
from unlearn_lab.results.revisions import REVISIONS
from unlearn_lab.results.rows import read_rows, write_rows
from unlearn_lab.results.table import COLUMNS, Measurement, table_of
from unlearn_lab.store.files import locked, write_json, write_text


class JobFolder:
    """A job's files. They are rewritten after each epoch, so they are always readable and say how far the job is.

    Rerunning a finished job leaves its results in place until a value changes.
    """

    @classmethod
    def reserve(cls, job: Job) -> None:
        """List a new job as unfinished, so that it is not missed if it never starts."""
        if not (job.folder / RECORD).exists():
            with _holding(job):
                if not (job.folder / RECORD).exists():
                    cls(job, "")

    @classmethod
    @contextmanager
    def open(cls, job: Job, command: str) -> Iterator["JobFolder"]:
        with _holding(job):
            yield cls(job, command)

    @staticmethod
    def mark_failed(job: Job, error: str) -> None:
        """Mark an unfinished job as failed, since its own process could not. An earlier run's results stay."""
        with suppress(Timeout), locked(job.folder / JOB_LOCK):  # if the lock is held, the job still runs somewhere
            if (record := read_record(job.folder))["status"] == "unfinished":
                write_json(job.folder / RECORD, record | {"status": "failed", "error": error})

    def __init__(self, job: Job, command: str) -> None:
        self.job, self.path = job, job.folder
        self.measurements: list[Measurement] = []
        self.record: dict[str, Any] = {
            "format": FORMAT,
            "keys": KEYS,
            "status": "unfinished",
            "command": command,
            "revisions": REVISIONS,
            "choices": job.choices,
            "overrides": job.overrides,
            "config_dir": job.config_dir,
            "settings": job.settings(),
        }
        self._text, self._standing = self._csv([]), ""
        with suppress(UserError):  # there is no earlier run, or none that can be read
            self._take_over()
        (self.path / "error.log").unlink(missing_ok=True)
        write_text(self.path / "config.yaml", OmegaConf.to_yaml(job.settings()))
        self.save()

    def add(self, measurements: Sequence[Measurement]) -> None:
        self.measurements += measurements
        self._text += self._csv(measurements).partition("\n")[2]

    def save(self, **facts: Any) -> None:
        self.record |= facts | {"rows": len(self.measurements)}
        if self.record["status"] not in ENDED and self._standing.startswith(self._text):
            return
        self._standing = ""
        # The order matters: a crash between the two writes must never leave partial results marked as ended.
        files = [("results.csv", self._text), (RECORD, json.dumps(self.record, indent=1))]
        for name, content in files if self.record["status"] in ENDED else reversed(files):
            write_text(self.path / name, content)

    def save_rows(self, rows: pd.DataFrame) -> None:
        """Write the per-row values. If they differ from an earlier run's, that run's results are replaced too."""
        with suppress(UserError):
            if (earlier := read_rows(self.path)) is not None and not earlier.value.equals(rows.value):
                self._standing = ""
        write_rows(self.path, rows)
        self.save()

    def _csv(self, measurements: Sequence[Measurement]) -> str:
        return spreadsheet.to_csv(table_of(measurements).assign(**self.job.identity)[COLUMNS])

    def _take_over(self) -> None:
        earlier = stored_job(self.path).record
        if earlier["status"] == CUT_SHORT:
            notify(f"{self.path / 'results.csv'} was cut short. It is rebuilt from the store now.")
        elif earlier["status"] in ENDED:
            self._standing = (self.path / "results.csv").read_bytes().decode(errors="replace")


@contextmanager
def _holding(job: Job) -> Iterator[None]:
    with ExitStack() as held:
        with writing(f"to output_dir={job.output_dir}", "Give another folder."):
            held.enter_context(locked(job.folder / JOB_LOCK, f"another command, which is running {job.name}"))
        yield
