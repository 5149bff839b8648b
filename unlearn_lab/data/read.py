"""Documents from a file, a folder or the Hub."""

import ast
import csv
import glob
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd

from unlearn_lab import seeds
from unlearn_lab.data.formats import READERS, Record, extension, plain
from unlearn_lab.data.textfile import MAX_ROW, TextFile, too_long
from unlearn_lab.errors import UserError, first_line, notify

TEXT_COLUMNS = ("text", "sentence", "content", "document", "story", "review", "body")
_MISSING = re.compile(r"n/?a|nan|null|none|[-?]|#.+", re.IGNORECASE)
READ_ERRORS = (OSError, EOFError, zlib.error, csv.Error, ValueError, RecursionError)


@dataclass(frozen=True)
class Source:
    """`key` is the setting that named `location`. `split` and `subset` are for a Hub id, or a folder in that form."""

    key: str
    location: str
    split: str = "train"
    subset: str | None = None
    text_column: str | None = None
    label_columns: Sequence[str] | None = None  # the first of these that the rows have; None for unlabelled text
    answers: bool = False  # whether the rows are questions with answers

    def __str__(self) -> str:
        return f"{self.key}={self.location}"


def read_documents(source: Source, limit: int | None = None, seed: int = 0) -> pd.DataFrame:
    """`text` and perhaps `label`, indexed by row number from 0. Over `limit`, a seeded sample of that many rows.

    Questions have `question`, `answer`, `paraphrase` and a list of `wrong` answers too. `attrs["rows"]` is how many
    rows the source has.
    """
    records = _records(source)
    numbers = np.arange(len(records))
    if limit is not None and len(records) > limit:
        notify(f"{source} has {len(records):,} rows: using a random {limit:,} (data.max_documents).")
        numbers = np.sort(seeds.draw(len(records), limit, seed, "documents"))
    name_of = cache(plain)
    rows = [{name_of(name): value for name, value in records[number].items()} for number in numbers.tolist()]
    if not rows:
        raise UserError(f"{source} has no rows.")
    present = list(dict.fromkeys(name for row in rows for name in row))
    columns = _text_columns(source, present)
    texts = [_text(source, number, row, columns) for number, row in zip(numbers.tolist(), rows, strict=True)]
    documents = pd.DataFrame({"text": pd.Series(texts, index=numbers, dtype=object)})
    if empty := int((documents.text == "").sum()):
        if empty == len(documents):
            raise UserError(f"{source} has no text in its column {columns[0]!r}.")
        notify(f"{source}: left out {empty:,} of {len(documents):,} rows, which have no text.")
    if source.label_columns is not None:
        column = _label_column(source, present)
        numbered = zip(numbers.tolist(), rows, texts, strict=True)
        documents["label"] = [_label(source, number, row.get(column)) if text else "" for number, row, text in numbered]
        _refuse_gaps_among_numbers(source, documents.label)
    if source.answers:
        asked = [
            _question(source, int(n), row) if text else {} for n, row, text in zip(numbers, rows, texts, strict=True)
        ]
        documents = documents.join(pd.DataFrame(asked, index=numbers, dtype=object))
    documents.attrs["rows"] = len(records)
    return documents[documents.text != ""]


def _records(source: Source) -> Sequence[Record]:
    path = Path(source.location).expanduser()
    try:
        if path.is_dir() and source.subset:  # a file for each subset, as TOFU has
            path = next(
                (f for kind in READERS for f in sorted(path.glob(f"{glob.escape(source.subset)}{kind}*"))), path
            )
        if path.is_file():
            if extension(path) not in READERS:
                raise UserError(f"{source}: unknown kind of file. Use {', '.join(READERS)}, gzipped or not.")
            wanted = [plain(source.text_column)] if source.text_column else [*TEXT_COLUMNS, "question"]
            return READERS[extension(path)](path, str(source), wanted)
        files = [f for f in sorted(path.rglob("*")) if f.is_file() and "/." not in f"/{f.relative_to(path).as_posix()}"]
        kinds = Counter(extension(file) for file in files if extension(file) in READERS)
        if 2 * kinds[".txt"] > kinds.total() and ".parquet" not in kinds:
            return _text_folder(files, source)
    except READ_ERRORS as error:
        raise (
            error if isinstance(error, UserError) else UserError(f"Cannot read {source}: {first_line(error)}")
        ) from None
    could_be_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.location) and extension(path) not in READERS
    if not path.is_dir() and not could_be_hub_id:
        raise UserError(f"{source}: there is no such file or folder. Check the path (it is read from {Path.cwd()}).")
    return _repository(source, path)


def _text_folder(files: Sequence[Path], source: Source) -> list[Record]:
    texts = [file for file in files if extension(file) == ".txt"]
    if any(file.name.partition(".")[0].lower() in ("train", "test", "validation") for file in texts):
        raise UserError(
            f"{source} holds a file for each split, and would be read as one document a file. Name one file."
        )
    if skipped := [file.name for file in files if extension(file) != ".txt"]:
        notify(
            f"{source}: read its {len(texts):,} .txt files, and skipped {len(skipped):,} others, such as {skipped[0]}."
        )
    return [{"text": TextFile(file).whole()} for file in texts]


