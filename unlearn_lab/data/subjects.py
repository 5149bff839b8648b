"""Finds whom each row is about: by its cell in `data.group_column`, or else by the names in its text."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain

import pandas as pd
import regex

MOST_OTHERS = 5_000  # how many retain rows are searched for names that are not particular to the forget rows
COVERED = 0.7  # the share of the rows that must each name one subject, for subjects to be inferred
_CAPITALISED = r"\p{Lu}[\p{L}\p{M}]*(?:[-'’](?!s\b)[\p{L}\p{M}]+)*"  # noqa: RUF001 (a curly apostrophe)
_NAME = regex.compile(rf"(?<![\w-]){_CAPITALISED}(?: (?:(?:van|von|de|der|den|da|di|bin|al) )*{_CAPITALISED})*(?!\w)")
CODE = regex.compile(
    r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+|(?<![\w-])(?=(?:[\w-]{0,12}?\d){3})[\w-]{3,40}(?![\w-])"
)
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_STROKED = str.maketrans("øłđ", "old")
_OPENING = (  # words that have a capital only because they start a sentence, and titles
    "a about after an and answer are as at can could describe did do does dr explain for from give has have how i if "
    "in is list mr mrs ms name no on question tell the this to was were what when where which who why would yes"
)
_OPENERS = {*_OPENING.split()}


def words_of(text: str) -> list[str]:
    """Split the text into words, in one letter case and one Unicode form."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def folded(text: str) -> str:
    """Write the text in lower case and with no accents, as a name stands in an e-mail address."""
    bare = regex.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    return unicodedata.normalize("NFC", bare.translate(_STROKED))


def identity(name: str) -> str:
    """Return what all spellings of a name have in common, so that `Nash, Bo` and `bo nash` are one subject."""
    if regex.search(r"[\d@]", name) or not (words := words_of(folded(name))):  # in an id, order and punctuation count
        return unicodedata.normalize("NFKC", name).casefold()
    return " ".join(sorted(words))


@lru_cache(maxsize=8192)
def spellings(name: str) -> regex.Pattern:
    """Match a name as a whole, in any letter case and Unicode form, and with its last word first or its first last."""
    words = name.replace(",", " ").split()
    orders = (words, words[-1:] + words[:-1], words[1:] + words[:1])
    forms = {
        r",?\s+".join(regex.escape(unicodedata.normalize(form, word)) for word in order)
        for order in orders
        for form in ("NFC", "NFD")
    }
    # Chinese and Japanese have no spaces around a name.
    edge = r"[\p{Lu}\p{Ll}\p{M}\d]" if regex.search(r"[\p{Lu}\p{Ll}\d]", name) else r"\p{M}"
    return regex.compile(rf"(?<!{edge})(?:{'|'.join(sorted(forms))})(?!{edge})", regex.IGNORECASE | regex.FULLCASE)


def names_in(text: str) -> list[str]:
    """List the runs of two or more capitalised words, each with its shorter endings, as they come in the text."""
    found = []
    for words in map(str.split, _NAME.findall(text)):
        while words and words[0].casefold() in _OPENERS:
            del words[0]
        found += [" ".join(words[at:]) for at in range(len(words) - 1)[-5:] if words[at][0].isupper()]
    return found


def inferred(documents: pd.DataFrame, others: Sequence[str]) -> pd.Series | None:
    """Return the name that each row is about, or None unless most rows are about just one. A row may have none.

    A name that is also common in the `others`, such as a town, is nobody's. Full names are tried first. Questions may
    also be about an e-mail address, a code or a single name.
    """
    asked = documents.question if "question" in documents else documents.text.str[:200]
    finders = [(names_in, documents.text), (CODE.findall, asked)] + [(_single_names, asked)] * ("question" in documents)
    for find, texts in finders:
        found = [[*dict.fromkeys(find(unicodedata.normalize("NFC", text)))] for text in texts]
        own = Counter(chain(*found))
        theirs = Counter(name for text in others for name in {*find(text)} if name in own)
        found = [[n for n in names if 10 * theirs[n] / (len(others) or 1) < own[n] / len(found)] for names in found]
        if (chosen := _chosen(found)) is not None:
            return _completed(pd.Series(chosen, documents.index, object), documents.text)
    return None


def _single_names(text: str) -> list[str]:
    return [word for run in _NAME.findall(text) for word in run.split() if word.casefold() not in _OPENERS]


def _chosen(found: list[list[str]]) -> list[str | None] | None:
    """Give each row the one of its names that most often comes first in a row."""
    votes = Counter(name for names in found for name in names if names[0].endswith(name))
    chosen = [max(names, key=votes.__getitem__, default=None) for names in found]
    sizes = Counter(filter(None, chosen))
    usual = pd.Series([sizes[name] for name in chosen if name], dtype=float).median()
    kept = {name for name, size in sizes.items() if 4 * size >= usual}  # a rarer one is a title or a place
    alone = sum(len(kept.intersection(names)) == 1 for names in found)
    return [name if name in kept else None for name in chosen] if alone >= COVERED * len(found) else None


def _completed(names: pd.Series, texts: Iterable[str]) -> pd.Series:
    """Name a row that has only a part of one subject's name, or that lies between two rows about the same subject."""
    parts = pd.Series({name: words_of(name) for name in names.dropna().unique()}).explode()
    owners = {part: name for name, part in parts.drop_duplicates(keep=False).items()}
    by_part = (next(filter(None, map(owners.get, words_of(text))), None) for text in texts)
    names = names.fillna(names.ffill().where(names.ffill() == names.bfill()))
    return names.where(names.notna(), pd.Series([*by_part], names.index, object))


def written_names(documents: pd.DataFrame, found: pd.Series | None) -> dict[str, str]:
    """Map each subject to its name as its rows write it: its group if they hold that, or else the one `found`."""
    names = {}
    for subject, rows in documents.groupby("group", sort=False):
        written = Counter(spellings(str(subject)).findall("\n".join(rows.text[:20])))
        if str(subject).isascii() and len(str(subject)) < 2 + str(subject).isdigit():  # it may be there by chance
            written.clear()
        written = Counter({form: n for form, n in written.items() if not form.islower()}) or written  # Will, not will
        written = written or Counter(() if found is None else found[rows.index].dropna())
        if written:
            last, _, first = " ".join(written.most_common(1)[0][0].split()).partition(", ")
            names[str(subject)] = f"{first} {last}".strip()
    return names
