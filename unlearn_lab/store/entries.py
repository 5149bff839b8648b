"""The store's entries: each is the files of one step, in a folder that is named by the step's key."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from filelock import Timeout

from unlearn_lab import terminal
from unlearn_lab.errors import UserError, writing
from unlearn_lab.migration import unrecorded
from unlearn_lab.store.code import Code
from unlearn_lab.store.differences import near_match
from unlearn_lab.store.files import digest, file_digest, follow_umask, locked, write_json

FORMAT, RECORD = 2, "entry.json"
STAGES = ("pretrain", "finetune", "retrain", "helper", "unlearn", "relearn", "given")  # the kinds with checkpoints
KINDS = {*STAGES, "recovery", "attempt", "evaluation", "llc", "features", "influence", "row_loss", "selection"}
KINDS |= {"architecture"}
_DISCARDED = "discarded.json"  # the name of an entry's record while its files are being deleted
_SCRATCH = ("resume", ".tmp")  # name prefixes of resume states, and of safetensors' half-written files
TIMING = "timing.json"  # how long a stage took. It differs from run to run, so it is not among the files in any key.

Compute = Callable[[Path], None]  # writes a step's files into the folder that it is given


class Busy(Exception):
    """Another job is computing the step."""


@dataclass(frozen=True, eq=False)
class Step:
    """A step is work that writes files into a folder of the store.

    Its key is its `kind`, `name`, `version`, `settings` and `parents`, and any `code` of the user's. Raise the version
    when the same settings would give other numbers.

    A step without `compute` is a training stage: asking the store for it never starts training. If a step `resumes`,
    its folder keeps whatever an interrupted try left there.
    """

    kind: str
    name: str
    version: int
    settings: Mapping[str, Any]
    compute: Compute | None = None
    parents: Mapping[str, "Step"] = field(default_factory=dict)
    code: Code = field(default_factory=Code)
    resumes: bool = False


@dataclass(frozen=True)
class Entry:
    folder: Path
    files: dict[str, str]  # name -> SHA-256; a pruned file keeps its hash
    command: str

    def file(self, name: str) -> Path:
        """Return the path of one of the entry's files, after checking that its hash is unchanged."""
        path = self.folder / name
        if not path.is_file() or file_digest(path) != self.files[name]:
            raise damaged(self.folder, name)
        return path

    def discard_weights(self) -> None:
        for name in self.files:
            if name.endswith(".safetensors") and (self.folder / name).exists():
                (self.folder / name).unlink(missing_ok=True)

    def json(self, name: str) -> Any:
        return json.loads(self.file(name).read_text(encoding="utf-8"))


