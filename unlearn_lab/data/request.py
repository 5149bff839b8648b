"""A deletion request: a file of row numbers."""

import json
import re
from pathlib import Path

from unlearn_lab.data.formats import delimited, plain
from unlearn_lab.data.read import READ_ERRORS, whole_number
from unlearn_lab.data.textfile import TextFile
from unlearn_lab.errors import UserError, first_line, notify


def read_request(location: str) -> list[int]:
    """Row numbers from 0: one a line; a table's column `row`; all on one line; or a JSON array."""
    where = f"forget.file={location}"
    try:
        text = TextFile(path := Path(location).expanduser()).whole().strip()
        if text.startswith("["):
            text = "\n".join(map(json.dumps, json.loads(text)))
        elif re.search(r'(?im)(^|[,;\t|])[ "]*row[ "]*($|[,;\t|])', text):
            records = delimited(path, where, ["row"])
            text = "".join(f"{value}\n" for record in records for name, value in record.items() if plain(name) == "row")
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {where}: {first_line(error)}") from None
    entries = [line.strip(' \t,;"') for line in (text.split("\n") if "\n" in text else re.split(r"[,;\s]+", text))]
    entries = [entry for entry in entries if entry]
    if entries and not re.search(r"\d", entries[0]):
        del entries[0]
    if odd := [entry for entry in entries if whole_number(entry) is None]:
        raise UserError(f"{where}: {odd[0][:40]!r} is not a row number. Put one whole number on each line.")
    rows = sorted({whole_number(entry) or 0 for entry in entries})
    if not rows:
        raise UserError(f"{where} names no rows, so the forget set is empty.")
    if len(rows) < len(entries):
        notify(f"{where} repeats {len(entries) - len(rows)} of its row numbers. Each row is forgotten once.")
    return rows
