"""Turns a row of any shape into plain texts, in which a person can be looked for."""

import html
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote

import regex

from unlearn_lab.data.source import plain
from unlearn_lab.data.subjects import folded, words_of

Cell = tuple[str, str]  # its column, and its text
_NAME_PARTS = ("(first|given|fore)_?names?", "middle_?(names?|initial)", "(last|family|sur)_?name")
_INVISIBLE = regex.compile(r"\p{Cf}")
_ALIKE = str.maketrans("\u2018\u2019\u02bc\u2010\u2011\u2012", "'''---")
_ASCII_SIGNS = {code: " " for code in range(128) if not chr(code).isalnum()}


def cells_in(row: Mapping[Any, Any]) -> list[Cell]:
    """List the texts in a row's cells, however they are nested. A first and a last name become the one cell `name`."""
    cells, parts = [], []
    for key, value in row.items():
        column, part = _column(key)
        for text in _texts(value):
            if part is None:
                cells.append((column, text))
            else:
                parts.append((part, text))
    return [*cells, ("name", " ".join(text for _, text in sorted(parts)))] if parts else cells


@cache
def _column(key: Any) -> tuple[str, int | None]:
    name = plain(key)
    return name, next((at for at, part in enumerate(_NAME_PARTS) if re.fullmatch(part, name.replace("-", "_"))), None)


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
    """Write the text in one Unicode form, with no invisible characters, and with the escapes of the web undone."""
    text = html.unescape(text) if "&" in text else text
    text = unquote(text) if "%" in text else text
    text = re.sub(r"\\[nrt]", "\n", text) if "\\" in text else text
    return text if text.isascii() else _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).translate(_ALIKE)


def spaced(text: str) -> str:
    """Reduce the text to its words, in lower case and with no accents, each between two spaces: ` jose nash `."""
    words = text.lower().translate(_ASCII_SIGNS).split() if text.isascii() else words_of(folded(text))
    return f" {' '.join(words)} "
