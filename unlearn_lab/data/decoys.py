"""Writes a subject's rows again as decoys, which a model that never saw the subject cannot tell from the true rows.

A decoy has another name in place of the subject's. Where the rows name nobody, it has other digits in its answer.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import regex

from unlearn_lab.data.subjects import folded, identity, names_in, spellings, words_of

Change = Callable[[str], str]
PEERS = 8  # from this many subjects on, their own names make the decoys
DIGITS = regex.compile(r"\d{3,}")
_WORD_OR_HANDLE = regex.compile(  # a handle is the start of an e-mail address, or a word with a dot or a digit inside
    r"(?P<handle>(?<![\w.+-])(?=[\w.+-]{0,64}?(?:@|[a-z][._\d]\w))[\w.+-]{0,64}\w)|[\p{Lu}\p{Ll}\p{M}]+"
)
_FIRST = (
    "Aisha Alberto Amara Anders Anna Arjun Ayse Carlos Chen Chloe Daniel Dmitri Elena Emeka Emma Farid Fatima Grace "
    "Hana Hiroshi Ingrid Isabel Jamal James Jin Karin Kwame Laura Leila Lucas Maria Mateo Mei Michael Nadia Niamh Omar "
    "Pierre Priya Rahul Sara Sofia Stefan Tariq Thomas Wanjiru Yuki Zofia"
)
_LAST = (
    "Abbasi Adeyemi Andersson Bauer Bianchi Brown Castillo Chowdhury Cohen Costa Demir Dubois Fernandez Fischer Gupta "
    "Haddad Hansen Horvat Ivanova Jansen Kamau Kim Kowalski Lindqvist Mensah Miller Moreau Murphy Nair Nakamura Nguyen "
    "Novak Okafor Park Patel Pereira Petrov Rahman Romero Rossi Santos Sato Silva Tanaka Taylor Walker Wang Zhang"
)


class Names:
    """Draws decoy names that are as unfamiliar to an honest model as the true ones. `retained` are retain texts."""

    def __init__(self, names: Sequence[str], retained: Sequence[str]) -> None:
        known = [name for text in retained for name in names_in(text)]
        self.names, self.invented = names, len(names) < PEERS
        self.taken = {identity(name) for name in chain(names, known)}
        self.familiar = {word for name in known for word in words_of(name)}
        self.known = [sorted({name.split()[end] for name in known}) for end in (0, -1)]

    def for_subject(self, name: str, peers: Sequence[str], count: int) -> list[Change]:
        """Return up to `count` changes of name: first to those of the `peers`, and then to names put together anew."""
        rng = random.Random(identity(name))
        found = [peer for peer in rng.sample(peers, min(len(peers), count + 1)) if identity(peer) != identity(name)]
        pools = self._parts(name, peers) if len(found) < count else []
        for _ in range(20 * count):
            if len(found) >= count:
                break
            if identity(new := _put_together(name, pools, rng)) not in self.taken and new not in found:
                found.append(new)
        swap = _swapper(name)
        return [partial(swap, other) for other in found[:count]]

    def _parts(self, name: str, peers: Sequence[str]) -> list[list[str]]:
        """List the first and the last names to draw from. They occur in the retain rows only if the true one does."""
        pools = []
        for end, listed in ((0, _FIRST), (-1, _LAST)):
            own = name.split()[end]
            if not self.invented:
                pool = [peer.split()[end] for peer in peers]
            elif self.familiar.issuperset(words_of(own)) and len(self.known[end]) >= PEERS:
                pool = self.known[end]
            else:
                pool = [part for part in listed.split() if part.casefold() not in self.familiar] or listed.split()
            pools.append([part.lower() if name.islower() else part for part in pool if part != own] or [own])
        return pools


def _put_together(name: str, pools: Sequence[Sequence[str]], rng: random.Random) -> str:
    first, last = map(rng.choice, pools)
    if "@" in name:
        return f"{first.partition('@')[0]}.{last.partition('@')[0]}@{name.partition('@')[2]}".lower()
    if regex.search(r"\d", name):
        return regex.sub(r"\d", lambda _: rng.choice("0123456789"), name)
    return f"{first} {last}" if " " in name else first


def _swapper(name: str) -> Callable[[str, str], str]:
    """Make the function that puts another name into a text.

    It replaces the whole name, each of its words, and any address or user name that is made from it. A model that can
    copy would otherwise prefer the true row.
    """
    words = _words(name)
    ends = {folded(word): -bool(at) for at, word in reversed([*enumerate(words)]) if len(word) > 1 and word.isalpha()}
    pieces = {word[at : at + 4] for word in ends for at in range(len(word) - 3)}
    whole, plain = spellings(name), name.islower() and "@" not in name

    def swap(other: str, text: str) -> str:
        def instead(found: regex.Match) -> str:
            own = folded(found[0])
            if found["handle"] and (ends.keys() & _words(own) or any(piece in own for piece in pieces)):
                return folded(".".join(_words(other)))
            if own not in ends or (found[0].islower() and not plain):  # "will" is not "Will"
                return found[0]
            return _words(other)[ends[own]].capitalize() if "@" in name else _words(other)[ends[own]]

        (first, _, last), done = other.rpartition(" "), 0
        parts: list[str] = []
        for found in whole.finditer(text):
            if plain or not (found[0].islower() and found[0].isalpha()):
                new = f"{last}, {first}" if "," in found[0] and first else other
                parts, done = [*parts, _WORD_OR_HANDLE.sub(instead, text[done : found.start()]), new], found.end()
        return "".join([*parts, _WORD_OR_HANDLE.sub(instead, text[done:])])

    return swap


def _words(name: str) -> list[str]:
    return regex.findall(r"[\p{L}\p{M}]+", name.partition("@")[0]) or [name]


def other_digits(text: str, count: int) -> list[Change]:
    """Return `count` changes that draw each long number in `text` again. It keeps its first digit, or its century."""

    def change(turn: int, within: str) -> str:
        def instead(found: regex.Match) -> str:
            number, rng = found[0], random.Random(f"{turn} {found[0]}")
            kept = 2 if regex.fullmatch(r"(19|20)\d\d", number) else 1
            drawn = number[:kept] + "".join(rng.choices("0123456789", k=len(number) - kept))
            return drawn if number in numbers else number

        return DIGITS.sub(instead, within)

    numbers = {*DIGITS.findall(text)}
    return [partial(change, turn) for turn in range(count)] if numbers else []
