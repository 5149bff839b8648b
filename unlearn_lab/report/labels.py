"""Short names for jobs and groups of jobs, made of the settings that tell them apart."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from unlearn_lab.report.cells import Cell

_FIRST = ("method", "model", "data", "forget", "forget.fraction", "forget.count", "method.layer", "llc")


def telling(settings: Sequence[Mapping[str, Any]], always: Sequence[str] = ()) -> list[str]:
    """Choose the keys that label these settings: `always`, and each further key that tells more of them apart."""

    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(str(one.get(key)) for key in keys) for one in settings})

    chosen, others = list(always), dict.fromkeys(key for one in settings for key in one)
    for key in (*_FIRST, *sorted(others, key=lambda key: ("." in key, key.endswith(("content", "code", "_used"))))):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def names(cells: Sequence[Cell], always: Sequence[str] = ("method",)) -> dict[Cell, str]:
    """Give each cell a short name, such as `rmu, method.layer=3`, from the settings in which the cells differ."""
    keys = telling([cell.settings for cell in cells], always)
    return {
        cell: describe(cell.settings, keys) + f" ({cell.settings['status']})".replace(" (finished)", "")
        for cell in cells
    }


def describe(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    shown = ((key, settings.get(key)) for key in keys if key != "status")
    return ", ".join(str(value) if key == "method" else f"{key}={value}" for key, value in shown if value is not None)


def titles(groups: Sequence[Sequence[Cell]], bound: Callable[[str], bool], always: Sequence[str]) -> list[str]:
    shared = [{key: value for key, value in group[0].settings.items() if bound(key)} for group in groups]
    keys = telling(shared, always)
    return [describe(settings, keys) for settings in shared]


def file_names(labels: Iterable[str]) -> list[str]:
    """Give each label a distinct name that is safe in a path and in a link."""
    plain = [re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60] for label in labels]
    return [name if name and plain.count(name) == 1 else f"{name}_{at}" for at, name in enumerate(plain, start=1)]
