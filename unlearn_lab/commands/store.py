"""The `store` command: what the store holds, and pruning its checkpoints."""

import shutil
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from unlearn_lab import terminal
from unlearn_lab.errors import UserError
from unlearn_lab.results import ENDED, JOB_LOCK, read_record
from unlearn_lab.store import prune_files


@dataclass(frozen=True)
class Item:
    """An entry, or a stage that was stopped halfway."""

    folder: Path
    users: list[str]  # the status of each job that has read it

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.iterdir())

    @property
    def checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("epoch-*.safetensors"), key=lambda path: int(path.stem.partition("-")[2]))


def main(options: Namespace) -> int:
    root = options.output_dir / "store"
    if not root.is_dir():
        raise UserError(f"There is no store in {options.output_dir}. Give a run's output_dir.")
    jobs = sorted(path.parent for path in options.output_dir.glob("runs/*/*/job.json"))
    records = [read_record(job) for job in jobs]
    for job, record in zip(jobs, records, strict=True) if options.action == "prune" else []:
        with ExitStack() as held:
            _lock(held, job / JOB_LOCK, f"The job {job.name} is running")
        if record["status"] == "unfinished":
            raise UserError(f"{job} is unfinished, and may need any checkpoint. Finish it, or delete that folder.")
    items = [
        Item(folder, [r["status"] for r in records if f"{folder.parent.name}/{folder.name}" in r.get("store", ())])
        for folder in sorted(root.glob("*/*"))
        if folder.is_dir()
    ]
    if options.action == "list":
        _list(items)
    else:
        _prune(items, all(record["status"] in ENDED for record in records), options.yes)
    return 0


def _list(items: list[Item]) -> None:
    """Stages one by one; measurements, which are many and small, by kind."""
    lines = [
        (item.name, str(len(item.checkpoints)), str(len(item.users)), item.files) for item in items if item.checkpoints
    ]
    small = [item for item in items if not item.checkpoints]
    for kind in dict.fromkeys(item.folder.parent for item in small):
        alike = [item for item in small if item.folder.parent == kind]
        lines.append((f"{kind.name} ({len(alike)})", "", "", [file for item in alike for file in item.files]))
    columns = {header: [str(line[i]) for line in lines] for i, header in enumerate(("entry", "checkpoints", "jobs"))}
    total = _size([file for item in items for file in item.files])
    terminal.table(columns | {"size": [_size(line[3]) for line in lines]}, [f"In all: {total}."])


def _prune(items: list[Item], all_ended: bool, delete: bool) -> None:
    """A stage's last checkpoint stays while any job has used it. Whatever a failed job may need stays whole."""
    spare: dict[Path, tuple[str, list[Path]]] = {}
    for item in items:
        if not item.users and all_ended and (item.checkpoints or item.folder.suffix):
            spare[item.folder] = "no job uses it", item.files
        elif item.users and set(item.users) <= set(ENDED) and len(item.checkpoints) > 1:
            spare[item.folder] = "earlier epochs, measured", item.checkpoints[:-1]
    if not spare:
        terminal.say("There is nothing to prune.")
        return
    total = _size([file for _, files in spare.values() for file in files])
    columns = {
        "entry": [f"{folder.parent.name}/{folder.name}" for folder in spare],
        "what would go": [why for why, _ in spare.values()],
        "size": [_size(files) for _, files in spare.values()],
    }
    terminal.table(columns, ["A new measurement of a pruned epoch needs its phase to be trained again."])
    if not delete:
        terminal.say(f"Nothing was deleted. Add --yes to free {total}.")
        return
    for folder, (_, files) in spare.items():
        with ExitStack() as held:
            _lock(held, folder.with_suffix(".lock"), f"A job is computing {folder}")
            if set(files) == set(folder.iterdir()):
                shutil.rmtree(folder.rename(folder.with_suffix(".replaced")))
            else:
                prune_files(folder, [file.name for file in files])
    terminal.say(f"Freed {total}.")


def _lock(held: ExitStack, path: Path, problem: str) -> None:
    try:
        held.enter_context(FileLock(path).acquire(timeout=0))
    except Timeout:
        raise UserError(f"{problem}. Prune when it has ended.") from None


def _size(files: list[Path]) -> str:
    return decimal(sum(file.stat().st_size for file in files))
