"""The `store` command: what the store holds, and pruning it."""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from rich.filesize import decimal

from unlearn_lab import terminal
from unlearn_lab.config.additions import without_additions
from unlearn_lab.errors import UserError
from unlearn_lab.results.load import walk
from unlearn_lab.results.record import CALIBRATION_RECORD, ENDED, JOB_LOCK, RECORD, read_record
from unlearn_lab.store.entries import is_entry_name, own_files
from unlearn_lab.store.files import is_locked
from unlearn_lab.store.prune import UNCLAIMED, Item, Reader, Spare, delete, items_of, spare_files
from unlearn_lab.store.sweep_marks import sweep_ids


def main(options: Namespace) -> int:
    store = options.output_dir / "store"
    if not store.is_dir():
        raise UserError(f"There is no store in {options.output_dir}. Give a run's output_dir.")
    readers, sweeps = _survey(options.output_dir)
    if options.action == "list":
        _list(items_of(store, list(readers.values())))
        return 0
    if running := [folder.name for folder in readers if is_locked(folder / JOB_LOCK)]:
        raise UserError(f"The job {running[0]} is running. Prune when it has ended.")
    spare = list(spare_files(store, list(readers.values()), sweeps))
    kept = [] if options.unclaimed else [one for one in spare if one.why == UNCLAIMED]
    _prune(store, [one for one in spare if options.unclaimed or one.why != UNCLAIMED], options.yes)
    if kept:
        size = _size([file for one in kept for file in one.files])
        terminal.say(
            f"Kept {size} in entries that no job in {options.output_dir} lists, since their jobs may have been moved "
            "or may not have ended. They can give away the rows that they were made from. --unclaimed deletes them."
        )
    if pending := [folder for folder, reader in readers.items() if not reader.ended]:
        terminal.say(
            f"Half-trained stages stay while a job has not ended (such as the job in {pending[0]}). "
            "Finish those jobs, or delete their folders, to free more."
        )
    if unknown := [path for path in store.glob("*/*") if is_entry_name(path) and not own_files(path)]:
        terminal.say(f"Kept {len(unknown)} folders with no entry.json, such as {unknown[0]}. Delete those by hand.")
    return 0


def _survey(output_dir: Path) -> tuple[dict[Path, Reader], set[str]]:
    """Find the jobs and calibrations anywhere below `output_dir`, by folder, and the ids of the sweeps there."""
    readers, sweeps = {}, set()
    for top in sorted(path for path in output_dir.iterdir() if path.name not in ("store", "wandb")):
        for folder, files in walk(top):
            sweeps.update(sweep_ids(files))
            for name in {RECORD, CALIBRATION_RECORD}.intersection(files):
                record = read_record(folder, name)
                settings = without_additions(record["settings"])
                readers[folder] = Reader(record.get("store", ()), settings, record["status"] in ENDED)
    return readers, sweeps


def _list(items: list[Item]) -> None:
    groups = _grouped(items)
    columns = {
        "entry": [*groups],
        "checkpoints": [str(len(alike[0].checkpoints) or "") for alike in groups.values()],
        "jobs": [str(len(alike[0].readers)) if alike[0].checkpoints else "" for alike in groups.values()],
        "size": [_size([file for item in alike for file in item.files]) for alike in groups.values()],
    }
    terminal.table(columns, [f"In all: {_size([file for item in items for file in item.files])}."])


def _prune(store: Path, spare: list[Spare], confirmed: bool) -> None:
    if not spare:
        terminal.say("There is nothing to prune.")
        return
    files = {one.item.name: one.files for one in spare}
    lines = [
        (name, why, _size([file for item in alike for file in files[item.name]]))
        for why in dict.fromkeys(one.why for one in spare)
        for name, alike in _grouped([one.item for one in spare if one.why == why]).items()
    ]
    columns = {header: [line[at] for line in lines] for at, header in enumerate(("entry", "why it can go", "size"))}
    terminal.table(columns, ["A new measurement skips a pruned epoch, unless its phase is trained again."])
    total = _size([file for one in spare for file in one.files])
    if confirmed:
        delete(store, spare)
    terminal.say(f"Freed {total}." if confirmed else f"Nothing was deleted. Add --yes to free {total}.")


def _grouped(items: list[Item]) -> dict[str, list[Item]]:
    """Give each stage a line of its own, and each kind of measurement one line, since those are many and small."""
    kinds = defaultdict(list)
    for item in (item for item in items if not item.checkpoints):
        kinds[item.kind].append(item)
    stages = {item.name: [item] for item in items if item.checkpoints}
    return stages | {f"{kind} ({len(alike)})": alike for kind, alike in kinds.items()}


def _size(files: list[Path]) -> str:
    return decimal(sum(file.stat().st_size for file in files))
