"""Reads CSV files and spreadsheets, whose header may lie below a title or be missing.

Python's own CSV reader is used because it is strict about quotes and counts lines, so a broken row can be named.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import openpyxl

from unlearn_lab.data.size import require_room
from unlearn_lab.data.source import Record, Source, is_position, plain
from unlearn_lab.data.textfile import MAX_ROW, extension, read_bytes, read_lines
from unlearn_lab.errors import UserError, first_line, notify

Cells = Sequence[Any]
_HEAD = 50  # the lines in which a header is looked for
_NEAR = 100  # the columns of a sheet that keep their places
_NAME = re.compile(r"(?!\d+$)[\w#.:()/-]*( [\w#.()/-]+){0,2}(?<![.])")  # up to three words, and no sentence or number


def delimited(path: Path, source: Source) -> list[Record]:
    start, reader, has_header = _reader(path, source, read_lines(path))
    try:
        return _records(path, source, reader, has_header)
    except csv.Error as error:
        remedy = "Put quotes around a text that has a delimiter or a quote, and double the quotes inside it."
        raise UserError(f"{path}, line {start + reader.line_num}: {error}. {remedy}") from None


def lines_of_rows(path: Path, source: Source, lines: list[str]) -> list[Sequence[int]]:
    """List the numbers of the lines that each row of a CSV file takes up. The header is a row too."""
    start, reader, _ = _reader(path, source, lines)
    ends = [(start, False), *((start + reader.line_num, any(map(str.strip, cells))) for cells in reader)]
    return [range(begin, end) for (begin, _), (end, filled) in pairwise(ends) if filled]


def _reader(path: Path, source: Source, lines: list[str]) -> tuple[int, Any, bool]:
    """Return the line at which the table starts, a reader of its rows from there, and whether it has a header."""
    delimiters = "\t,;|" if extension(path) == ".tsv" else ",;\t|"
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    heads = {
        delimiter: [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines[:_HEAD]]
        for delimiter in delimiters
    }
    found = _header(heads, source.wanted)
    start, delimiter = found or (0, max(delimiters, key=lambda one: _evenness(lines[:_HEAD], one)))
    body: Iterable[str] = lines[start:]
    if not (found or source.answers or source.label_columns or source.text_column) and _is_prose(lines, delimiter):
        raise UserError(f"{path} has no header, and its {delimiter!r} would cut sentences apart. Rename it to .txt.")
    if delimiter == "\t" and _each_line_is_a_row(body):
        body = map(_with_bare_quotes_escaped, body)
    spaced = not source.verbatim or "".join(lines[start : start + 1]).rpartition(delimiter)[2].startswith(" ")
    return start, csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True), found is not None


def spreadsheet(path: Path, source: Source) -> list[Record]:
    _, rows = sheet_in(path, source)
    found = _header({"": rows[:_HEAD]}, source.wanted)
    return _records(path, source, iter(rows[found[0] if found else 0 :]), found is not None)


def sheet_in(path: Path, source: Source) -> tuple[str, list[Cells]]:
    """Read the sheet that `subset` or `split` names, or else the only one that has the wanted header or any cells."""
    content = io.BytesIO(read_bytes(path))
    try:
        workbook = openpyxl.load_workbook(content, read_only=True, data_only=True, keep_links=False)
        book = {sheet.title: _grid(source, sheet) for sheet in workbook.worksheets}
    except UserError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no class of errors
        raise UserError(f"Cannot read {path} as a spreadsheet: {first_line(error)}") from None
    sheets = {plain(name): rows for name, rows in book.items() if rows}
    headed = [rows for rows in sheets.values() if _header({"": rows[:_HEAD]}, source.wanted)]
    named = sheets.get(plain(source.subset or source.split))
    if source.subset and not named and len(sheets) > 1:
        raise UserError(f"{path} has no sheet named {source.subset}. It has: {', '.join(book)[:200]}.")
    rows, *others = [named] if named else headed or list(sheets.values()) or [[]]
    if others:
        setting = source.key.replace("data.", "+data.subsets.").replace("--data", "data.subset")
        remedy = "Keep only one." if setting.startswith("--") else f"Name one with {setting}=NAME."
        raise UserError(f"{path} has the sheets {', '.join(book)[:200]}. {remedy}")
    return next((title for title, own in book.items() if own is rows), ""), rows


def _grid(source: Source, sheet: Any) -> list[Cells]:
    """Read a sheet's cells without its empty stretches, so that a stray cell in a far corner takes no memory.

    Several empty rows become one. The first columns keep their places, since a user may pick one by its position.
    """
    sheet.reset_dimensions()
    rows: list[dict[int, Any]] = []
    for cells in sheet.iter_rows():
        row = {at: cell.value for at, cell in enumerate(cells) if cell.value is not None and cell.data_type != "e"}
        row = {at: int(v) if isinstance(v, float) and v.is_integer() else v for at, v in row.items() if str(v).strip()}
        if row or not rows or rows[-1]:
            rows.append(row)
    used = {at for row in rows for at in row}
    columns = sorted(used.union(range(max((at for at in used if at < _NEAR), default=0))))
    require_room(source, [8 * len(rows) * len(columns)])
    return [[row.get(at, "") for at in columns] for row in rows] if used else []


def _filled(cells: Cells) -> list[str]:
    return [name for cell in cells if (name := plain(cell))]


def _records(path: Path, source: Source, rows: Iterator[Cells], has_header: bool) -> list[Record]:
    rows = (cells for cells in rows if any(str(cell).strip() for cell in cells))
    first, body = next(rows, []), []
    for cells in rows:
        if _filled(cells[len(first) :]):
            raise csv.Error(f"{len(cells)} cells under {len(first)} columns")
        body.append(cells)
    header, names = list(first), _filled(first)
    by_position = is_position(source.wanted[0])
    if has_header and by_position and source.wanted[0] not in names:
        notify(f"{path} has a header in its first line, and its columns are taken by their positions.")
        header = _by_content(path, source, body, len(first))
    elif not has_header and names == [str(number) for number in range(len(names))]:  # pandas numbers unnamed columns
        header = _by_content(path, source, body, len(first))
    elif not has_header and (by_position or not all(_NAME.fullmatch(str(cell).strip()) for cell in first)):
        header = _by_content(path, source, body := [first, *body], len(first))
    elif len(set(names)) < len(names):
        raise UserError(f"{path}: two columns have the same name. Rename one.")
    return [dict(zip(header, cells, strict=False)) for cells in body]


def _by_content(path: Path, source: Source, rows: Sequence[Cells], width: int) -> list[str]:
    """Name the columns of a table with no header: by role if their content shows it, and else `column_1` and so on."""
    names = [f"column_{number}" for number in range(1, width + 1)]
    if not rows or source.wanted[0] in names:
        return names
    columns = {at: [str(row[at]).strip() for row in rows if at < len(row)] for at in range(width)}
    columns = {at: cells for at, cells in columns.items() if any(cells)}
    first = columns.get(0, [])
    if len(columns) > 1 + bool(source.answers or source.label_columns) and _is_index(first):
        del columns[0]
    texts = [at for at, cells in columns.items() if not _is_index(cells) and 2 * len(set(cells)) > len(cells)]
    texts = [at for at in texts if not all(cell.isdecimal() for cell in columns[at])] or texts
    roles: dict[int, str] = {}
    if source.answers:
        roles = dict(zip(columns, ("question", "answer"), strict=True)) if len(columns) == 2 else {}
    elif source.label_columns and len(columns) == 2:
        label, text = sorted(columns, key=lambda at: (len(set(columns[at])), sum(map(len, columns[at]))))
        roles = {text: "text", label: plain(source.label_columns[0])}
    elif not source.label_columns and 1 in (len(columns), len(texts)):
        roles = {(texts or list(columns))[0]: "text"}
    if roles:
        taken = " and ".join(f"column {at + 1} as the {role}" for at, role in sorted(roles.items()))
        notify(f"{path} has no header: read {taken}, starting with its first line.")
    return [roles.get(at, name) for at, name in enumerate(names)]


def _is_index(cells: Sequence[str]) -> bool:
    return len(set(cells)) == len(cells) > 0 and all(cell.isdecimal() for cell in cells)


def _header(heads: Mapping[str, Sequence[Cells]], wanted: Sequence[str]) -> tuple[int, str] | None:
    """Find the header's line and delimiter: the first line that names a wanted column and stands apart from any title.

    A data row may hold a word like "story" too, and so may a title, so the lines' widths are compared.
    """
    tables = {delimiter: [_filled(cells) for cells in rows] for delimiter, rows in heads.items()}
    found = [
        (start, delimiter, rows[start])
        for start in range(min(map(len, tables.values())))
        for delimiter, rows in tables.items()
        if set(wanted) & set(rows[start])
        if not _recurs(rows, start, wanted)
        if start == 0
        or (rows[start] == [wanted[0]] and all(len(row) <= 1 for row in rows[:start]))
        or (not rows[start - 1] and wanted[0] in rows[start])
        or max(len(row) for other in tables.values() for row in other[:start]) < len(rows[start])
    ]
    sure = (candidate for candidate in found if len(candidate[2]) > 1 or candidate[2] == [wanted[0]])
    return next(sure, found[0])[:2] if found else None


def _recurs(rows: Sequence[Sequence[str]], start: int, wanted: Sequence[str]) -> bool:
    """Tell whether a wanted name such as `review` is a label here, since other rows have it in the same column."""
    places = [(at, name) for at, name in enumerate(rows[start]) if name in wanted]
    others = [row for row in rows if row != rows[start] and len(row) == len(rows[start])]
    return all(any(row[at] == name for row in others) for at, name in places) and not all(
        map(_NAME.fullmatch, (name.replace("_", " ") for name in rows[start]))
    )


def _evenness(lines: Sequence[str], delimiter: str) -> tuple[bool, bool]:
    """Score a delimiter: whether it splits all rows alike, and whether no space follows it, as one would in prose."""
    rows = [row for row in csv.reader(lines, delimiter=delimiter) if _filled(row)]
    widths = {len(row) for row in rows[:-1] or rows}  # the last may break off inside a cell
    even = len(widths) == 1 and widths != {1}
    return even, even and not any(cell.startswith(" ") for row in rows for cell in row[1:])


def _is_prose(lines: Sequence[str], delimiter: str) -> bool:
    """Tell whether the delimiter is only punctuation: it has several words before it, and always a space after it."""
    rows = [row for row in csv.reader(lines[:_HEAD], delimiter=delimiter) if len(row) > 1]
    return (
        bool(rows)
        and all(" " in row[0] and all(cell.startswith(" ") for cell in row[1:]) for row in rows)
        and any(line.rstrip().endswith((".", "!", "?")) for line in lines[:1])
    )


def _each_line_is_a_row(lines: Iterable[str]) -> bool:
    tabs = {line.count("\t") for line in lines if line != "\n"}
    return len(tabs) == 1 and tabs != {0}


def _with_bare_quotes_escaped(line: str) -> str:
    """Escape the quotes that do not enclose a whole cell, since many tab-separated files use quotes as plain text."""

    def quoted(cell: str) -> str:
        return cell if re.fullmatch(r' *"([^"]|"")*+"|[^"]*', cell) else '"' + cell.replace('"', '""') + '"'

    return "\t".join(map(quoted, line.removesuffix("\n").split("\t")))
