"""Says how a method, an attack or a metric enters store keys: ours by its `version`, and a user's by its source.

Each of our files of those kinds notes the `DIGEST` of its own source. One that no longer matches has been edited, and
counts as the user's. No other code of the package is in any key, so it may be moved and rewritten freely.
"""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from unlearn_lab.store.source import running_source, source_file

NOTED = ("unlearn_lab.methods.", "unlearn_lab.attacks.")  # every file in these folders notes its digest


@dataclass(frozen=True)
class Code:
    """The `files` of the user's that a module consists of or imports, and their `digests`. Our own code has none."""

    module: str = ""
    files: tuple[Path, ...] = ()
    digests: tuple[str, ...] = ()


@lru_cache(maxsize=256)
def code_of(module: str, command: str) -> Code:
    """Find the user's code behind a module, once for each `command`."""
    found, seen, waiting = {}, set(), [] if module.startswith("unlearn_lab.phases.") else [module]
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        source = running_source(name)
        if not name.startswith("unlearn_lab.") or source.noted != source.digest(with_imports=False):
            found[Path(str(source_file(name, name)))] = source.digest(with_imports=True)
        others = (one for one in source.imports if one.startswith(NOTED) or one.partition(".")[0] != "unlearn_lab")
        waiting += [other for other in others if source_file(other, name)]
    return Code(module, tuple(found), tuple(sorted(found.values())))


def version_of(kind: type) -> int:
    """Return the version of a phase or an attack, which rises with the `version` of any class of ours behind it."""
    return 1 + sum(vars(one).get("version", 1) - 1 for one in kind.__mro__ if one.__module__.startswith("unlearn_lab."))
