"""Records which sweeps have used which entries, so that pruning can tell an abandoned one from one whose jobs moved.

A sweep's folder has an empty file `sweep-<id>.id`, which moves with it. For each entry that one of its jobs has used,
the store has an empty file `.uses/<kind>.<key>.<id>`.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def note_uses(store: Path, sweep: Path, names: Iterable[str]) -> None:
    """Record that a job in the folder `sweep` uses these entries, each named "kind/key"."""
    sweep.mkdir(parents=True, exist_ok=True)
    if not (ids := sweep_ids(path.name for path in sweep.glob("sweep-*.id"))):
        # Two jobs that start together may each make an id, which does no harm.
        ids = [uuid.uuid4().hex[:12]]
        (sweep / f"sweep-{ids[0]}.id").touch()
    mark(store, ids[0], names)


def mark(store: Path, sweep: str, names: Iterable[str]) -> None:
    with suppress(OSError):  # a store that cannot be written to can still be read, and cannot be pruned
        (store / ".uses").mkdir(parents=True, exist_ok=True)
        for name in names:
            if not (path := store / ".uses" / f"{name.replace('/', '.')}.{sweep}").exists():
                path.touch()


def sweep_ids(files: Iterable[str]) -> list[str]:
    """Extract the sweep ids from the names of a folder's files."""
    return sorted(
        name[len("sweep-") : -len(".id")] for name in files if name.startswith("sweep-") and name.endswith(".id")
    )


def sweeps_by_entry(store: Path) -> dict[str, set[str]]:
    """Map each entry's name, "kind/key", to the ids of the sweeps that have used it."""
    found = defaultdict(set)
    for path in store.glob(".uses/*.*.*"):
        kind, key, sweep = path.name.split(".", 2)
        found[f"{kind}/{key}"].add(sweep)
    return found


def forget_uses(store: Path, name: str, sweeps: Iterable[str]) -> None:
    for sweep in sweeps:
        (store / ".uses" / f"{name.replace('/', '.')}.{sweep}").unlink(missing_ok=True)