class Store:
    """One job's view of the store. Steps of the kinds in `recompute` are computed again, once in each command.

    In a store that needs it, `earlier` is given a step and its parents' entries, and finds the step among
    an earlier release's entries.
    """

    def __init__(self, root: Path, command: str, recompute: Collection[str] = ()) -> None:
        self.root, self.command, self.recompute = root, command, recompute
        self.earlier: Any = None
        self.used: dict[str, bool] = {}  # "kind/key" -> whether this job computed it
        self.raised: list[str] = []  # the name and version of each used step whose version has ever been raised
        self._found: WeakKeyDictionary[Step, tuple[str, Entry]] = WeakKeyDictionary()
        self._explained: set[tuple[str, ...]] = set()

    def look_up(self, step: Step) -> tuple[str, Entry | None]:
        """Return the step's key, and its entry if the store has one."""
        if step in self._found:
            return self._found[step]
        # The key covers the parents' file hashes, since training again on a GPU gives other weights under the same key.
        found = {name: self.look_up(parent) for name, parent in step.parents.items()}
        parents = {name: [key, entry and entry.files] for name, (key, entry) in found.items()}
        key = digest([FORMAT, step.kind, _identity(step), parents])[:32]
        entries, folder = {name: entry for name, (_, entry) in found.items()}, self.root / step.kind / key
        if all(entries.values()):
            entry = read_entry(folder) if (folder / RECORD).exists() else self.earlier and self.earlier(step, entries)
            if entry and (entry.command == self.command or step.kind not in self.recompute):
                self._found[step] = key, entry
        return self._found.get(step, (key, None))

    def name(self, step: Step) -> str:
        key, entry = self.look_up(step)
        return f"{step.kind}/{entry.folder.name if entry else key}"

    def has(self, step: Step) -> bool:
        return self._find(step) is not None

    def get(self, step: Step, compute: Compute | None = None, wait: bool = True) -> Entry:
        """Return the step's entry. If the store lacks it, compute it now, with `compute` or the step's own function.

        If another job is computing it, wait for that job, or without `wait` raise `Busy`.
        """
        for parent in step.parents.values():
            self.get(parent)
        name = self.name(step)
        if (entry := self._find(step)) is None:
            if (compute := compute or step.compute) is None:
                raise RuntimeError(f"The stage {name} is read before the pipeline has trained it.")
            with ExitStack() as held:
                with writing(f"{name} into the store {self.root}", "Copy the store to a place that you can write to."):
                    holder = f"another job, which is computing {name}" if wait else None
                    try:
                        held.enter_context(locked(self.root / f"{name}.lock", holder))
                    except Timeout:
                        raise Busy(name) from None
                if (entry := self._find(step)) is None:
                    entry = self._compute(step, compute, self.root / name)
                    self._found[step], self.used[name] = (entry.folder.name, entry), True
        if step.version > 1:
            self.raised[:] = sorted({*self.raised, f"{step.name} {step.version}"})
        self.used.setdefault(name, False)
        return entry

    def tally(self, *kinds: str) -> tuple[int, int]:
        """Count the steps of these kinds that the job computed, and those that it found in the store."""
        counts = Counter(computed for name, computed in self.used.items() if name.partition("/")[0] in kinds)
        return counts[True], counts[False]

    def why_again(self, step: Step) -> str | None:
        """Explain why a step must be computed, by how it differs from a near match that another command stored.

        The result is None if there is no near match, if a parent is new too, or if the job has already given this
        reason.
        """
        parents = map(self._find, step.parents.values())
        if step.kind in self.recompute or any(not p or p.command == self.command for p in parents) or self.has(step):
            return None
        key, differences = near_match(self.root / step.kind, self.command, self._description(step)) or ("", {})
        if not differences or (reason := (step.kind, *differences)) in self._explained:
            return None
        self._explained.add(reason)
        what = "; ".join(differences.values())
        return f"{step.kind} is computed again, since it differs from the stored {step.kind}/{key} in {what}"

    def _description(self, step: Step) -> dict[str, Any]:
        return _identity(step) | {"parents": {name: self.name(p) for name, p in step.parents.items()}}

    def _find(self, step: Step) -> Entry | None:
        return self.look_up(step)[1]

    def _compute(self, step: Step, compute: Compute, folder: Path) -> Entry:
        if why := self.why_again(step):
            terminal.say(f"  {why}")
        partial = folder.with_suffix(".partial")
        if not step.resumes:
            shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(exist_ok=True)
        record = {"format": FORMAT, **self._description(step), "files": {}, "command": self.command}
        try:
            write_json(partial / RECORD, record)  # by this, pruning knows the folder if the job is killed
            compute(partial)
        except BaseException:
            if not step.resumes:
                shutil.rmtree(partial, ignore_errors=True)
            raise
        follow_umask(partial)
        kept = (path for path in sorted(partial.iterdir()) if not path.name.startswith((*_SCRATCH, RECORD, TIMING)))
        files = {path.name: file_digest(path) for path in kept}
        scratch = [path.name for path in partial.iterdir() if path.name.startswith(_SCRATCH)]
        write_json(partial / RECORD, record | {"files": files} | ({"scratch": scratch} if scratch else {}))
        discard(folder)
        if folder.exists():  # it holds a file of the user's
            for name in sorted((path.name for path in partial.iterdir()), key=RECORD.__eq__):
                (partial / name).replace(folder / name)
            partial.rmdir()
        else:
            partial.rename(folder)
        # The resume files are deleted only after the entry is in place, so that a crash always leaves one of the two.
        for name in scratch:
            (folder / name).unlink()
        return Entry(folder, files, self.command)


def _identity(step: Step) -> dict[str, Any]:
    return {"name": step.name, "version": step.version, "code": step.code.digests, "settings": dict(step.settings)}


def is_entry_name(folder: Path) -> bool:
    return folder.parent.name in KINDS and bool(re.fullmatch(r"[0-9a-f]{24,32}(\.partial|\.replaced)?", folder.name))


def own_files(folder: Path) -> list[Path]:
    """List the files that the store wrote into this folder, with its record last. A user's own folder has none."""
    if not is_entry_name(folder):
        return []
    for name in (RECORD, _DISCARDED):
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((folder / name).read_bytes())
            listed = {*record["files"], *record.get("scratch", ()), TIMING, RECORD, _DISCARDED}
            found = (path for path in folder.iterdir() if path.name in listed or folder.suffix == ".partial")
            return sorted(found, key=lambda path: path.name == name)
    return unrecorded.half_trained(folder)


def discard(folder: Path) -> None:
    """Delete an entry's own files, and its folder if that leaves it empty. This needs no free space."""
    if own_files(folder):
        with suppress(OSError):  # renamed first, so that a crash leaves no damaged entry; a full disk may refuse that
            (folder / RECORD).rename(folder / _DISCARDED)
    for path in own_files(folder):
        path.unlink()
    with suppress(OSError):
        folder.rmdir()


def read_entry(folder: Path) -> Entry:
    try:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        return Entry(folder, record["files"], record["command"])
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(folder, RECORD) from None


def damaged(folder: Path, name: str) -> UserError:
    return UserError(f"The store's entry {folder} is damaged ({name}). Delete that folder to compute it again.")


@lru_cache(maxsize=1)
def has_earlier_entries(root: Path, _command: str) -> bool:
    """Tell whether the store has entries of format 1, whose keys are shorter."""
    return any(root.glob(f"[a-z]*/{'?' * 24}"))
