"""Hashes the code behind a step for its store key. The hash follows a user's edits, but not our releases.

A digest is a hash of the sources of some modules and of all that they import, apart from libraries. code.lock tells
whether a module of ours is as we shipped it. If so, the digest uses its source in the first release, which bb264b2.zip
keeps. So every key of that release stays valid, even that of a user's method that imports our modules. For any other
module the digest uses its present source. A release that corrects a result changes the step's settings instead (see
`job.corrections`).
"""

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path

from unlearn_lab.store.source import Source, running_source, source_file

LOCK = Path(__file__).with_name("code.lock")
_FIRST_RELEASE = Path(__file__).with_name("bb264b2.zip")
# The parts of the package whose code can change a number. What the others contribute to a result is in its settings.
KEYED = {"pipeline", "seeds", "job", "measure", "phases", "methods", "callbacks"}
KEYED |= {"geometry", "influence", "evaluation", "models", "data"}
_IN_NO_KEY = {f"unlearn_lab{part}" for part in ("", ".config", ".errors", ".store", ".terminal", ".code_digest")}


@lru_cache(maxsize=256)
def code_digest(*modules: str, command: str, callers: tuple[str, ...] = ()) -> str:
    """Hash the modules and all that they import. The result is cached for each `command`.

    `callers` are modules of ours that hand these their inputs. An edit to one counts, but what it imports does not.
    """
    counted = {name: _counted_source(name) for name in _reached(modules, _counted_imports)}
    texts = {name: source.text if source else name for name, source in counted.items()}
    edited = filter(_counts_as_written, (*imported_by(*modules), *callers))
    texts |= {name: running_source(name).text for name in edited}
    return hashlib.sha256("\0".join(sorted(texts.values())).encode()).hexdigest()


def imported_by(*modules: str) -> tuple[str, ...]:
    """List the modules and all that they import today, directly or not, apart from code that cannot change a number."""

    def imports(name: str) -> Iterable[str]:
        moved = _first_source(name) and not source_file(name, name)  # keys still use a moved module's old name
        found = () if moved else running_source(name).imports
        return (other for other in found if _can_change_a_number(other) and source_file(other, name))

    return tuple(sorted(_reached(modules, imports)))


def is_keyed(name: str) -> bool:
    return _is_ours(name) and [*name.split("."), ""][1] in KEYED


def _can_change_a_number(name: str) -> bool:
    """Tell whether the module is in `KEYED` or is a user's, as is any that code.lock lacks, even in a checkout."""
    return is_keyed(name) or name not in _lock()


def is_shipped(name: str) -> bool:
    """Tell whether the module is ours, and unchanged since we shipped it."""
    return not _counts_as_written(name)


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] == "unlearn_lab"


def _counts_as_written(name: str) -> bool:
    """Tell whether keys use the module's present source: it is a user's own, or one of ours that a user changed."""
    if not _is_ours(name):
        return True
    exists = _can_change_a_number(name) and source_file(name, name)
    return bool(exists) and running_source(name).fingerprint != _lock().get(name)


def _counted_source(name: str) -> Source | None:
    """Return the source that keys use, or None for a shipped module that the first release lacked: its name is used."""
    return running_source(name) if _counts_as_written(name) else _first_source(name)


def _counted_imports(name: str) -> Iterable[str]:
    found = source.imports if (source := _counted_source(name)) else ()
    return (other for other in found if other not in _IN_NO_KEY and (_first_source(other) or source_file(other, name)))


def _reached(starts: Iterable[str], imports: Callable[[str], Iterable[str]]) -> Iterator[str]:
    seen, waiting = set(), list(starts)
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            yield name
            waiting += imports(name)


@cache
def _lock() -> dict[str, str | None]:
    return json.loads(LOCK.read_text(encoding="utf-8"))


@cache
def _first_release() -> dict[str, bytes]:
    with zipfile.ZipFile(_FIRST_RELEASE) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@cache
def _first_source(name: str) -> Source | None:
    for ending in (".py", "/__init__.py"):
        if (code := _first_release().get(name.replace(".", "/") + ending)) is not None:
            return Source(name, code, ending != ".py")
    return None
