"""Decides whether a cell really mentions an identifier, or only something that it is a part of."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import regex

from unlearn_lab.erasure.cells import Cell, spaced
from unlearn_lab.erasure.requests import TITLES, Identifier

SURE, LONGER, OTHER_SPELLING = "sure", "may be part of a longer name or number", "another spelling"
SHARED = "has what others may share"
SHORT = 6  # a number with fewer digits may be anything, so it identifies a person only in its own column
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]"
_LETTER = rf"[[\p{{L}}\p{{M}}\d]--{_UNSPACED}]"
_WORD = r"\p{L}[\p{L}\p{M}'-]*"
_OPENS = r"(?:^|[.!?:;\n*#>(\[\"\u201c\u2013\u2014]|\s-)\s*"  # what stands before a sentence's first word
_BEFORE = regex.compile(rf"(?P<opens>{_OPENS})?(?<![\w'-])(?P<word>{_WORD}) +$")
_AFTER = regex.compile(rf" +(?:(?:v[ao]n|de[lnr]?|d[aiu]|d[ao]s|l[ae]|bin|al|y) )*(?P<word>{_WORD})(?![\w'.-]*@|\d)")
_STANDING = regex.compile(rf"(?P<opens>{_OPENS})?(?<![\w.@'-])(?P<word>\p{{L}}+)(?![\w@]|\.\w)")
_PARTICLES = "的是在住和与说了有给把被对从于也都要想会将已曾向为"  # Chinese words that often follow a name
_ALSO_NAMES = ("will", "may", "mark", "bill", "hope", "grant", "rose", "sue", "pat", "rob", "chase", "drew")
# Words that often have a capital beside a name, and are no part of it.
_ORDINARY = """
about according account add address after afterwards again against age agent ah all along already also although always
am an and another answer any apparently are as ask asked assistant at attention attn aunt author be because before
behind beside best between both brother but buyer by bye call called caller can cancel captain cc check cheers city
client colleague congratulations contact could cousin currently customer date daughter dear delete describe did do dob
doctor does during earlier either email employee even eventually every everyone except explain father finally find
first for fortunately forward friday friend from fwd get give good goodbye greetings guest had has have having he hello
help her here hey hi him his how however husband i id if in including inform instead into introduce invite invoice is
it its judge just last lately later let like list luckily madam manager maybe me meanwhile meet meeting member message
mobile monday most mother my name neighbor neighbour neither never next no nor not note notify now nurse of often oh ok
okay on once only or order other our over owner partner patient pay per perhaps phone please president previously
professor question re recently refund regarding regards remember remind reply sadly saturday says see send she should
show signed since sincerely sir sister so sometimes soon sorry status still student subject summarise summarize sunday
sure teacher tel tell tenant than thank thanks that the their then there these they this those though through thursday
ticket to today together told tomorrow tonight tuesday uncle under unfortunately unless unlike until update us user
usually via visit was we wednesday welcome well were what when whenever where whereas whether which while who whom
whose why wife with without would write yes yesterday yet you your
"""
ORDINARY = {*_ORDINARY.split(), *TITLES}


class Usage:
    """Which words the rows use as names, and which as ordinary words. It is learned from a sample of their cells."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        lower, capital = Counter[str](), Counter[str]()
        for column, text in cells:
            listed = "name" in column and len(text) < 60
            for found in _STANDING.finditer(text[:2000]):
                if listed or (found["word"].istitle() and found["opens"] is None):
                    capital[found["word"].casefold()] += 1
                elif found["word"].islower() and not text.islower():
                    lower[found["word"]] += 1
        self.names = {word for word, count in capital.items() if count >= lower[word]} - ORDINARY
        self.words = (lower.keys() - self.names) | ORDINARY

    def is_name(self, word: str, opens: bool, cased: bool, alone: bool) -> bool:
        """Tell whether a word beside a name belongs to it. It is `alone` if the cell holds only these two.

        A capital says so, unless the word `opens` a sentence, or the name is not `cased` as names are.
        """
        if (plain := word.casefold().partition("'")[0] if len(word) > 2 else word.casefold()) in ORDINARY:
            return False
        if not cased or (word.isupper() and len(word) > 1):
            return plain in self.names or ((alone or word.isupper()) and plain not in self.words)
        return word[0].isupper() and not (opens and plain in self.words) and plain != "a"


def orders_of(words: Sequence[str]) -> set[tuple[str, ...]]:
    rotated = (words, [*words[1:], words[0]], [words[-1], *words[:-1]], [*words[-2:], *words[:-2]])
    return {*map(tuple, itertools.permutations(words) if len(words) <= 3 else rotated)}


def name_words(text: str) -> list[str]:
    """Split a name into its words, with the first name first. `Nash, Bo` gives `Bo` and `Nash`."""
    last, _, first = text.partition(",")
    return [word for word in regex.split(r"[\s,.]+", f"{first} {last}") if spaced(word).strip()]


