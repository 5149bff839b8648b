"""Keeps a setting that a release has added out of store keys and folder names, while it has the old behaviour."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel


@dataclass(frozen=True, eq=False)
class Added:
    """Marks a field, as in `steps: Annotated[int, Added(30)]`. The setting is left out if it is null or this `value`.

    If a release changes the default of a measurement or an attack, it changes this value too, so that a job which never
    set it keeps its folder. For a group of settings, `entries` has the value of each name that was added to it.
    """

    value: Any = None
    entries: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Was:
    """Marks a field whose default was `old` and is now the `new` rule, which gives most jobs the same results.

    The rule counts as the old value. Store keys do not rest on that, since they hold what the rule chose.
    """

    old: Any
    new: Any


@dataclass(frozen=True, eq=False)
class Always:
    """Marks a field that only adds or drops a measurement, so it is always left out. Jobs without it acted as `old`."""

    old: Any


@cache
def added() -> dict[str, Any]:
    """Map the dotted name of each added setting to the value at which it is left out, or to its other mark."""
    from unlearn_lab.config.job import Job  # which imports this module

    return dict(_added_in(Job, ""))


def _added_in(kind: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for inner in get_args(kind):
        yield from _added_in(inner, prefix)
    for name, field in kind.model_fields.items() if isinstance(kind, type) and issubclass(kind, BaseModel) else ():
        yield from _added_in(field.annotation, f"{prefix}{name}.")
        yield from ((prefix + name, mark) for mark in field.metadata if isinstance(mark, Was | Always))
        for mark in (mark for mark in field.metadata if isinstance(mark, Added)):
            inside = {f"{prefix}{name}.{key}": value for key, value in (mark.entries or {}).items()}
            yield from (inside or {prefix + name: mark.value}).items()


def without_additions(settings: Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """Return the settings without the added ones that have their old behaviour.

    `group` is the dotted name under which `settings` lie. It is empty for a whole job's settings.
    """
    kept = {}
    for key, value in settings.items():
        name = f"{group}.{key}" if group else key
        if isinstance(mark := added().get(name), Was):
            kept[key] = mark.old if value == mark.new else value
        elif not isinstance(mark, Always) and (name not in added() or value not in (mark, None)):
            inner = without_additions(value, name) if isinstance(value, dict) else value
            if inner or not value:  # a group that holds nothing but added settings is itself an addition
                kept[key] = inner
    return kept
