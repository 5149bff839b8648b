"""Finished work, kept under a key made from all that determines it. docs/store.md gives the format."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from unlearn_lab.errors import UserError, notify

FORMAT = 1
_SCRATCH = ("resume", ".tmp")  # the starts of the names of saved states, and of safetensors' half-written files


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True, eq=False)
class Step:
    """Work that writes files into a folder. `settings` and `parents` are all that may affect them.

    A step that `resumes` finds in that folder whatever an interrupted try left there.
    """

    kind: str
    settings: Mapping[str, Any]
    compute: Callable[[Path], None]
    parents: Mapping[str, "Step"] = field(default_factory=dict)
    resumes: bool = False


@dataclass(frozen=True)
class Entry:
    folder: Path
    files: dict[str, str]  # name -> SHA-256
    command: str
    pruned: Sequence[str] = ()  # files that were deleted on purpose; their hashes stay

    def file(self, name: str) -> Path:
        """The path of one of the entry's files, once it is seen to be as it was written."""
        path = self.folder / name
        if not path.is_file() or file_digest(path) != self.files[name]:
            raise damaged(self.folder, name)
        return path

    def json(self, name: str) -> Any:
        return json.loads(self.file(name).read_text(encoding="utf-8"))


class Store:
    """`recompute` names a kind of step that is computed again, once in the command whose id is `command`."""

    def __init__(self, root: Path, command: str, recompute: str | None = None) -> None:
        self.root, self.command, self.recompute = root, command, recompute
        self.used: dict[str, bool] = {}  # "kind/key" -> whether this job computed it

    def key(self, step: Step) -> str:
        # A parent counts by its files too: training again on a GPU gives other weights under the same key.
        parents = {name: [self.key(p), getattr(self._find(p), "files", None)] for name, p in step.parents.items()}
        return digest([FORMAT, step.kind, dict(step.settings), parents])[:24]

    def has(self, step: Step) -> bool:
        return self._find(step) is not None

    def get(self, step: Step) -> Entry:
        """The step's entry, computed now if no job has computed it."""
        for parent in step.parents.values():
            self.get(parent)
        name = f"{step.kind}/{self.key(step)}"
        if (entry := self._find(step)) is None:
            with locked(self.root / f"{name}.lock", f"another job, which is computing {name}"):
                if (entry := self._find(step)) is None:
                    entry = self._compute(step, self.root / name)
                    self.used[name] = True
        self.used.setdefault(name, False)
        return entry

    def tally(self, *kinds: str) -> tuple[int, int]:
        """How many steps of these kinds the job computed, and how many it found."""
        counts = Counter(computed for name, computed in self.used.items() if name.partition("/")[0] in kinds)
        return counts[True], counts[False]

    def _find(self, step: Step) -> Entry | None:
        folder = self.root / step.kind / self.key(step)
        if not folder.exists():
            return None
        entry = read_entry(folder)
        return None if step.kind == self.recompute and entry.command != self.command else entry

    def _compute(self, step: Step, folder: Path) -> Entry:
        partial, replaced = folder.with_suffix(".partial"), folder.with_suffix(".replaced")
        for left_over in (replaced,) if step.resumes else (replaced, partial):
            shutil.rmtree(left_over, ignore_errors=True)
        partial.mkdir(exist_ok=True)
        step.compute(partial)
        # What served to resume goes only once the entry stands, so that no moment is left without either.
        kept = (path for path in sorted(partial.iterdir()) if not path.name.startswith((*_SCRATCH, "entry.json")))
        files = {path.name: file_digest(path) for path in kept}
        record = {
            "format": FORMAT,
            "settings": dict(step.settings),
            "parents": {name: f"{parent.kind}/{self.key(parent)}" for name, parent in step.parents.items()},
            "files": files,
            "command": self.command,
        }
        write_json(partial / "entry.json", record)
        if folder.exists():
            folder.rename(replaced)
        partial.rename(folder)
        for path in folder.iterdir():
            if path.name.startswith(_SCRATCH):
                path.unlink()
        shutil.rmtree(replaced, ignore_errors=True)
        return Entry(folder, files, self.command)


def read_entry(folder: Path) -> Entry:
    try:
        record = json.loads((folder / "entry.json").read_text(encoding="utf-8"))
        return Entry(folder, record["files"], record["command"], record.get("pruned", ()))
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(folder, "entry.json") from None


def prune_files(folder: Path, names: Sequence[str]) -> None:
    pruned = sorted({*read_entry(folder).pruned, *names})
    write_json(folder / "entry.json", json.loads((folder / "entry.json").read_text("utf-8")) | {"pruned": pruned})
    for name in names:
        (folder / name).unlink()


def locked(path: Path, holder: str) -> Any:
    """The system's lock on a file, which ends with the process that holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=5)
    except Timeout:
        notify(f"Waiting for {holder}.")
        return lock.acquire()


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1))


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, encoding="utf-8", newline="")
    draft.replace(path)


def damaged(folder: Path, name: str) -> UserError:
    return UserError(f"The store's entry {folder} is damaged ({name}). Delete that folder to compute it again.")
