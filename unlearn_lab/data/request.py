"""A deletion request: a file of row numbers."""

import json
import re
from pathlib import Path

from unlearn_lab.data.read import READ_ERRORS, read_text
from unlearn_lab.errors import UserError, first_line, notify


def read_request(location: str) -> list[int]:
    """Row numbers from 0: one a line, with or without a header; or all on one line; or a JSON array."""
    where = f"forget.file={location}"
    try:
        text = read_text(Path(location).expanduser()).strip()
        if text.startswith("["):
            text = "\n".join(map(json.dumps, json.loads(text)))
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {where}: {first_line(error)}") from None
    entries = [line.strip(' \t,;"') for line in (text.split("\n") if "\n" in text else re.split(r"[,;\s]+", text))]
    entries = [entry for entry in entries if entry]
    if entries and not re.search(r"\d", entries[0]):
        del entries[0]
    if odd := [entry for entry in entries if not re.fullmatch(r"-?\d{1,18}(\.0+)?", entry)]:
        raise UserError(f"{where}: {odd[0][:40]!r} is not a row number. Put one whole number on each line.")
    rows = sorted({int(entry.partition(".")[0]) for entry in entries})
    if not rows:
        raise UserError(f"{where} names no rows, so the forget set is empty.")
    if len(rows) < len(entries):
        notify(f"{where} repeats {len(entries) - len(rows)} of its row numbers. Each row is forgotten once.")
    return rows
