"""Finds the rows that may mention a person under another spelling, for the user to decide on."""

import bisect
import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import regex
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist

from unlearn_lab.data.subjects import CODE, names_in
from unlearn_lab.erasure.cells import spaced
from unlearn_lab.erasure.mentions import OTHER_SPELLING, SURE, mention_of, name_words
from unlearn_lab.erasure.requests import TITLES, Identifier
from unlearn_lab.erasure.search import Corpus, Found, Near, hits_in
from unlearn_lab.errors import UserError

MOST_ALONE, MOST_READ = 20, 1_000  # a part of a name says little if more rows have it alone, or at all
_ACCENTS = regex.compile("[\u0300-\u036f]")
_TYPED_IN_FULL = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})


def add_near_matches(corpus: Corpus, found: Sequence[Found]) -> None:
    """Add each request's near matches. A row that is removed anyway is none."""
    counts = Counter(itertools.chain.from_iterable(map(str.split, corpus.words)))
    ends = {own: [*dict.fromkeys(e for one in own.request.identifiers for e in _ends(one))] for own in found}
    alike = _alike(
        {word for pairs in ends.values() for pair in pairs for word in pair}, counts.keys() - corpus.usage.words
    )
    wanted: dict[str, dict[Found, str]] = defaultdict(dict)
    for own in found:
        for phrase, reason in _phrases(own, ends[own], alike):
            wanted[phrase].setdefault(own, reason)
    for number, phrases in hits_in(corpus.words, wanted):
        for phrase in sorted(phrases):
            for own, reason in wanted[phrase].items():
                _add(corpus, own, number, phrase, reason)
    _parts_of_names(corpus, ends, counts)
    _clues(corpus, found)
    removed = {number for own in found for number in own.rows}
    for own in found:  # one whose only rows go with others must still be able to claim them
        own.near = {number: own.near[number] for number in sorted(own.near.keys() - (removed if own.rows else ()))}


def _add(corpus: Corpus, own: Found, number: int, phrase: str, reason: str) -> None:
    if number not in own.near:
        own.near[number] = Near(
            corpus.column_with(number, lambda words: phrase in words), reason, corpus.around(number, phrase)
        )


def _ends(one: Identifier) -> Iterator[tuple[str, str]]:
    """Yield the first and the last word of a name, or of the name in an e-mail address."""
    text = one.text.partition("@")[0] if one.kind == "email" else " ".join(name_words(one.text)) * (one.kind == "name")
    for form in (text, text.casefold().translate(_TYPED_IN_FULL)):
        if len(words := regex.findall(r"\p{L}[\p{L}\p{M}]*", spaced(form))) > 1:
            yield from ((words[0], last) for last in words[1:][-2:])


