"""Reads the rows' labels and derives the classes. A label that cannot be a class is refused, with the cause."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import pandas as pd

from unlearn_lab.data.source import Record, Source, plain
from unlearn_lab.data.texts import lacking
from unlearn_lab.errors import UserError, notify

_MISSING = re.compile(r"(?i)<?n/?a>?|nan|null|#(n/a|div/0!|value!|ref!|name\?|num!|null!)")
_PERHAPS_MISSING = re.compile(r"(?i)none|unlabell?ed|[-?]")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?|[+-]?\d+[eE]-\d+")
_LIST = re.compile(r"""[\[({]([\d\s.]*|.*[,'"].*)[\])}]""")
_UNLESS_LISTED = "If it is a class, list all classes in data.classes."


def whole_number(text: str) -> int | None:
    """Parse a whole number as spreadsheets write one: 12, 12.0, 12,00 or 1.2E+01.

    Anything else gives None, even 1.000 and 1,000, which may mean a thousand.
    """
    if not re.fullmatch(r"[+-]?\d{1,18}([.,]0{1,2}|(\.\d+)?[eE]\+\d\d)?", text):
        return None
    value = Decimal(text.replace(",", "."))
    return int(value) if value == value.to_integral_value() else None


def with_labels(source: Source, documents: pd.DataFrame, rows: Mapping[int, Record], present: Sequence[str]) -> Any:
    """Add a `label` column to the documents, and a `label_text` column if the file names each label's class."""
    column = next((name for name in map(plain, source.label_columns or ()) if name in present), None)
    if column is None:
        raise lacking(source, "no column of labels", present, "Set data.label_column.")
    documents = documents.assign(label=[_label(source, number, rows[number].get(column)) for number in documents.index])
    if not source.classes:
        _refuse_what_is_no_class(source, documents.label)
    if naming := next((name for name in (f"{column}_text", f"{column}_name", "label_text") if name in present), None):
        return documents.assign(label_text=[plain(rows[number].get(naming)) for number in documents.index])
    return documents


def refuse_unlike_shards(source: Source, shards: Mapping[str, Sequence[Record]]) -> None:
    """Refuse the files of one source if one has numbers for labels and another has words."""
    wanted, kinds = [*map(plain, source.label_columns or ())], {}
    for name, rows in shards.items() if wanted and not source.classes else ():
        for column in sorted(
            (c for c in (rows or [{}])[0] if plain(c) in wanted), key=lambda c: wanted.index(plain(c))
        )[:1]:
            labels = {text for row in rows if row.get(column) is not None and (text := str(row[column]).strip())}
            kinds[frozenset(whole_number(label) is None for label in labels)] = f"{name} ({_shown(labels)})"
    if (words := kinds.get(frozenset([True]))) and (numbers := kinds.get(frozenset([False]))):
        raise UserError(
            f"{source} has other labels in {numbers} than in {words}. Label both alike, or set data.classes."
        )


def classes_of(documents: dict[str, pd.DataFrame], given: Sequence[str] | None = None) -> list[str]:
    """List the labels in the order of the model's classes: by value if they are all numbers, else by spelling.

    If the classes are `given`, each label must be a class's name (in any case) or its position, and is replaced in
    `documents` by that name.
    """
    _refuse_other_numbering(documents)
    if given:
        names = _names_for(documents, given)
        for role, rows in documents.items():
            documents[role] = rows.assign(label=[names[label.casefold()] for label in rows.label])
        return list(given)
    trained = [set(documents[role].label) for role in ("train", "retain", "forget") if role in documents]
    labels, known = set().union(*trained), _shown(set().union(*trained))
    if len(labels) < 2:
        raise UserError(f"Every training row has the label {labels.pop()!r}. A classifier needs two classes or more.")
    if len({label.casefold() for label in labels}) < len(labels):
        raise UserError(f"Some labels differ only in case: {known}. Spell each one way.")
    if len(trained) > 1 and _are_unlike(*trained):
        sets = " and ".join(f"({_shown(own)})" for own in trained)
        raise UserError(f"The training and forget rows have the labels {sets}. Label both alike, or set data.classes.")
    for role in ("test", "validation", "extra", "forget_test", "holdout"):
        if role in documents and (unseen := set(documents[role].label) - labels):
            raise UserError(f"The {role} rows have the label {min(unseen)!r}, and training has only: {known}.")
    if "-100" in labels and not any(label.startswith("-") for label in labels - {"-100"}):
        raise UserError(f"The label -100 marks rows with no label in transformers. Remove those. {_UNLESS_LISTED}")
    if "-1" in labels and labels != {"-1", "1"} and "-2" not in labels:
        if labels != {"-1", "0", "1"}:
            raise UserError(
                f"The labels are {known}, and -1 often marks a row with none. Remove those. {_UNLESS_LISTED}"
            )
        notify(
            "The label -1 is read as a class of its own, beside 0 and 1. If it marks rows with no label, remove those."
        )
    return sorted(labels, key=int) if _are_numbers(labels) else sorted(labels)


def _label(source: Source, number: int, value: Any) -> str:
    """Normalise a label to text, so that 1, 1.0 and "1" are the same."""
    text = "" if value is None else str(value).strip()
    if not text or not isinstance(value, str | int | float) or value != value:
        raise UserError(f"{source}, row {number}: it needs one label, a word or a whole number.")
    if (whole := whole_number(text)) is not None:
        return str(whole)
    return text.lower() if text.lower() in ("true", "false") else text


def _refuse_what_is_no_class(source: Source, labels: pd.Series) -> None:
    distinct = set(labels)
    words = {label for label in distinct if whole_number(label) is None}
    among_numbers = words < distinct and all(_MISSING.fullmatch(w) or _PERHAPS_MISSING.fullmatch(w) for w in words)
    for row, label in labels[labels.isin(words)].drop_duplicates().items():
        parts = {part.strip() for part in re.split(r"[,;|]", label)}
        if _MISSING.fullmatch(label) or among_numbers:
            cause = "marks a missing value. Mend or remove the row"
        elif _FRACTION.fullmatch(label):
            cause = "is not a whole number. A classifier needs classes, and not scores"
        elif _LIST.fullmatch(label) or re.fullmatch(r"\d+( +\d+)+", label) or (len(parts) > 1 and parts <= distinct):
            cause = "is a list. Give each row one label"
        else:
            if _PERHAPS_MISSING.fullmatch(label):
                notify(
                    f"{source}: the label {label!r} is read as a class. If it marks rows with no label, remove those."
                )
            continue
        named = (
            "its label" if cause.startswith("is a list") else f"the label {label[:40]!r}"
        )  # a list may be a row's text
        raise UserError(f"{source}, row {row}: {named} {cause}. {_UNLESS_LISTED}")


def _names_for(documents: Mapping[str, pd.DataFrame], given: Sequence[str]) -> dict[str, str]:
    """Map each label, which is a class's name or its position, to that class's name.

    If that is ambiguous, as when a class called "1" is not at position 1, the labels must be all names or all
    positions.
    """
    by_number, by_name = {str(at): name for at, name in enumerate(given)}, {name.casefold(): name for name in given}
    clash = any(by_number.get(label, name) != name for label, name in by_name.items())
    labels = {role: {label.casefold() for label in set(rows.label)} for role, rows in documents.items()}
    readings = (by_name, by_number) if clash else (by_number | by_name,)
    for names in readings:
        if all(own <= names.keys() for own in labels.values()):
            return names
    role, unknown = next((role, odd) for role, own in labels.items() if (odd := own - readings[0].keys()))
    advice = " Number the labels alike in all files." if clash else " Rename it, or list the labels in data.classes."
    raise UserError(f"The {role} rows have the label {min(unknown)!r}. The classes are: {', '.join(given)}.{advice}")


def _refuse_other_numbering(documents: Mapping[str, pd.DataFrame]) -> None:
    """Refuse files that give the same class name different numbers."""
    seen: dict[str, tuple[str, str]] = {}
    for role, rows in documents.items():
        pairs = rows[["label_text", "label"]].dropna().drop_duplicates() if "label_text" in rows else pd.DataFrame()
        # A name may cover several classes, which is no conflict as long as no label has two names.
        if len(pairs) and not pairs.label.duplicated().any():
            pairs = pairs.drop_duplicates("label_text", keep=False)
        for name, label in pairs.to_numpy():
            if (first := seen.setdefault(name, (role, label)))[1] != label and _are_numbers({label, first[1]}):
                raise UserError(
                    f"The class {name!r} has the label {first[1]} in the {first[0]} rows, and {label} in the {role} "
                    "rows. Number the labels alike in all files."
                )


def _are_unlike(one: set[str], other: set[str]) -> bool:
    """Tell whether two sets of labels clash: one has words and the other numbers, or they count from 0 and from 1."""
    if _are_numbers(one) and _are_numbers(other):
        low, high = sorted(sorted(map(int, labels)) for labels in (one, other))
        return len(low) > 1 and low[0] == 0 and [label + 1 for label in low] == high
    return _are_numbers(one) != _are_numbers(other) and not one & other


def _are_numbers(labels: set[str]) -> bool:
    return all(label.removeprefix("-").isdecimal() for label in labels)


def _shown(labels: set[str]) -> str:
    return ", ".join(sorted(labels))[:200]
