"""Finds the store's checkpoints that no job needs, and deletes them. Deleting works even on a full disk."""

import json
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unlearn_lab.errors import UserError
from unlearn_lab.store.files import is_locked, write_json
from unlearn_lab.store.uses import STAGES, forget_uses, sweeps_by_stage

UNUSED, EARLIER, UNCLAIMED = "no job uses it", "earlier epochs, measured", "its jobs are not in this folder"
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
    """An item is one folder of the store: an entry, or a stage that was stopped halfway."""

    folder: Path
    readers: list[Reader]

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.folder.name}"

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.iterdir())

    @property
    def checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("epoch-*.safetensors"), key=lambda path: int(path.stem.partition("-")[2]))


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
    folders = filter(Path.is_dir, sorted(store.glob("[!.]*/*")))
    return [Item(folder, by_entry.get(f"{folder.parent.name}/{folder.name}", [])) for folder in folders]


def spare_files(store: Path, readers: Sequence[Reader], sweeps: Collection[str]) -> Iterator[Spare]:
    """Yield the files that could be deleted, and why.

    `sweeps` holds the ids of the sweeps in whose folders the `readers` were found. A stage that no reader uses is
    `UNUSED` only if every sweep that has used it is among those. Otherwise its jobs may have been moved, and it is
    `UNCLAIMED`. Nothing is yielded that an unfinished job may still need.
    """
    used_by, pending = sweeps_by_stage(store), [reader for reader in readers if not reader.ended]
    for item in items_of(store, readers):
        if item.readers:
            needed = any(job.may_share(item.kind, reader) for job in pending for reader in item.readers)
            if len(item.checkpoints) > 1 and not needed:
                yield Spare(item, EARLIER, item.checkpoints[:-1])
        elif not pending and (item.kind in STAGES or item.folder.suffix):
            ids = used_by.get(f"{item.kind}/{item.folder.stem}")
            left_over = item.kind not in STAGES or item.folder.suffix == ".replaced"
            # A finished job keeps its record during a rerun, so only resume files show that a rerun was interrupted.
            given_up = readers and ids and ids.issubset(sweeps) and not any(item.folder.glob("resume*"))
            yield Spare(item, UNUSED if left_over or given_up else UNCLAIMED, item.files)


def delete(store: Path, spare: Spare) -> None:
    folder = spare.item.folder
    if is_locked(folder.with_suffix(".lock")):
        raise UserError(f"A job is computing {folder}. Prune when it has ended.")
    for file in spare.files if spare.why == EARLIER else spare.item.checkpoints[:-1]:
        file.unlink()
    if spare.why == EARLIER:
        with suppress(OSError):  # only other readers of format 1 need the list: we take a missing epoch as pruned
            record = json.loads((folder / "entry.json").read_bytes())
            gone = [name for name in record["files"] if not (folder / name).exists()]
            write_json(folder / "entry.json", record | {"pruned": gone})
        return
    with suppress(OSError):  # renamed first, so that a crash leaves no damaged entry; a full disk may refuse that
        folder = folder.rename(folder.with_suffix(".replaced"))
    shutil.rmtree(folder)
    if not folder.with_suffix("").exists():
        forget_uses(store, f"{spare.item.kind}/{folder.stem}")
