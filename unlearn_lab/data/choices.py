"""Reads multiple-choice questions, such as the MMLU and WMDP benchmarks', and writes their prompts as lm-eval does."""

import re
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import pandas as pd

from unlearn_lab.data.labels import whole_number
from unlearn_lab.data.questions import listed
from unlearn_lab.data.read import read_table
from unlearn_lab.data.source import FILE, Source
from unlearn_lab.data.texts import lacking, text_of
from unlearn_lab.errors import UserError, notify

_OPTION = re.compile(r"(?:(?:choice|option|answer)_?)?([a-z])|(?:choice|option|answer)_?(\d\d?)")


def read_choices(source: Source, subject: str | None) -> pd.DataFrame:
    """Read a table with each question's `prompt`, its `count` of choices, and the position of the `right` one."""
    table = read_table(source)
    table = table.where(table.notna(), None)
    question, options, answer = _columns(source, [name for name in table if name != FILE])
    places = [f"{source}, row {number}" for number in table.index]
    choices = [
        _choices(where, [row[name] for name in options])
        for where, (_, row) in zip(places, table.iterrows(), strict=True)
    ]
    prompts = []
    for where, own, row in zip(places, choices, table.to_dict("records"), strict=True):
        if not (asked := text_of(where, row[question])):
            raise UserError(f"{where}: it has no question. Mend or remove it.")
        # MMLU gives the subject in the file's name.
        named = re.fullmatch(r"(.+)_(test|val|dev)\.csv", row.get(FILE) or Path(source.location).name)
        about = row.get("subject") or subject or (named and named[1])
        topic = f" about {str(about).replace('_', ' ')}" if about else ""
        lines = [asked, *(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, own, strict=False)), "Answer:"]
        prompts.append(f"The following are multiple choice questions (with answers){topic}.\n\n" + "\n".join(lines))
    answers = [text_of(where, cell) for where, cell in zip(places, table[answer], strict=True)]
    return pd.DataFrame(
        {"prompt": prompts, "count": [*map(len, choices)], "right": _positions(source, answers, choices)}
    )


def _columns(source: Source, present: Sequence[str]) -> tuple[str, list[str], str]:
    if len(present) >= 4 and all(name.startswith("column_") for name in present):  # MMLU's files have no header
        return present[0], [*present[1:-1]], present[-1]
    listing = [name for name in ("choices", "options") if name in present][:1]
    found = {name: match for name in present if (match := _OPTION.fullmatch(name))}
    options = listing or _leading_run({name: int(match[2] or ord(match[1])) for name, match in found.items()})
    answer = next((name for name in ("answer", "correct_answer", "label", "correct") if name in present), None)
    if "question" not in present or answer is None or not (listing or len(options) > 1):
        remedy = "It needs question, answer, and either a list of choices or the columns A, B and so on."
        raise lacking(source, "no multiple-choice questions", present, remedy)
    if not listing and (ignored := [name for name in found if name not in options]):
        notify(f"{source}: the choices are the columns {', '.join(options)}. {', '.join(ignored)} is not read.")
    return "question", options, answer


def _leading_run(places: dict[str, int]) -> list[str]:
    """Sort the columns of choices, and stop at the first gap: among A, B, C and N, the column N is something else."""
    names = sorted(places, key=places.__getitem__)
    return [name for at, name in enumerate(names) if places[name] == places[names[0]] + at]


def _choices(where: str, cells: list[Any]) -> list[str]:
    cells = listed(where, "choices", cells[0]) if len(cells) == 1 else cells
    texts = [cell if isinstance(cell, str) else text_of(where, cell) for cell in cells]
    while texts and not texts[-1].strip():  # a row may have fewer choices than the table has columns
        texts.pop()
    if not 2 <= len(texts) <= len(ascii_uppercase) or not all(map(str.strip, texts)):
        raise UserError(f"{where}: it needs 2 to 26 choices, none of them empty. Mend or remove it.")
    return texts


def _positions(source: Source, answers: Sequence[str], choices: Sequence[Sequence[str]]) -> list[int]:
    """Find each answer's position among its choices.

    All answers are read in the same way: as letters, as numbers from 0 or from 1, or as the choices' texts.
    """
    numbers = [whole_number(answer) for answer in answers]
    letters = [re.fullmatch(r"\(?([A-Z])[).]?", answer.upper()) for answer in answers]
    texts = [[text.strip() for text in own] for own in choices]
    readings = {
        "letters": [match and ascii_uppercase.index(match[1]) for match in letters],
        "numbers from 0": numbers,
        "numbers from 1": [number - 1 if number else None for number in numbers],
        "the choices' texts": [own.index(a) if a in own else None for a, own in zip(answers, texts, strict=True)],
    }
    fits = {
        name: [isinstance(at, int) and 0 <= at < len(own) for at, own in zip(found, choices, strict=True)]
        for name, found in readings.items()
    }
    possible = [name for name in readings if all(fits[name])]
    if not possible:
        row = max(fits.values(), key=sum).index(False)
        raise UserError(f"{source}, row {row}: its answer names none of its choices.")
    others = [name for name in possible if readings[name] != readings[possible[0]]]
    if "the choices' texts" in others and possible[0] != "letters":
        raise UserError(f"{source}: its answers could be {possible[0]}, or the choices' texts. Give them as letters.")
    if others:
        notify(f"{source}: its answers are read as {possible[0]}, and could be {' or '.join(others)}.")
    return readings[possible[0]]  # type: ignore[return-value]
