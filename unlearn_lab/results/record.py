"""A job's record, job.json: its status, its settings, and where its checkpoints are."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unlearn_lab.config.additions import without_additions
from unlearn_lab.config.dotted import flatten
from unlearn_lab.config.job import BOOKKEEPING
from unlearn_lab.errors import UserError, first_line
from unlearn_lab.migration.jobs import upgrade_record

FORMAT, KEYS = 1, 2  # of the folder, and of the store whose keys it lists
RECORD, CALIBRATION_RECORD, JOB_LOCK = "job.json", "calibration.json", ".lock"
ENDED = ("finished", "diverged")  # the statuses of a job whose results are complete


@dataclass(frozen=True)
class Outcome:
    """How one command's run of a job ended. `wandb` says where its Weights & Biases run is."""

    folder: Path
    status: str
    error: str | None = None
    wandb: str | None = None

    @classmethod
    def read(cls, folder: Path, command: str, otherwise: str) -> "Outcome":
        """Read the outcome from the job's record, after its launcher failed.

        If this command did not end the job, the job counts as failed, with the cause `otherwise`.
        """
        record = read_record(folder)
        if record["command"] == command and record["status"] != "unfinished":
            return cls(folder, record["status"], record.get("error"))
        return cls(folder, "failed", otherwise)


def read_record(folder: Path, name: str = RECORD) -> dict[str, Any]:
    try:
        record = json.loads((folder / name).read_bytes())
        newer = record["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {folder / name}: {first_line(error)}. Run that job again.") from None
    if newer:
        raise UserError(f"{folder} has format {record['format']}, from a later release. Upgrade unlearn_lab.")
    if "keys" not in record:
        upgrade_record(record)
    return record | {"keys": KEYS}


def flat_settings(record: dict[str, Any], additions: bool = True) -> dict[str, Any]:
    """Return the config choices and the settings that affect a job's results, under their dotted names.

    `additions=False` leaves out the settings that were added after the first release and are at their defaults, so that
    a job of that release has the same settings as its rerun today.
    """
    settings = {key: value for key, value in record["settings"].items() if key not in BOOKKEEPING}
    flat = flatten(settings if additions else without_additions(settings))
    flat |= {group: choice for group, choice in record["choices"].items() if group not in BOOKKEEPING}
    return {key: as_cell(value) for key, value in flat.items()}


def as_cell(value: Any) -> Any:
    """Convert a setting's value for a table's cell: a list becomes JSON text."""
    return json.dumps(value) if isinstance(value, list) else value
