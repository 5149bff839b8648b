"""Reads a deletion request, which is a file of the numbers of the rows to forget."""

import json
import re
from pathlib import Path

from unlearn_lab.data.formats import READERS
from unlearn_lab.data.labels import whole_number
from unlearn_lab.data.read import READ_ERRORS
from unlearn_lab.data.size import require_room, sizes_in
from unlearn_lab.data.source import Source, plain
from unlearn_lab.data.tables import delimited
from unlearn_lab.data.textfile import extension, read_lines
from unlearn_lab.errors import UserError, first_line, notify

# On one line, 1,000 may be one number or two. 17,140,311 is taken for three, unless a group starts with 0.
_THOUSANDS = re.compile(r"(?<![\d,])[1-9]\d{0,2}(,\d{3}(?![\d]|,\d)|(,\d{3})*[, ]0\d\d(?!\d))")
_INDEXED = re.compile(r"([,;\t])[^,;\t\n]*(\n+\d+\1[^,;\t\n]+)+")  # one column, as pandas writes it with its index


def read_request(location: str, max_gb: float = Source.max_gb) -> list[int]:
    """Read row numbers, counted from 0. They may be one to a line, all on one line, a column `row`, or a JSON array."""
    source = Source("forget.file", location, text_column="row", max_gb=max_gb)
    try:
        entries = [entry for line in _entries(source) if (entry := line.strip(' \t,;"'))]
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {source}: {first_line(error)}") from None
    if odd := [at for at, entry in enumerate(entries, start=1) if whole_number(entry) is None]:
        raise UserError(f"{source}: its entry {odd[0]} is not a row number. Put one on each line, in digits alone.")
    rows = sorted({whole_number(entry) or 0 for entry in entries})
    if not rows:
        raise UserError(f"{source} names no rows, so the forget set is empty.")
    if len(rows) < len(entries):
        notify(f"{source} repeats {len(entries) - len(rows)} of its row numbers. Each row is forgotten once.")
    return rows


def _entries(source: Source) -> list[str]:
    path = Path(source.location).expanduser()
    require_room(source, sizes_in(path))
    if extension(path) in (".xlsx", ".parquet", ".arrow"):
        return _column(READERS[extension(path)](path, source))
    text = "".join(read_lines(path)).strip(" \n")
    if text.startswith("["):
        return [json.dumps(entry) for entry in json.loads(text)]
    if re.search(r'(?im)(^|[,;\t|])[ "]*row[ "]*($|[,;\t|])', text):
        return _column(delimited(path, source))
    if indexed := _INDEXED.fullmatch(text):
        return [line.partition(indexed[1])[2] for line in text.split("\n")[1:]]
    if re.match(r"0\n", text):
        notify(
            f"{source} starts with 0, so row 0 is forgotten. If that line is pandas' header, save with header=False."
        )
    if "\n" not in text and (grouped := _THOUSANDS.search(text)):
        raise UserError(f"{grouped[0]} may be one row number or several. Put one on each line, in digits alone.")
    text = text.strip(" \t\n,;")
    first, *others = text.split("\n") if "\n" in text else re.split(r"[,;\s]+", text)
    return [first, *others] if re.search(r"\d", first) else others  # a first entry with no digit is a header


def _column(records: list[dict[str, object]]) -> list[str]:
    names = [name for name in (records[0] if records else ()) if plain(name)]
    if len(names := [name for name in names if plain(name) == "row"] or names) > 1:
        raise UserError("it has several columns, and none is named row.")
    return [str(record.get(name, "")) for name in names for record in records]
