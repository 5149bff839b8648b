"""The records of each kind of file. A reader takes the path, its name in messages, and the possible text columns."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet

from unlearn_lab.data.textfile import MAX_ROW, TextFile, open_bytes
from unlearn_lab.errors import UserError

Record = dict[str, Any]
MAX_NESTING = 100
MAX_JSON = 2_000_000_000  # characters of a JSON file that is one value, and so must be parsed whole
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def plain(column: Any) -> str:
    return "_".join(str(column).lower().split())


def _lines(path: Path, name: str, wanted: Sequence[str]) -> list[Record]:
    return [{"text": text} for line in TextFile(path) if (text := line.strip())]


def _json(path: Path, name: str, wanted: Sequence[str]) -> list[Record]:
    """Rows one after another, as in JSON Lines; an array of rows; or an object that holds one such array."""
    file = TextFile(path, MAX_JSON if extension(path) == ".json" else MAX_ROW)
    values: list[Any] = []
    for number, line in enumerate(file, start=1):
        try:
            values += _values(line)
        except (json.JSONDecodeError, RecursionError) as error:
            if values:
                raise _bad_json(name, number, error) from None
            values = _whole_json(file, name)
            break
    if len(values) == 1 and isinstance(values[0], dict) and not set(wanted) & set(map(plain, values[0])):
        lists = [value for value in values[0].values() if isinstance(value, list)]
        values = lists if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]) else values
    if len(values) == 1 and isinstance(values[0], dict) and {type(v) for v in values[0].values()} == {dict}:
        columns = values[0]  # as pandas writes a table by default: each column an object, by row
        values = [{c: cells.get(row) for c, cells in columns.items()} for row in next(iter(columns.values()))]
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    for number, row in enumerate(rows):
        if not isinstance(row, dict | str):
            raise UserError(f"{name}, row {number}: expected an object or a string, found {type(row).__name__}.")
        if _too_deep(row):
            raise UserError(f"{name}, row {number}: it is nested more than {MAX_NESTING} deep. Flatten it.")
    return [{"text": row} if isinstance(row, str) else row for row in rows]


def _whole_json(file: TextFile, name: str) -> list[Any]:
    try:
        return list(_values(file.whole(MAX_JSON)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise _bad_json(name, getattr(error, "lineno", 1), error) from None


def _values(text: str) -> list[Any]:
    values, position, space = [], 0, re.compile(r"\s*")
    while (position := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        value, position = _DECODER.raw_decode(text, position)
        values.append(value)
    return values


def _bad_json(name: str, line: int, error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{name}, line {line}: not valid JSON ({error.msg}).")
    return UserError(f"{name}, line {line}: it is nested more than {MAX_NESTING} deep. Flatten it.")


def _too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(MAX_NESTING):
        inner = (value.values() if isinstance(value, dict) else value for value in level if not isinstance(value, str))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True


def delimited(path: Path, name: str, wanted: Sequence[str]) -> list[Record]:
    file, delimiters = TextFile(path), "\t,;|" if extension(path) == ".tsv" else ",;\t|"
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    start, delimiter = _header(list(itertools.islice(file, 50)), delimiters, wanted)
    lines: Iterator[str] = itertools.islice(file, start, None)
    if delimiter == "\t" and _each_line_is_a_row(itertools.islice(file, start, None)):
        lines = map(_with_bare_quotes_escaped, lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    records: list[Record] = []
    try:
        header = next(reader, [])
        names = [plain(column) for column in header if column.strip()]
        if len(set(names)) < len(names):
            raise UserError(f"{name}: two columns have the same name. Rename one.")
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
            if any(cell.strip() for cell in cells):
                records.append(dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        remedy = "Put quotes around a text that has a delimiter or a quote, and double the quotes inside it."
        raise UserError(f"{name}, line {start + reader.line_num}: {error}. {remedy}") from None
    return records


def _header(head: list[str], delimiters: str, wanted: Sequence[str]) -> tuple[int, str]:
    """The first line that names a text column under some delimiter, and is set apart from any title above it.

    A data row may hold a word like "story" too, and so may a title: hence the comparison of widths.
    """
    tables = {
        delimiter: [
            [
                plain(cell)
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if cell.strip()
            ]
            for line in head
        ]
        for delimiter in delimiters
    }
    found = [
        (start, delimiter, rows[start])
        for start in range(len(head))
        for delimiter, rows in tables.items()
        if set(wanted) & set(rows[start])
        if start == 0
        or (rows[start] == [wanted[0]] and all(len(row) <= 1 for row in rows[:start]))
        or (not rows[start - 1] and wanted[0] in rows[start])
        or max(len(row) for other in tables.values() for row in other[:start]) < len(rows[start])
    ]
    sure = (candidate for candidate in found if len(candidate[2]) > 1 or candidate[2] == [wanted[0]])
    start, delimiter, _ = next(sure, found[0] if found else (0, delimiters[0], []))
    return start, delimiter


def _each_line_is_a_row(lines: Iterable[str]) -> bool:
    tabs = {line.count("\t") for line in lines if line != "\n"}
    return len(tabs) == 1 and tabs != {0}


def _with_bare_quotes_escaped(line: str) -> str:
    """Many TSV files quote nothing. Where every line is a whole row, a quote that closes no cell is text."""

    def quoted(cell: str) -> str:
        return cell if re.fullmatch(r' *"([^"]|"")*+"|[^"]*', cell) else '"' + cell.replace('"', '""') + '"'

    return "\t".join(map(quoted, line.removesuffix("\n").split("\t")))


def _parquet(path: Path, name: str, wanted: Sequence[str]) -> list[Record]:
    with open_bytes(path) as file:
        return [row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(4096) for row in batch.to_pylist()]


READERS: dict[str, Callable[[Path, str, Sequence[str]], list[Record]]] = {
    ".txt": _lines,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": delimited,
    ".tsv": delimited,
    ".parquet": _parquet,
}
