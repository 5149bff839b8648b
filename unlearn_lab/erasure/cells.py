"""Turns a row of any shape into plain texts, in which a person can be looked for."""

import html
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import regex

from unlearn_lab.data.source import plain
from unlearn_lab.data.subjects import folded, words_of

Cell = tuple[str, str]  # its column, and its text
_NAME_PART = re.compile(
    r"(?P<whose>\w+?_)??(?:((?:first|given|fore|f|vor)_?name|first|pr[eé]nom)|(middle(?:_?name|_initial)?)"
    r"|((?:last|family|sur|l|nach)_?name|last|nom))s?"
)
_ESCAPE = re.compile(r"\\+(?:[nrt]|u((?![dD][89a-fA-F])[\da-fA-F]{4}))")
_INVISIBLE = regex.compile(r"\p{Cf}")
_ALIKE = str.maketrans("\u2018\u2019\u02bc\u2010\u2011\u2012", "'''---")
_ASCII_SIGNS = {code: " " for code in range(128) if not chr(code).isalnum()}


def cells_in(row: Mapping[Any, Any]) -> list[Cell]:
    """List the texts in a row's cells, however they are nested. A first and a last name become the one cell `name`."""
    cells, names = [], dict[str, list[tuple[int, str]]]()
    for (column, part), value in zip(_columns(tuple(row)), row.values(), strict=True):
        for text in _texts(value):
            if part:
                names.setdefault(column, []).append((part, text))
            else:
                cells.append((column, text))
    return cells + [(column, " ".join(text for _, text in sorted(parts))) for column, parts in names.items()]


@lru_cache(maxsize=1024)
def _columns(keys: tuple[Any, ...]) -> list[tuple[str, int]]:
    """Return each key's column, and its place in a name if it holds a part of one. Beside `surname`, `name` does."""
    found = [(name := plain(key), _NAME_PART.fullmatch(name.replace("-", "_"))) for key in keys]
    columns = [(f"{part['whose'] or ''}name", part.lastindex or 0) if part else (name, 0) for name, part in found]
    firsts, lasts = ({name for name, place in columns if place == wanted} for wanted in (2, 4))
    return [(name, place or 2 * (name in lasts - firsts)) for name, place in columns]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):  # a table may hold a conversation as JSON
            value = json.loads(value)
    if isinstance(value, dict | list | tuple):
        for inner in value.items() if isinstance(value, dict) else value:
            yield from _texts(inner)
    elif isinstance(value, bytes):
        yield from _texts(value.decode(errors="replace"))
    elif value is not None and value == value and (text := normal(str(value)).strip()):
        yield text.removesuffix(".0") if text[:-2].isdecimal() else text  # pandas may write the id 7 as 7.0


def normal(text: str) -> str:
    """Write the text in one Unicode form, with no invisible characters, escapes, or UTF-8 that was misread."""
    if "Ã" in text:
        with suppress(UnicodeError):
            text = text.encode("cp1252").decode()
    text = html.unescape(text) if "&" in text else text
    text = unquote(text) if "%" in text else text
    text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else "\n", text) if "\\" in text else text
    return text if text.isascii() else _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).translate(_ALIKE)


def spaced(text: str) -> str:
    """Reduce the text to its words, in lower case and with no accents, each between two spaces: ` jose nash `."""
    words = text.lower().translate(_ASCII_SIGNS).split() if text.isascii() else words_of(folded(text))
    return f" {' '.join(words)} "
