"""The record of which jobs a command has started and ended. It is kept in files, to survive a killed process."""

import json
import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from unlearn_lab.results.record import Outcome
from unlearn_lab.store.files import digest, write_json

KILLED = "{}, as the system does when memory runs out. The same command goes on from the job's last save."


@dataclass(frozen=True)
class Journal:
    """One command's journal, in a temporary `folder`. `command` is the id under which its jobs use the store."""

    folder: Path
    command: str = field(default_factory=lambda: uuid.uuid4().hex)

    def start(self, job: Path) -> None:
        write_json(self._file(job, "running"), {"job": str(job), "process": os.getpid()})

    def end(self, job: Path, outcomes: list[Outcome]) -> None:
        write_json(self._file(job, "ended"), [vars(one) | {"folder": str(one.folder)} for one in outcomes])
        self._file(job, "running").unlink(missing_ok=True)

    def outcomes(self, job: Path) -> list[Outcome] | None:
        """Return what the job's work returned, or None if the job has not ended."""
        if not (file := self._file(job, "ended")).exists():
            return None
        return [Outcome(**one | {"folder": Path(one["folder"])}) for one in json.loads(file.read_bytes())]

    def take_running(self, process: int | None = None) -> list[Path]:
        """Remove and return the folders of the jobs that started and never ended, in `process` if it is given."""
        jobs = []
        for file in self.folder.glob("*.running"):
            started = json.loads(file.read_bytes())
            if process in (None, started["process"]):
                jobs.append(Path(started["job"]))
                file.unlink()
        return sorted(jobs)

    def _file(self, job: Path, state: str) -> Path:
        return self.folder / f"{digest(str(job))[:24]}.{state}"
