"""Writes the training file again without some rows. A text file keeps every other byte."""

import io
import json
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow.ipc
import pyarrow.parquet

from unlearn_lab.data.formats import END_OF_TEXT, MAX_JSON, READERS, json_values, table_in
from unlearn_lab.data.source import Record, Source
from unlearn_lab.data.tables import lines_of_rows, sheet_in
from unlearn_lab.data.textfile import COMPRESSIONS, extension, read_bytes, read_lines
from unlearn_lab.errors import UserError


def write_without(source: Source, rows: Sequence[Record], removed: Collection[int], out: Path) -> None:
    """Write the file of these `rows` to `out`, in the same format, and check that it has exactly the others."""
    path = Path(source.location)
    write = {".xlsx": _sheet, ".parquet": _table, ".arrow": _table}.get(extension(path), _text)
    content = write(path, source, len(rows), {*removed})
    with COMPRESSIONS.get(path.suffix.lower(), open)(out, "wb") as file:
        file.write(content)
    if _values(READERS[extension(out)](out, source)) != _values(_kept(rows, {*removed})):
        raise UserError(
            f"{source} cannot be written again with its other rows unchanged. Save it as JSON Lines or CSV."
        )


def lines_in(source: Source, path: Path) -> list[str]:
    """Return all of a file's text, whether or not it lies in a row. Parquet and Arrow have only rows."""
    if extension(path) == ".xlsx":
        return [" ".join(map(str, cells)) for cells in sheet_in(path, source)[1]]
    return [] if extension(path) in (".parquet", ".arrow") else read_lines(path, MAX_JSON)


def _values(rows: Iterable[Record]) -> int:
    return hash(tuple(hash(str([cell for cell in row.values() if cell != ""])) for row in rows))


def _kept(things: Iterable[Any], removed: Collection[int]) -> list[Any]:
    return [thing for number, thing in enumerate(things) if number not in removed]


def _text(path: Path, source: Source, count: int, removed: set[int]) -> bytes:
    content, lines = bytes(read_bytes(path, MAX_JSON)), read_lines(path, MAX_JSON)
    # Latin-1 gives each byte a character of its own, so any encoding but UTF-16 is kept without being known.
    encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(content[:2], "latin-1")
    mark, text = re.fullmatch("(?s)(\ufeff|\xef\xbb\xbf|)(.*)", content.decode(encoding)).groups()  # type: ignore[union-attr]
    places: Sequence[Sequence[int]]
    parts, places = (
        re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text),
        [[at] for at, one in enumerate(lines) if one.strip()],
    )
    if extension(path) in (".csv", ".tsv"):
        places = lines_of_rows(path, source, lines)[-count:]
    elif extension(path) in (".json", ".jsonl", ".ndjson"):
        if len(places) != count or count == 1:
            return _json("".join(lines), count, removed).encode()
    elif END_OF_TEXT in text:
        parts = re.split(f"(?<={re.escape(END_OF_TEXT)})", text)
        places = [[at] for at, part in enumerate("".join(lines).split(END_OF_TEXT)) if part.strip()]
    return (mark + "".join(_kept(parts, {at for number in removed for at in places[number]}))).encode(encoding)


def _json(text: str, count: int, removed: set[int]) -> str:
    """Write JSON whose rows are not its lines: an array, an object around one, or a table as pandas writes it."""

    def without(value: Any) -> Any:
        if isinstance(value, list):
            return _kept(value, removed)
        if all(isinstance(column, dict) for column in value.values()):
            if not all(key.isdecimal() for column in value.values() for key in column):
                raise UserError("The JSON file has its rows under keys that are no numbers. Save it as JSON Lines.")
            return {name: dict(_kept(column.items(), removed)) for name, column in value.items()}
        by_row = (name for name, own in value.items() if name != "columns" and isinstance(own, list))
        return value | {name: _kept(value[name], removed) for name in by_row if len(value[name]) == count}

    def written(value: Any, indent: int | None) -> str:
        plain = json.dumps(value, indent=indent, ensure_ascii=text.isascii(), default=lambda number: f"\0{number}\0")
        return re.sub(r'"\\u0000([-+.\deE]+)\\u0000"', r"\1", plain) + "\n"

    values = json_values(text, json.JSONDecoder(parse_float=_Number))
    if len(values) == 1:
        return written(without(values[0]), 2 if "\n" in text.strip() else None)
    return "".join(written(value, None) for value in _kept(values, removed))


class _Number:
    """A number with decimals, which is written back as it was read."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _sheet(path: Path, source: Source, count: int, removed: set[int]) -> bytes:
    """Write the cells' values into a new workbook, since the old one's other sheets and caches may name the people."""
    title, grid = sheet_in(path, source)
    filled = [at for at, cells in enumerate(grid) if any(str(cell).strip() for cell in cells)][-count:]
    book = openpyxl.Workbook()
    book.active.title = title
    for row, cells in enumerate(_kept(grid, {filled[number] for number in removed}), start=1):
        for column, value in ((at, value) for at, value in enumerate(cells, start=1) if value != ""):
            cell = book.active.cell(row, column, value)
            cell.data_type = "s" if isinstance(value, str) else cell.data_type  # or "=1" would become a formula
    book.save(content := io.BytesIO())
    return content.getvalue()


def _table(path: Path, source: Source, count: int, removed: set[int]) -> bytes:
    table, sink = table_in(path), io.BytesIO()
    kept = table.filter([number not in removed for number in range(count)])
    # A column of categories would keep the removed rows' values in its dictionary, so all columns are built anew.
    kept = pyarrow.table(
        [pyarrow.array(own.to_pylist(), own.type) if "dictionary" in str(own.type) else own for own in kept.columns],
        schema=table.schema,
    )
    if extension(path) == ".parquet":
        pyarrow.parquet.write_table(kept, sink)
    else:
        is_file = read_bytes(path, MAX_JSON)[:6] == b"ARROW1"
        with (pyarrow.ipc.new_file if is_file else pyarrow.ipc.new_stream)(sink, kept.schema) as writer:
            writer.write_table(kept)
    return sink.getvalue()
