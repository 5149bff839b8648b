"""Reads the records of each file format. No reader guesses a type: text that looks like a number or date stays text."""

import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow.ipc
import pyarrow.parquet

from unlearn_lab.data.source import Decimals, Record, Source, plain, without_inner_nulls
from unlearn_lab.data.tables import delimited, spreadsheet
from unlearn_lab.data.textfile import MAX_ROW, extension, read_bytes, read_lines
from unlearn_lab.errors import UserError, notify

END_OF_TEXT = "<|endoftext|>"
MAX_NESTING = 100
MAX_JSON = 2_000_000_000  # characters in a line of a .json file, which may hold all of its rows
# pandas and datasets read a JSON string like "1987-03-14" as a date, and 1.10 as 1.1.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, parse_float=Decimals)


def document(path: Path, source: Source) -> list[Record]:
    """Read the whole file as one row, or each part between end-of-text marks as a row."""
    text = "".join(read_lines(path))
    return _between_marks(path, source, text) if END_OF_TEXT in text else [{"text": text}]


def _lines(path: Path, source: Source) -> list[Record]:
    lines = read_lines(path)
    if any(END_OF_TEXT in line for line in lines):
        return _between_marks(path, source, "".join(lines))
    texts = [text for line in lines if (text := line.strip())]
    if _looks_wrapped(texts[:10_000]):
        notify(
            f"{path} looks hard-wrapped, and each of its lines is read as a document. Unwrap its paragraphs, or put it "
            "in a folder of its own and name that folder, which makes the whole file one document."
        )
    return [{"text": text} for text in texts]


def _between_marks(path: Path, source: Source, text: str) -> list[Record]:
    rows = [{"text": part} for part in text.split(END_OF_TEXT) if part.strip()]
    if len(rows) > 1 or Path(source.location).expanduser() == path:
        notify(f"{source}: a row is the text between two {END_OF_TEXT} marks, and {path.name} has {len(rows):,}.")
    return rows


def _looks_wrapped(lines: Sequence[str]) -> bool:
    """Tell whether prose is hard-wrapped: many lines stop in mid-sentence at about the same width."""
    if len(lines) < 4 or not 30 <= (width := statistics.quantiles(map(len, lines), n=10)[-1]) <= 132:
        return False
    broken = sum(0.8 * width <= len(line) and (line[-1].isalnum() or line[-1] in ",-") for line in lines)
    return broken > 0.3 * len(lines) and any(re.search("[.!?。]", line) for line in lines)


def _json(path: Path, source: Source) -> list[Record]:
    """Read JSON rows: one after another as in JSON Lines, as an array, or inside one object."""
    lines, values = read_lines(path, MAX_JSON if extension(path) == ".json" else MAX_ROW), []
    for number, line in enumerate(lines, start=1):
        try:
            values += json_values(line)
        except (json.JSONDecodeError, RecursionError) as error:
            if values:
                raise _bad_json(path, number, error) from None
            values = _whole_json(path, "".join(lines))
            break
    if len(values) == 1 and isinstance(values[0], dict):
        values = _rows_within(values[0], source)
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    for number, row in enumerate(rows):
        if not isinstance(row, dict | str | list) or (isinstance(row, list) and not source.answers):
            raise UserError(f"{path}, row {number}: expected an object or a string, found {type(row).__name__}.")
        if _too_deep(row):
            raise UserError(f"{path}, row {number}: it is nested more than {MAX_NESTING} deep. Flatten it.")
    return [row if isinstance(row, dict) else {"text" if isinstance(row, str) else "messages": row} for row in rows]


def _rows_within(whole: Record, source: Source) -> list[Any]:
    """Find the rows in a file that is one object: an array inside it, a table as pandas writes one, or itself."""
    lists = [value for value in whole.values() if isinstance(value, list)]
    if not {*source.wanted, "messages"} & set(map(plain, whole)):
        if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]):
            return lists
        if all(isinstance(whole.get(part), list) for part in ("columns", "data")) and {*map(type, whole["data"])} == {
            list
        }:
            return [[dict(zip(whole["columns"], row, strict=True)) for row in whole["data"]]]
    if {type(value) for value in whole.values()} == {dict}:  # pandas' default, {column: {row: cell}}
        return [[{name: cells.get(row) for name, cells in whole.items()} for row in next(iter(whole.values()))]]
    return [whole]


def _whole_json(path: Path, text: str) -> list[Any]:
    try:
        return json_values(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise _bad_json(path, getattr(error, "lineno", 1), error) from None


def json_values(text: str, decoder: json.JSONDecoder = _DECODER) -> list[Any]:
    values, position, space = [], 0, re.compile(r"\s*")
    while (position := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        value, position = decoder.raw_decode(text, position)
        values.append(value)
    return values


def _bad_json(path: Path, line: int, error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{path}, line {line}: not valid JSON ({error.msg}).")
    return UserError(f"{path}, line {line}: it is nested more than {MAX_NESTING} deep. Flatten it.")


def _too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(MAX_NESTING):
        inner = (value.values() if isinstance(value, dict) else value for value in level if not isinstance(value, str))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True


def table_in(path: Path) -> Any:
    content = pyarrow.py_buffer(read_bytes(path, MAX_JSON))
    if extension(path) == ".parquet":
        return pyarrow.parquet.ParquetFile(content).read()
    return (pyarrow.ipc.open_file if content[:6] == b"ARROW1" else pyarrow.ipc.open_stream)(content).read_all()


def _columnar(path: Path, source: Source) -> list[Record]:
    """Read a Parquet or Arrow file. Class names that `datasets` wrote into the file become the column `label_text`."""
    table = table_in(path)
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    column = next((name for name in source.label_columns or () if name in table.column_names), None)
    names = dict(enumerate(features.get(column, {}).get("names", ())))
    rows = without_inner_nulls(table.to_pylist())
    return [{"label_text": names.get(row[column])} | row for row in rows] if column and names else rows


# Where a folder has the same rows in two formats, the earlier one here is read.
READERS: dict[str, Callable[[Path, Source], list[Record]]] = {
    ".parquet": _columnar,
    ".arrow": _columnar,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": delimited,
    ".tsv": delimited,
    ".xlsx": spreadsheet,
    ".txt": _lines,
    ".md": document,
    ".markdown": document,
}
