"""Finding the stored step that is most like one which must be computed, and saying how the two differ."""

import json
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from unlearn_lab.config.dotted import flatten

MOST_DIFFERENCES = 3  # a stored step that differs in more settings is unrelated work
# Steps that differ in one of these are unrelated too: they have another method or seed, or measure another model.
_SUBJECT = ("name", "seed", "checkpoint", "other", "bits", "by_block", "weights", "donor", "parts", "anchored")
# What a setting stands for, where its value is a hash that would tell the reader nothing.
_HASHES = {
    "code": "its code",
    "version": "its version, since a release has corrected it",
    "files": "a file that the method reads",
    "rows": "the rows",
    "sizes": "the rows that it scores",
    "questions": "the questions",
    "columns": "the columns that the method reads",
    "start": "the base model's weights or config",
    "base": "the base model's weights or config",
    "encoder": "the encoder's weights or config",
    "tokenizer": "the tokenizer",
    "inputs": "the labels or the requested rows",
    "probe": "the method's probe",
}


def near_match(folder: Path, command: str, description: dict[str, Any]) -> tuple[str, dict[str, str]] | None:
    """Find the nearest entry in `folder` that another command made. Return its key and a phrase for each difference.

    `description` is the step as its entry.json would describe it.
    """
    ours = _flat(json.loads(json.dumps(description)))
    matches = [(key, _differences(theirs, ours)) for key, theirs in _entries(folder, command).get(_subject(ours), [])]
    near = [match for match in matches if 0 < len(match[1]) <= MOST_DIFFERENCES]
    return min(near, key=lambda match: len(match[1]), default=None)


@lru_cache(maxsize=16)
def _entries(folder: Path, command: str) -> dict[str, list[tuple[str, dict[str, Any]]]]:
    """Read the keys and settings of other commands' entries, grouped by `_subject`, once for each command."""
    found, dated = defaultdict(list), []
    for path in folder.glob("*/entry.json"):
        # Another job may rename its folder meanwhile, and a damaged entry is named when a job needs it.
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (record := json.loads(path.read_bytes()))["command"] != command and not path.parent.suffix:
                dated.append((-path.stat().st_mtime, path.parent.name, _flat(record)))
    for _, key, flat in sorted(dated):  # the newest wins a tie
        found[_subject(flat)].append((key, flat))
    return found


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    return (
        {name: record[name] for name in ("name", "version", "code")}
        | flatten(record["settings"])
        | flatten(record["parents"], "parents.")
    )


def _subject(flat: dict[str, Any]) -> str:
    return repr([*map(flat.get, _SUBJECT), flat.get("probe") is None])


def _differences(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, str]:
    phrases = {}
    for name in (name for name in theirs | ours if theirs.get(name) != ours.get(name)):
        group, _, inner = name.partition(".")
        if group == "parents":
            phrases[name] = f"its input {inner!r}"
        elif group == "rows" and inner:
            phrases[name] = f"the {inner} rows"
        else:
            phrases[name] = _HASHES.get(group) or f"{inner or name} ({theirs.get(name)} → {ours.get(name)})"
    return phrases