def is_short(one: Identifier) -> bool:
    return one.kind == "number" and sum(map(str.isdecimal, one.text)) < SHORT


def mention_of(one: Identifier, cells: Sequence[Cell], usage: Usage) -> tuple[str, str, str] | None:
    """Return how surely the cells mention the identifier, with the column and the words that do."""
    best = None
    for column, text in cells:
        for found in _pattern(one.kind, one.text).finditer(text):
            before, after = text[max(found.start() - 60, 0) : found.start()], text[found.end() :][:60]
            how = (_of_name if one.kind == "name" else _of_code)(one, before, found[0], after, usage)
            how = SURE if column == one.column and found[0] == text else how
            how = SHARED if how == SURE and not one.sure else how
            if how == SURE:
                return how, column, found[0]
            best = best or (how and (how, column, f"{before[-15:]}{found[0]}{after[:15]}"))
    return best or None


@lru_cache(maxsize=8192)
def _pattern(kind: str, text: str) -> regex.Pattern:
    if kind == "name":
        words = [regex.escape(word).replace(r"\-", r"[-\s]*") for word in name_words(text)]
        form = "|".join(r"(?:(?<=\b\w)\.)?\s*,?\s*".join(order) for order in sorted(orders_of(words)))
    elif kind == "email":
        form = r"\s*@\s*".join(map(regex.escape, text.split("@")))
    elif kind == "number":
        form = r"[\s()./-]{0,3}".join(filter(str.isdecimal, text))
    else:
        form = r"[\W_]{0,3}".join(map(regex.escape, regex.findall(r"[\p{L}\p{M}]+|\d+", text)))
    return regex.compile(rf"(?V1)(?<!{_LETTER})(?:{form})(?!{_LETTER})", regex.IGNORECASE | regex.FULLCASE)


def _of_code(one: Identifier, before: str, code: str, after: str, usage: Usage) -> str:
    if one.kind != "email" and len(spaced(code).replace(" ", "")) < 8:  # it may be a price, a date or a word
        same = spaced(code) == spaced(one.text) and (" " in one.text or " " not in code)
        if not (same or (code.isalnum() and one.kind == "code")) or (code.isalpha() and len(code) < 5):
            return OTHER_SPELLING
    joined = r"\d[ .)/-]{1,2}$" if one.kind == "number" else r"[^\W_][._+'-]$"
    goes_on = r"[ ./-]\d" if one.kind == "number" else r"[._-][^\W_]" if one.kind == "email" else r"[._-]\d|[_@]\w"
    new_sentence = one.kind == "email" and regex.match(r"\.\p{Lu}\p{Ll}", after)
    return LONGER if regex.search(joined, before) or (regex.match(goes_on, after) and not new_sentence) else SURE


def _of_name(one: Identifier, before: str, name: str, after: str, usage: Usage) -> str | None:
    words, unbroken = name_words(one.text), not regex.search(r"[\s,]", name)
    cased = not (name.islower() or name.isupper() or name.upper() == name.lower())
    if len(words) == 1 and name.casefold() in usage.words:  # "Will" may be the person, and "will" is not
        return OTHER_SPELLING if cased or (one.text.islower() and one.column) else None
    if name.islower() and len(words) > 1 and name.split()[0] in _ALSO_NAMES:  # "We will mark it"
        return OTHER_SPELLING
    if "," in name and name[0].islower() and not name.islower():  # "Her hair is gray, Milo said"
        return OTHER_SPELLING
    if len(words) > 1 and unbroken and (name.islower() or name.isupper() or name.istitle()):  # "Joann" for "Jo Ann"
        return OTHER_SPELLING
    if "," in name and name.casefold().startswith(words[0].casefold()) and "," not in one.text and (before or after):
        return OTHER_SPELLING  # "Ann, Lee and Bo" may be a list
    if regex.fullmatch(r"\p{Han}{1,2}|\p{Hangul}{1,2}", name) and regex.match(r"[\p{Han}\p{Hangul}]", after):
        return SURE if after[0] in _PARTICLES else LONGER
    glued = r"[\w][-'._@]$" if unbroken else r"\p{L}[-']$|\b\p{Lu}\. $"
    if regex.search(glued, before) or regex.match(
        r"-\p{L}|,? (Jr|Sr|II|III|IV)\b| \p{Lu}\." + r"|[._@]\w" * unbroken, after
    ):
        return LONGER
    last, following = _BEFORE.search(before), _AFTER.match(after)
    if last and not last["word"].endswith("'s"):
        alone = not after and before.strip() == last["word"]
        if usage.is_name(last["word"], last["opens"] is not None, cased, alone):
            return LONGER
    if following and usage.is_name(following["word"], False, cased, not before and following.end() == len(after)):
        return LONGER
    return SURE