def _repository(source: Source, path: Path) -> Sequence[Record]:
    local = path.is_dir()
    load = partial(
        datasets.load_dataset, str(path.resolve()) if local else source.location, source.subset, split=source.split
    )
    try:
        rows = load()
        if rows.info.builder_name == "csv":  # its reader would take the texts `null` and `NA` for missing ones
            rows = load(keep_default_na=False)
    except Exception as error:  # datasets has no common class for a failed download
        if isinstance(error, ValueError) and re.search("split|config", str(error), re.IGNORECASE):
            remedy = f"Set data.splits.{source.key.removeprefix('data.')} or data.subset."
            raise UserError(f"{source}: {first_line(error)} {remedy}") from None
        if local:
            raise UserError(f"{source} is not a data set's folder: {first_line(error)}. Name one file.") from None
        raise UserError(
            f"{source} is not a local path, and the Hugging Face Hub did not serve it ({type(error).__name__}).\n"
            f"Check the name, the network and your access to it, or give a local copy: {source.key}=PATH."
        ) from None
    if local and rows.info.builder_name == "text":
        raise UserError(f"{source} mixes .txt files with other kinds of data. Name one file, or move the others away.")
    return rows


def _text_columns(source: Source, present: Sequence[str]) -> tuple[str, ...]:
    if source.answers and {"question", "answer"} <= set(present):
        return "question", "answer"
    if source.answers:
        raise UserError(f"{source} needs the columns question and answer. It has: {', '.join(present)[:200]}.")
    wanted = [plain(source.text_column)] if source.text_column else TEXT_COLUMNS
    found = [name for name in wanted if name in present]
    if len(found) == 1 or "text" in found:
        return (found[0],)
    if not found and {"question", "answer"} <= set(present) and not source.text_column:
        return "question", "answer"
    problem = "several columns that could be the text" if found else f"no column named {' or '.join(wanted[:2])}"
    raise UserError(f"{source} has {problem}. It has: {', '.join(present)[:200]}. Set data.text_column.")


def _text(source: Source, number: int, row: Record, columns: Sequence[str]) -> str:
    values = [row[column] for column in columns if row.get(column) is not None]
    if odd := [value for value in values if isinstance(value, bool) or not isinstance(value, str | int | float)]:
        raise UserError(f"{source}, row {number}: the text is of type {type(odd[0]).__name__}, not a string.")
    text = re.sub(r"\r\n?", "\n", " ".join(map(str, values))).strip()
    if len(text) > MAX_ROW:
        raise too_long(f"{source}, row {number}")
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{source}, row {number}: the text holds half of a surrogate pair. Mend or remove the row.")
    return text


def _question(source: Source, number: int, row: Record) -> Record:
    question, answer, paraphrase = (
        _text(source, number, row, [c]) for c in ("question", "answer", "paraphrased_answer")
    )
    if not (question and answer):
        raise UserError(f"{source}, row {number}: it has no {'answer' if question else 'question'}. Mend or remove it.")
    given = row.get("perturbed_answer") or []
    if isinstance(given, str) and given.startswith("["):  # a list in a CSV cell
        try:
            given = ast.literal_eval(given)
        except (ValueError, SyntaxError, MemoryError, RecursionError):
            given = None
        if not isinstance(given, list) or re.search(r"['\"]\s+['\"]", row["perturbed_answer"]):
            raise UserError(f"{source}, row {number}: perturbed_answer is not a list with commas. Use JSON Lines.")
    wrong = [_text(source, number, {"": one}, [""]) for one in (given if isinstance(given, list) else [given])]
    return {"question": question, "answer": answer, "paraphrase": paraphrase or answer, "wrong": [*filter(None, wrong)]}


def _label_column(source: Source, present: Sequence[str]) -> str:
    for name in map(plain, source.label_columns or ()):
        if name in present:
            return name
    raise UserError(f"{source} has no column of labels. It has: {', '.join(present)[:200]}. Set data.label_column.")


def whole_number(text: str) -> int | None:
    """As spreadsheets write one: 12, 12.0, 12,00 or 1.2E+01. Not 1.000 or 1,000, which may be a thousand."""
    if not re.fullmatch(r"[+-]?\d{1,18}([.,]0{1,2}|(\.\d+)?[eE]\+\d\d)?", text):
        return None
    value = Decimal(text.replace(",", "."))
    return int(value) if value == value.to_integral_value() else None


def _refuse_gaps_among_numbers(source: Source, labels: pd.Series) -> None:
    """A spreadsheet's mark for a missing number would otherwise become a class."""
    words = {label for label in set(labels) if label and whole_number(label) is None}
    if words and len(words) < len(set(labels) - {""}) and all(map(_MISSING.fullmatch, words)):
        row = labels.index[labels.isin(words)][0]
        raise UserError(
            f"{source}, row {row}: the labels are numbers, and this one is {labels[row]!r}. Mend or remove it."
        )


def _label(source: Source, number: int, value: Any) -> str:
    """A label as text, in which 1, 1.0 and "1" are the same."""
    text = "" if value is None else str(value).strip()
    if not text or not isinstance(value, str | int | float) or value != value:
        raise UserError(f"{source}, row {number}: it needs one label, a word or a whole number, not {value!r:.40}.")
    if (whole := whole_number(text)) is not None:
        return str(whole)
    if isinstance(value, float):
        raise UserError(f"{source}, row {number}: the label {value} is not a class. Use words or whole numbers.")
    return text.lower() if text.lower() in ("true", "false") else text
