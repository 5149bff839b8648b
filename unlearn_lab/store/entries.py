"""The store's entries: each is the files of one step, in a folder that is named by the step's key."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from unlearn_lab import terminal
from unlearn_lab.errors import UserError
from unlearn_lab.store.files import digest, file_digest, follow_umask, locked, write_json
from unlearn_lab.store.near import near_match

FORMAT, RECORD = 1, "entry.json"
STAGES = ("pretrain", "finetune", "retrain", "helper", "unlearn", "relearn", "given")  # the kinds with checkpoints
KINDS = {*STAGES, "recovery", "attempt", "evaluation", "llc", "features", "influence", "row_loss", "selection"}
KINDS |= {"architecture"}
_DISCARDED = "discarded.json"  # the name of an entry's record while its files are being deleted
_SCRATCH = ("resume", ".tmp")  # name prefixes of resume states, and of safetensors' half-written files
TIMING = "timing.json"  # how long a stage took. It differs from run to run, so it is not among the files in any key.

Compute = Callable[[Path], None]  # writes a step's files into the folder that it is given


@dataclass(frozen=True, eq=False)
class Step:
    """A step is work that writes files into a folder. Its `settings` and `parents` are all that may affect those files.

    A step without `compute` is a training stage: asking the store for it never starts training. If a step `resumes`,
    its folder keeps whatever an interrupted try left there. `stale` inspects a stored entry's files, and returns True
    to have the entry computed again under the same key.
    """

    kind: str
    settings: Mapping[str, Any]
    compute: Compute | None = None
    parents: Mapping[str, "Step"] = field(default_factory=dict)
    resumes: bool = False
    stale: Callable[["Entry"], bool] = lambda entry: False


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
            if name.endswith(".safetensors"):
                (self.folder / name).unlink(missing_ok=True)

    def json(self, name: str) -> Any:
        return json.loads(self.file(name).read_text(encoding="utf-8"))


class Store:
    """One job's view of the store. Steps of the kind `recompute` are computed again, once in each command.

    `corrections` names, for each kind of step, the fixed bugs that affect this job. The names enter those steps' keys.
    """

    def __init__(self, root: Path, command: str, recompute: str | None = None) -> None:
        self.root, self.command, self.recompute = root, command, recompute
        self.corrections: Mapping[str, list[str]] = {}
        self.used: dict[str, bool] = {}  # "kind/key" -> whether this job computed it
        self._found: WeakKeyDictionary[Step, Entry] = WeakKeyDictionary()
        self._explained: set[tuple[str, ...]] = set()

    def look_up(self, step: Step) -> tuple[str, Entry | None]:
        """Return the step's key, and its entry if the store has one."""
        if entry := self._found.get(step):
            return entry.folder.name, entry
        # The key covers the parents' file hashes, since training again on a GPU gives other weights under the same key.
        found = {name: self.look_up(parent) for name, parent in step.parents.items()}
        parents = {name: [key, entry and entry.files] for name, (key, entry) in found.items()}
        key = digest([FORMAT, step.kind, self._settings(step), parents])[:24]
        if all(entry for _, entry in found.values()) and ((folder := self.root / step.kind / key) / RECORD).exists():
            entry = read_entry(folder)
            if entry.command == self.command or not (step.kind == self.recompute or step.stale(entry)):
                self._found[step] = entry
        return key, self._found.get(step)

    def name(self, step: Step) -> str:
        return f"{step.kind}/{self.look_up(step)[0]}"

    def has(self, step: Step) -> bool:
        return self._find(step) is not None

    def get(self, step: Step, compute: Compute | None = None) -> Entry:
        """Return the step's entry. If the store lacks it, compute it now, with `compute` or the step's own function."""
        for parent in step.parents.values():
            self.get(parent)
        name = self.name(step)
        if (entry := self._find(step)) is None:
            if (compute := compute or step.compute) is None:
                raise RuntimeError(f"The stage {name} is read before the pipeline has trained it.")
            with locked(self.root / f"{name}.lock", f"another job, which is computing {name}"):
                if (entry := self._find(step)) is None:
                    entry = self._found[step] = self._compute(step, compute, self.root / name)
                    self.used[name] = True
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
        if step.kind == self.recompute or any(not p or p.command == self.command for p in parents) or self.has(step):
            return None
        key, differences = near_match(self.root / step.kind, self.command, self._description(step)) or ("", {})
        if not differences or (reason := (step.kind, *differences)) in self._explained:
            return None
        self._explained.add(reason)
        what = "; ".join(differences.values())
        return f"{step.kind} is computed again, since it differs from the stored {step.kind}/{key} in {what}"

    def _settings(self, step: Step) -> dict[str, Any]:
        corrections = self.corrections.get(step.kind)
        return {**step.settings, "corrections": corrections} if corrections else dict(step.settings)

    def _description(self, step: Step) -> dict[str, Any]:
        return {"settings": self._settings(step), "parents": {name: self.name(p) for name, p in step.parents.items()}}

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


def is_entry_name(folder: Path) -> bool:
    return folder.parent.name in KINDS and bool(re.fullmatch(r"[0-9a-f]{24}(\.partial|\.replaced)?", folder.name))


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
    # An earlier release wrote no record into a half-trained stage, whose resume file has its own hash in its name.
    resumes = any(path.stem.endswith(file_digest(path)[:16]) for path in folder.glob("resume-*.pt"))
    return sorted(folder.iterdir()) if resumes and folder.suffix == ".partial" else []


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
