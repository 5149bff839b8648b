"""Finds the rows that surely mention each request's person.

One pass of the Aho-Corasick algorithm over each row's bare letters and digits finds the few rows that may mention an
identifier, however many identifiers there are. Only those rows are read closely.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ahocorasick
import regex

from unlearn_lab.erasure.cells import Cell, cells_in, normal, spaced
from unlearn_lab.erasure.mentions import OTHER_SPELLING, SURE, Usage, is_short, mention_of, name_words, orders_of
from unlearn_lab.erasure.requests import Identifier, Request

_SAMPLED = 10_000  # the rows from which the usage of words is learned


class Near(NamedTuple):
    """A row that may mention a person. Its `words` are personal data."""

    column: str
    reason: str
    words: str


@dataclass(eq=False)
class Found:
    """A request with its `rows`, which are removed, and its `near` matches, which stay unless they are `accepted`.

    `names` are further names that the person's rows give them.
    """

    request: Request
    rows: list[int] = field(default_factory=list)
    near: dict[int, Near] = field(default_factory=dict)
    accepted: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)


class Corpus:
    """Holds the rows, each also as its bare `words`."""

    def __init__(self, rows: Sequence[dict[Any, Any]]) -> None:
        self.rows = rows
        self.words = [spaced(" ".join([text for _, text in cells_in(row)])) for row in rows]
        self.usage = Usage(cell for row in rows[:: len(rows) // _SAMPLED + 1] for cell in cells_in(row))

    def cells(self, number: int) -> list[Cell]:
        return cells_in(self.rows[number])

    def around(self, number: int, phrase: str) -> str:
        before, found, after = self.words[number].partition(phrase)
        return " ".join([*before.split()[-2:], found.strip(), *after.split()[:3]])

    def column_with(self, number: int, fits: Callable[[str], Any]) -> str:
        """Name the row's first column whose bare words fit, or none if it takes several to fit."""
        return next((column for column, text in self.cells(number) if fits(spaced(text))), "")


def _automaton(phrases: Iterable[str]) -> Any:
    automaton = ahocorasick.Automaton()
    for phrase in phrases:
        automaton.add_word(phrase, phrase)
    automaton.make_automaton()
    return automaton


def hits_in(texts: Iterable[str], phrases: Iterable[str]) -> Iterator[tuple[int, set[str]]]:
    """Yield the number of each text that holds any of the phrases, with those phrases."""
    automaton = _automaton(phrases)
    for number, text in enumerate(texts if len(automaton) else ()):
        if found := {phrase for _, phrase in automaton.iter(text)}:
            yield number, found


def search(corpus: Corpus, requests: Sequence[Request]) -> list[Found]:
    """Find each request's rows, and the near matches that have all of an identifier's letters."""
    found, wanted = [Found(request) for request in requests], defaultdict(list)
    for own in found:
        for one in (one for one in own.request.identifiers if not is_short(one)):
            for order in orders_of(name_words(one.text)) if one.kind == "name" else [(one.text,)]:
                wanted[spaced(" ".join(order)).replace(" ", "")].append((own, one))
    for number, forms in hits_in((words.replace(" ", "") for words in corpus.words), wanted):
        cells = corpus.cells(number)
        for form in sorted(forms):
            for own, one in wanted[form]:
                how, column, words = mention_of(one, cells, corpus.usage) or _loosely(corpus, number, one, form)
                if how == SURE:
                    own.rows.append(number)
                elif how:
                    own.near.setdefault(number, Near(column, how, words))
    _short_numbers(corpus, found)
    for own in found:
        own.rows = sorted({*own.rows})
    return found


def _loosely(corpus: Corpus, number: int, one: Identifier, form: str) -> tuple[str, str, str]:
    """Find the identifier's letters as whole words, with any accents and any signs between them."""
    whole = regex.compile(" " + " ?".join(map(regex.escape, form)) + r"(?![^\W\d]|(?<=\d)\d)").search
    if one.text.casefold() in corpus.usage.words or not (found := whole(corpus.words[number])):
        return "", "", ""
    return OTHER_SPELLING, corpus.column_with(number, whole), corpus.around(number, found[0].strip())


def _short_numbers(corpus: Corpus, found: Sequence[Found]) -> None:
    """Match a short number where it fills the column of the same name. In other cells it is at most a near match."""
    wanted = defaultdict(list)
    for own in found:
        for one in filter(is_short, own.request.identifiers):
            wanted[spaced(one.text)].append((own, one))
    for number, phrases in hits_in(corpus.words, wanted):
        cells = {column: spaced(text) for column, text in corpus.cells(number)}
        for phrase in sorted(phrases):
            column = next((column for column, words in cells.items() if phrase in words), "")
            for own, one in wanted[phrase]:
                if cells.get(one.column) == phrase and one.sure:
                    own.rows.append(number)
                elif len(phrase.strip()) > 2 or (one.sure and one.column not in cells and phrase in cells.values()):
                    own.near.setdefault(
                        number, Near(column, "has the number, which may mean something else", phrase.strip())
                    )


def outside_of_rows(lines: Sequence[str], kept: Iterable[str], requests: Sequence[Request]) -> tuple[str, int] | None:
    """Find an identifier that a file's `lines` have more often than the bare words of its `kept` rows do.

    It then stands where no row is read, as in a title or a key. Return the request's id, and the first line with it.
    """
    owners = {
        spaced(" ".join(order)): (request.id, one)
        for request in requests
        for one in request.identifiers
        if one.sure and not is_short(one)
        for order in (orders_of(name_words(one.text)) if one.kind == "name" else [(one.text,)])
    }
    automaton, spare, first = _automaton(owners), Counter[Any](), dict[Any, int]()
    for number, line in enumerate(lines if owners else (), start=1):
        for _, phrase in automaton.iter(spaced(normal(line))):
            spare[owners[phrase]] += 1
            first.setdefault(owners[phrase], number)
    spare.subtract(owners[phrase] for words in (kept if spare else ()) for _, phrase in automaton.iter(words))
    return next(((owner[0], first[owner]) for owner in +spare), None)
