"""Finds the store's entries and checkpoints that no job needs, and deletes them. Deleting works even on a full disk."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unlearn_lab.errors import UserError
from unlearn_lab.store.entries import RECORD, STAGES, discard, own_files
from unlearn_lab.store.files import is_locked, write_json
from unlearn_lab.store.sweep_marks import forget_uses, sweeps_by_entry

UNUSED, EARLIER, UNCLAIMED = "no job uses it", "earlier epochs, measured", "its jobs are not in this folder"
_CHECKPOINT = re.compile(r"epoch-(\d+)\.safetensors")
# The settings in which two jobs must agree to share a stage of each kind, beside the seed.
_SHARED_BY = {
    "pretrain": ("pretrain",),
    **dict.fromkeys(("finetune", "retrain", "helper"), ("finetune",)),
    "unlearn": ("finetune", "unlearn", "method"),
    "relearn": ("finetune", "relearn"),
}


@dataclass(frozen=True)
class Reader:
    """A reader is a job or a calibration, with the names ("kind/key") of the entries that it has read so far."""

    entries: Collection[str]
    settings: dict[str, Any]
    ended: bool

    def may_share(self, kind: str, other: "Reader") -> bool:
        return all(self.settings[key] == other.settings[key] for key in ("seed", *_SHARED_BY.get(kind, ())))


@dataclass(frozen=True)
class Item:
    """An item is one folder of the store: an entry, or a step that was stopped halfway. `files` are the store's own."""

    folder: Path
    files: list[Path]
    readers: list[Reader]

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.folder.name}"

    @property
    def checkpoints(self) -> list[Path]:
        epochs = {int(found[1]): path for path in self.files if (found := _CHECKPOINT.fullmatch(path.name))}
        return [epochs[epoch] for epoch in sorted(epochs)]


@dataclass(frozen=True)
class Spare:
    item: Item
    why: str
    files: list[Path]


def items_of(store: Path, readers: Sequence[Reader]) -> list[Item]:
    by_entry: dict[str, list[Reader]] = {}
    for reader in readers:
        for name in reader.entries:
            by_entry.setdefault(name, []).append(reader)
    own = {folder: own_files(folder) for folder in sorted(store.glob("*/*")) if folder.is_dir()}
    return [Item(one, files, by_entry.get(f"{one.parent.name}/{one.name}", [])) for one, files in own.items() if files]


def spare_files(store: Path, readers: Sequence[Reader], sweeps: Collection[str]) -> Iterator[Spare]:
    """Yield the files that could be deleted, and why.

    `sweeps` holds the ids of the sweeps in whose folders the `readers` were found. An entry that no reader uses is
    `UNUSED` only if every sweep that has used it is among those. Otherwise its jobs may have been moved, and it is
    `UNCLAIMED`. So is any while a job has not ended, since that job may still need it. Its half-trained stage stays.
    """
    used_by, pending = sweeps_by_entry(store), [reader for reader in readers if not reader.ended]
    items, read = items_of(store, readers), {name for reader in readers for name in reader.entries}
    for item in items:
        needed = any(job.may_share(item.kind, reader) for job in pending for reader in item.readers)
        if item.readers and len(item.checkpoints) > 1 and not needed:
            yield Spare(item, EARLIER, item.checkpoints[:-1])

    def given_up(item: Item, unrecorded: bool) -> bool:
        ids = used_by.get(f"{item.kind}/{item.folder.stem}")
        # A finished job keeps its record during a rerun, so only resume files show that a rerun was interrupted.
        interrupted = item.folder.suffix == ".partial" and any(item.folder.glob("resume*"))
        return bool(readers) and not (interrupted or pending) and (ids.issubset(sweeps) if ids else unrecorded)

    unread = [item for item in items if not (item.readers or _original_of(item) in read)]
    unread = [item for item in unread if not (pending and item.folder.suffix == ".partial")]
    # Where no sweep is recorded for a measurement, it goes only if no stage points to a sweep that has been moved.
    all_here = all(given_up(item, False) for item in unread if item.kind in STAGES)
    for item in unread:
        unused = given_up(item, all_here and item.kind not in STAGES) or item.folder.suffix == ".replaced"
        yield Spare(item, UNUSED if unused else UNCLAIMED, item.files)


def _original_of(item: Item) -> str | None:
    """Name the original of a trial of `tune`. No job lists a trial, so it stays as long as its original does."""
    with suppress(OSError, ValueError, KeyError):
        if item.kind == "attempt":
            return json.loads((item.folder / RECORD).read_bytes())["parents"]["start"]
    return None


def delete(store: Path, spare: Sequence[Spare]) -> None:
    used_by = sweeps_by_entry(store)
    for one in spare:
        folder, name = one.item.folder, f"{one.item.kind}/{one.item.folder.stem}"
        if is_locked(folder.with_suffix(".lock")):
            raise UserError(f"A job is computing {folder}. Prune when it has ended.")
        if one.why == EARLIER:
            _delete_epochs(folder, one.files)
            continue
        discard(folder)
        if not (store / name / RECORD).exists():
            forget_uses(store, name, used_by.pop(name, ()))


def _delete_epochs(folder: Path, files: Sequence[Path]) -> None:
    for file in files:
        file.unlink()
    with suppress(OSError):  # only other readers of format 1 need the list: we take a missing epoch as pruned
        record = json.loads((folder / RECORD).read_bytes())
        gone = [name for name in record["files"] if not (folder / name).exists()]
        write_json(folder / RECORD, record | {"pruned": gone})
