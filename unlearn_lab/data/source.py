"""Where some rows come from, and the columns in which their parts are looked for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]  # a row as its file has it

FILE = "_file"
TEXT_COLUMNS = ("text", "sentence", "content", "document", "story", "review", "body")
QUESTION_COLUMNS = ("question", "prompt", "instruction", "query", "input", "problem")
ANSWER_COLUMNS = ("answer", "completion", "output", "response", "target")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PAIR_COLUMNS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    *(
        (f"{word}{one}", f"{word}{two}")
        for word in ("text", "sentence", "question")
        for one, two in ("12", ("_1", "_2"))
    ),
    ("text_a", "text_b"),
    ("question", "sentence"),
    ("question", "passage"),
)


class Decimals(str):
    """A number with decimals in a JSON file. It is kept as it was written, since `1.50` may be an answer."""


def without_inner_nulls(rows: list[Record]) -> list[Record]:
    """Drop the fields that Arrow has added inside a cell, such as the arguments that only another row's call has."""

    def bare(cell: Any) -> Any:
        if isinstance(cell, dict):
            return {name: bare(own) for name, own in cell.items() if own is not None}
        return [*map(bare, cell)] if isinstance(cell, list) else cell

    for row in rows:
        row.update({name: bare(cell) for name, cell in row.items() if isinstance(cell, dict | list)})
    return rows


def plain(column: Any) -> str:
    """Normalise a column's name for comparison: `Label Text` becomes `label_text`."""
    return "_".join(str(column).lower().split())


def is_position(name: str) -> bool:
    """Whether the name is one like `column_2`, by which a user picks a column of a table that has no header."""
    return bool(re.fullmatch(r"column_\d+", name))


@dataclass(frozen=True)
class Source:
    """A source is a file, folder, pattern or Hub id (`location`), with the settings for reading its rows.

    `key` is the setting that named it. `split` and `subset` choose among a data set's files or sheets.
    """

    key: str
    location: str
    split: str = "train"
    subset: str | None = None
    text_column: str | None = None
    label_columns: Sequence[str] | None = None  # the first of these that the rows have; None for unlabelled text
    answers: bool = False  # whether the rows are questions with answers
    question_column: str | None = None
    answer_column: str | None = None
    pair_column: str | None = None
    group_column: str | None = None
    classes: Sequence[str] | None = None  # the labels, if the user has listed them
    revision: str | None = None  # on the Hub
    max_gb: float = 2.0  # that its files may hold, unpacked
    verbatim: bool = False  # whether a cell keeps its leading spaces, and a folder's row gets its file's name as `FILE`
    headless: bool = False  # whether what was read as its columns' names may be a row, which no message may quote

    def __str__(self) -> str:
        return f"{self.key}={self.location}"

    @property
    def wanted(self) -> list[str]:
        """The column names by which a table's header line is recognised, with the likeliest first."""
        named = self.question_column if self.answers else self.text_column or self.question_column
        if named and not is_position(plain(named)):
            return [plain(named)]
        pairs = (first for first, _ in PAIR_COLUMNS if self.label_columns)
        usual = [*QUESTION_COLUMNS, *CONVERSATION_COLUMNS] if self.answers else [*TEXT_COLUMNS, "question", *pairs]
        return [plain(named), *usual] if named else usual
