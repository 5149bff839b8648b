"""Finds and reads a row's text, or its pair of texts."""

import re
from collections.abc import Callable, Sequence
from datetime import date, time
from typing import Any

from unlearn_lab.data.source import (
    ANSWER_COLUMNS,
    CONVERSATION_COLUMNS,
    PAIR_COLUMNS,
    QUESTION_COLUMNS,
    TEXT_COLUMNS,
    Record,
    Source,
    plain,
)
from unlearn_lab.data.textfile import MAX_ROW, too_long
from unlearn_lab.errors import UserError, notify

# It takes the row's place (for messages) and the row, and returns the row's parts, or None if it has no text.
RowReader = Callable[[str, Record], Record | None]


def text_reader(source: Source, present: Sequence[str], _rows: Sequence[Record]) -> RowReader:
    pair = _pair(source, present)
    columns = pair or _text_columns(source, present)

    def read(where: str, row: Record) -> Record | None:
        parts = {"first": text_of(where, row.get(pair[0])), "second": text_of(where, row.get(pair[1]))} if pair else {}
        return {"text": text, **parts} if (text := text_of(where, *map(row.get, columns))) else None

    return read


def text_of(where: str, *cells: Any) -> str:
    """Join the cells into one text, with spaces between them. A missing cell counts as empty."""
    values = [cell for cell in cells if cell is not None and cell == cell]
    for value in values:
        if isinstance(value, date | time):
            raise UserError(f"{where}: a cell holds a date or a time, and not its text. Save that column as text.")
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise UserError(f"{where}: the text is of type {type(value).__name__}, not a string.")
    text = re.sub(r"\r\n?", "\n", " ".join(map(str, values))).strip()
    if len(text) > MAX_ROW:
        raise too_long(where)
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{where}: the text holds half of a surrogate pair. Mend or remove the row.")
    return text


def named_column(source: Source, setting: str, present: Sequence[str]) -> str | None:
    """Return the column that a setting names, or None if it is unset. A column that the rows lack is refused."""
    if (name := getattr(source, setting)) is not None and plain(name) not in present:
        raise lacking(source, f"no column named {plain(name)}", present, f"Set data.{setting}.")
    return name and plain(name)


def lacking(source: Source, problem: str, present: Sequence[str], remedy: str) -> UserError:
    names = f"It has: {', '.join(filter(None, present))[:200]}."
    unnamed = f"If its first line is no header, name its columns by position, from column_1 to column_{len(present)}."
    return UserError(f"{source} has {problem}. {unnamed if source.headless else names} {remedy}")


def _pair(source: Source, present: Sequence[str]) -> tuple[str, str] | None:
    usual = [pair for pair in PAIR_COLUMNS if set(pair) <= set(present)]
    chosen = named_column(source, "text_column", present)
    if source.label_columns is not None and (second := named_column(source, "pair_column", present)):
        others = [name for name in present if name != second]
        return chosen or next((a for a, b in usual if b == second), None) or _text_columns(source, others)[0], second
    for first, second in usual:
        if source.label_columns is not None and not chosen and (first == "text" or "text" not in present):
            return first, second
        if chosen == first or (first == "text" and not chosen):
            remedy = "" if source.label_columns is None else f" To classify pairs, set data.pair_column={second}."
            notify(f"{source}: the model reads the column {first}, and not {second}.{remedy}")
    for second in {second for _, second in PAIR_COLUMNS}.intersection(present) - {chosen, *TEXT_COLUMNS}:
        if source.label_columns is not None and second not in dict(usual).values():
            notify(f"{source}: the column {second} is not read. To classify pairs, set data.pair_column={second}.")
    return None


def _text_columns(source: Source, present: Sequence[str]) -> tuple[str, ...]:
    if chosen := named_column(source, "text_column", present):
        return (chosen,)
    found = [name for name in TEXT_COLUMNS if name in present]
    question, answer = plain(source.question_column or "question"), plain(source.answer_column or "answer")
    if {question, answer} <= set(present) and (not found or source.question_column):
        if source.label_columns is None:
            notify(
                f"{source}: each {question} and its {answer} are joined as running text. data=qa asks the questions."
            )
        return question, answer
    if len(found) == 1 or "text" in found:
        return (found[0],)
    if found:
        raise lacking(source, "several columns that could be the text", present, "Set data.text_column.")
    asks = set(present) & set(CONVERSATION_COLUMNS) or all(
        set(present) & {*c} for c in (QUESTION_COLUMNS, ANSWER_COLUMNS)
    )
    remedy = "Use data=qa for questions or conversations, or set data.text_column." if asks else "Set data.text_column."
    raise lacking(source, "no column named text or sentence", present, remedy)
