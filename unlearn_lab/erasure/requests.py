"""Reads the file of requests, which has an `id` and some identifiers for each person."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import regex

from unlearn_lab.data.read import read_table
from unlearn_lab.data.source import Source
from unlearn_lab.erasure.cells import cells_in, spaced
from unlearn_lab.errors import UserError, notify

MOST_REQUESTS, LONGEST = 100_000, 200  # the latter in characters, of an identifier or an id
TITLES = ("mr", "mrs", "ms", "miss", "mx", "dr", "prof")
EMAIL = regex.compile(r"(?<![\w.+'-])\w[\w.+'-]*@[\w-]+(?:\.[\w-]+)+")
# The last words of the names of columns that describe a request, or a large group of people.
_NOT_IDENTIFYING = re.compile(
    r"^$|^unnamed|(^|_)(date|time|timestamp|received|requested|created|at|on|due|deadline|status|state|reason|type"
    r"|notes?|comments?|channel|basis|verified|country|city|town|region|language|gender|age|title)$"
)
_IDENTIFYING = re.compile(
    r"^(?!.*(compan|employer|organi[sz]|assign|agent|handle[dr]|_by$|reporter|manager|ticket|zip|post_?code))"
    r".*(name|alias|aka|known|spelling|person|who|customer|client|subject|mail|phone|tel|mobile|ident|(^|_)(id|no|nr)$"
    r"|number|account|user|login|handle|address|street|iban|passport|ssn|card|contact)"
)
_EMPTY = re.compile(r" (|n a|na|nan|none|null|nil|unknown|yes|no|true|false|tbd|not \w+|\w) ")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:.+Z-]*)?|\d\d?([./])\d\d?\2\d{4}")


class Identifier(NamedTuple):
    """One thing by which a person is known. Its `kind` is `email`, `number`, `code` or `name`.

    One that may well be another person's too is not `sure`, and gives only near matches.
    """

    kind: str
    text: str
    column: str = ""
    sure: bool = True


@dataclass(frozen=True)
class Request:
    id: str
    identifiers: tuple[Identifier, ...]


def read_requests(path: Path) -> list[Request]:
    table = read_table(source := Source("--requests", str(path), text_column="id"))
    if "id" not in table:
        raise UserError(f"{source} has no column named id. Give each request one, such as a ticket's number.")
    if len(table) > MOST_REQUESTS:
        raise UserError(f"{source} has more than {MOST_REQUESTS:,} requests, which is the limit.")
    if unread := [column for column in table if _NOT_IDENTIFYING.search(column)]:
        notify(f"{source}: these columns identify nobody, so they are not searched for: {', '.join(unread)}.")
    requests: dict[str, Request] = {}
    for number, row in enumerate(table.drop(columns=unread).to_dict("records")):
        request = _request(where := f"{source}, row {number}", row)
        if requests.setdefault(request.id, request) != request:
            raise UserError(f"{where}: an earlier row has its id too. Put a person's further spellings in one row.")
    if weak := sorted({one.column for own in requests.values() for one in own.identifiers if not one.sure}):
        notify(f"{source}: some cells may fit other people too, so they give only near matches, in: {', '.join(weak)}.")
    return [*requests.values()]


def _request(where: str, row: dict[Any, Any]) -> Request:
    cells = cells_in(row)
    found = tuple(dict.fromkeys(one for column, text in cells if column != "id" for one in _identifiers(column, text)))
    if not (own := dict(cells).get("id")):
        raise UserError(f"{where}: it has no id.")
    if not found:
        raise UserError(f"{where}: it has no name, address or number to look for. Add one in a column beside its id.")
    if max(len(own), *(len(one.text) for one in found)) > LONGEST:
        raise UserError(f"{where}: a cell has over {LONGEST} characters, so it is no identifier. Remove that column.")
    names = {word for one in found if one.kind == "name" for word in spaced(one.text).split() if len(word) > 2}
    if "@" in own or names & {*spaced(own).split()} or without_people(own, [Request(own, found)]) != own:
        raise UserError(f"{where}: its id names the person, and ids go into the record. Use a ticket's number.")
    if any(map(_is_particular, found)):
        found = tuple(one._replace(sure=_is_particular(one)) for one in found)
    return Request(own, found)


def _is_particular(one: Identifier) -> bool:
    """Tell an address, a full name or the like from a first name alone, and from a cell of an unknown column."""
    alone = one.kind == "name" and len(spaced(one.text).split()) == 1 and one.text.upper() != one.text.lower()
    return one.kind == "email" or (bool(_IDENTIFYING.search(one.column)) and not alone)


def _identifiers(column: str, cell: str) -> Iterator[Identifier]:
    """Split a cell such as `Dr. Bo Nash <bo@example.com>; B. Nash` into its identifiers."""
    yield from (Identifier("email", address, column) for address in EMAIL.findall(cell))
    for part in re.split(r"[;|\n]", EMAIL.sub(";", cell.replace("mailto:", ""))):
        text = re.sub(rf"(?i)^({'|'.join(TITLES)})\.? (?=\S+ )", "", " ".join(part.split()).strip(' <>,"'))
        if re.fullmatch(r"\d(\.\d+)?[eE]\+\d+", text):
            raise UserError(f"A spreadsheet has rounded a number in the requests' column {column}. Save it as text.")
        if re.fullmatch(r"[+#(]*\d[\d ()./-]*", text):
            yield from [Identifier("number", text, column)] * (not _DATE.fullmatch(text))
        elif not (_EMPTY.fullmatch(spaced(text)) or _DATE.fullmatch(text) or text in ("and", "or")):
            is_handle = " " not in text and re.search("user|login|handle|account", column)
            yield Identifier("code" if is_handle or re.search(r"[\d_@/]", text) else "name", text, column)


def without_people(text: str, requests: Sequence[Request]) -> str:
    """Replace with `<person>` each part of a path or a command that holds an identifier, however that is spelt."""
    squeezed = spaced(text).replace(" ", "")
    for one in (one for request in requests for one in request.identifiers):
        words = spaced(one.text.partition("@")[0] if one.kind == "email" else one.text).split()
        if len("".join(words)) > (4 if one.kind == "number" else 2) and all(word in squeezed for word in words):
            forms = "|".join(r"[\W_]*".join(map(regex.escape, order)) for order in (words, words[::-1]))
            whole = regex.compile(rf"(?<![^\W_])(?:{forms})(?![^\W_])")
            text = regex.sub(
                r"[^/\\=,]+", lambda part, whole=whole: "<person>" if whole.search(spaced(part[0])) else part[0], text
            )
    return text
