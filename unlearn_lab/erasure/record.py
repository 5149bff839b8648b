"""The record of an erasure: writing it as JSON and as a page, reading it, and checking its hashes."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from unlearn_lab.erasure.files import PAGE, RECORD, hashes_of, outputs_in
from unlearn_lab.errors import UserError
from unlearn_lab.store.files import digest, file_digest, write_json, write_text

FORMAT = 1
UNMATCHED = "unmatched"  # the verdict of a request that has no rows, and had none before
Record = dict[str, Any]


def write_record(record: Record, folder: Path) -> Record:
    """Add the hashes of the folder's files to the record, and write it into the folder."""
    record = {"format": FORMAT, **record, "files": outputs_in(folder)}
    record["digest"] = digest(record)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    write_text(folder / PAGE, environment.get_template(PAGE).render(record, runs=runs_of))
    write_json(folder / RECORD, record := record | {"page": file_digest(folder / PAGE)})
    return record


def runs_of(numbers: Sequence[int]) -> str:
    """Write sorted numbers briefly, as in `3, 7 to 12`."""
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def read_record(folder: Path) -> Record | None:
    """Read the folder's record, or return None if it has none of ours."""
    if not (path := folder / RECORD).is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is damaged: it is not valid JSON. Restore it, or move it away.") from None
    if not (isinstance(record, dict) and {"format", "requests"} <= record.keys()):
        return None
    if record["format"] != FORMAT:
        raise UserError(f"{path} has the format {record['format']}, and this release reads {FORMAT}. Upgrade it.")
    return record


def is_intact(record: Record) -> bool:
    return record.get("digest") == digest({key: own for key, own in record.items() if key not in ("digest", "page")})


def faults_in(folder: Path, record: Record) -> list[str]:
    """List how the folder differs from what its record says."""
    if not is_intact(record):
        return [f"{RECORD} has been edited"]
    now, then = outputs_in(folder), record["files"] | {PAGE: record.get("page")}
    changed = sorted(name for name in now | then if now.get(name) != then.get(name))
    return [f"{n} {'is missing' if n not in now else 'has changed' if n in then else 'was added'}" for n in changed]


def state_of(described: Record) -> str | None:
    """Say whether an input is still as the record has it, or return None if it is not at its place."""
    if not (path := Path(described["path"])).exists():
        return None
    same = hashes_of(path) == described.get("files") if path.is_dir() else file_digest(path) == described.get("sha256")
    return "unchanged" if same else "changed"