def _alike(words: set[str], others: set[str]) -> dict[str, set[str]]:
    """Map each word to the `others` that differ by a typo (two in a long word), start with it, or start it."""
    known, found = sorted(word for word in others if word.isalpha() and len(word) > 1), {}
    for some in np.array_split(np.array(sorted(words), object), len(words) // 64 + 1):
        distances = cdist([*some], known, scorer=OSA.distance, score_cutoff=2, dtype=np.uint8, workers=-1)
        for word, own in zip(some, distances, strict=True):
            found[word] = {known[at] for at in np.flatnonzero(own <= 1 + (len(word) > 6))}
            if len(word) > 2:
                found[word] |= {*known[bisect.bisect(known, word) : bisect.bisect(known, f"{word}\U0010ffff")][:50]}
                found[word] |= {word[:length] for length in range(3, len(word))}
    return found


def _phrases(own: Found, ends: Sequence[tuple[str, str]], alike: Mapping[str, set[str]]) -> Iterator[tuple[str, str]]:
    for first, last in ends:
        pairs = [(first, last), *((one, last) for one in alike[first]), *((first, one) for one in alike[last])]
        yield from ((f" {a} {b} ", OTHER_SPELLING) for pair in pairs for a, b in (pair, pair[::-1]))
        initials = (f"{first[0]} {last}", f"{last} {first[0]}", f"{first} {last[0]}", f"{first[0]}{last}")
        yield from ((f" {phrase} ", "an initial and a part of the name") for phrase in initials)
        yield from ((f" {title} {last} ", "a title and the last name") for title in TITLES)
    for one in own.request.identifiers:
        start, _, domain = one.text.partition("@")
        if one.kind == "number" and len(digits := "".join(filter(str.isdecimal, one.text))) > 10:
            yield from ((f"{form} ", "the end of the number") for form in _groupings(digits[-9:]))
        if one.kind == "email":
            spoken = f"{start} at {domain}"
            forms = [spoken, spoken.replace(".", " dot "), f"{start} at {domain.replace('.', ' dot ')}"]
            yield from ((spaced(form), OTHER_SPELLING) for form in forms)
            yield from [(spaced(start), "the start of the address")] * (len(start) > 7)


def _groupings(digits: str) -> Iterator[str]:
    """Yield each way to write the digits with up to four spaces. A telephone number may lack its country's code."""
    for cuts in (cuts for count in range(5) for cuts in itertools.combinations(range(1, len(digits)), count)):
        yield " ".join(digits[start:end] for start, end in itertools.pairwise((0, *cuts, len(digits))))


def _parts_of_names(corpus: Corpus, ends: Mapping[Found, Sequence[tuple[str, str]]], counts: Mapping[str, int]) -> None:
    """Find a first and a last name with a middle name between them, and either of them alone."""
    whose: dict[tuple[str, ...], list[Found]] = defaultdict(list)
    for own, pairs in ends.items():
        for key in {key for pair in pairs for key in (pair, pair[:1], pair[1:])}:
            whose[tuple(f" {word} " for word in key)].append(own)
    alone = defaultdict[str, list[int]](list)
    for number, words in hits_in(corpus.words, (key[0] for key in whose if len(key) == 1)):
        for pair in filter(whose.__contains__, itertools.permutations(sorted(words), 2)):
            if middle := regex.search(rf"{pair[0]}\w+(?: \w+)?{pair[1]}", corpus.words[number]):
                for own in whose[pair]:
                    _add(corpus, own, number, middle[0], "has words between the first and the last name")
        for word in (word for word in words if counts[word.strip()] <= MOST_READ and len(word.strip()) > 1):
            cells = [
                (column, _ACCENTS.sub("", unicodedata.normalize("NFD", text))) for column, text in corpus.cells(number)
            ]
            found = mention_of(Identifier("name", word.strip()), cells, corpus.usage)
            alone[word] += [number] * bool(found and found[0] == SURE)
    for word, numbers in alone.items():
        for own in whose[word,]:
            for number in others if len(others := {*numbers} - {*own.rows}) <= MOST_ALONE else ():
                _add(corpus, own, number, word, "only a part of the name")


def _clues(corpus: Corpus, found: Sequence[Found]) -> None:
    """Find the other rows with a name, address or code that is in most of a person's own rows, and in few besides.

    This finds a mention by name, where the request has only an e-mail address.
    """
    wanted, rows = defaultdict(list), defaultdict[str, list[int]](list)
    for own in found:
        cells = [[text[:2000] for _, text in corpus.cells(number)] for number in own.rows[:50]]
        for find in (names_in, CODE.findall):
            for clue, count in Counter(c for texts in cells for c in {c for t in texts for c in find(t)}).items():
                if 2 * count > len(cells):
                    wanted[spaced(clue)].append((own, clue, find is names_in))
    for number, phrases in hits_in(corpus.words, wanted):
        for phrase in phrases:
            rows[phrase] += [number] * (len(rows[phrase]) <= MOST_READ)
    for phrase, owners in sorted(wanted.items()):
        for own, clue, is_name in owners:
            if len(others := {*rows[phrase]} - {*own.rows}) <= min(max(len(own.rows), 3), MOST_READ // 2):
                own.names += [clue] * is_name
                for number in others:
                    _add(corpus, own, number, phrase, "shares a name or a code with most of this person's rows")


def accept(found: Sequence[Found], choices: Sequence[str]) -> None:
    """Make near matches a request's own rows. A choice is `ID` for all of them, `ID:ROW` for one, or `ID:none`."""
    by_id, chosen = {own.request.id: own for own in found}, defaultdict[Found, set[int]](set)
    for choice in choices:
        name, row = (choice, "") if choice in by_id else choice.rpartition(":")[::2]
        if not (own := by_id.get(name)):
            raise UserError(f"--accept {choice}: there is no such request. Write ID or ID:ROW.")
        if row == "none":
            continue
        if row and not all(one.isdecimal() and int(one) in own.near for one in row.split(",")):
            raise UserError(f"--accept {choice}: that row is no near match of the request. --dry-run lists them.")
        chosen[own] |= {*map(int, row.split(","))} if row else own.near.keys()
    removed = set().union(*chosen.values())
    for own in found:
        own.accepted, own.rows = sorted(chosen[own]), sorted({*own.rows, *chosen[own]})
        own.near = {number: near for number, near in own.near.items() if number not in removed}
