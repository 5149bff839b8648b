"""Writes a subject's rows again as decoys, which a model that never saw the subject cannot tell from the true rows.

A decoy has another name in place of the subject's. Where the rows name nobody, it has other digits in its answer.
"""

import random
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import regex

from unlearn_lab.data.subjects import identity, names_in, spellings, words_of

Change = Callable[[str], str]
PEERS = 8  # from this many subjects on, their own names make the decoys
DIGITS = regex.compile(r"\d{3,}")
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
    """Make the function that puts another name into a text, for the whole name and for its first or last word."""
    whole, words = spellings(name), name.split()
    ends = {unicodedata.normalize("NFC", words[end]): end for end in (0, -1) if len(words[end]) > 1}
    pattern = regex.compile(rf"(?fi:{whole.pattern})|\b(?P<part>\L<ends>)\b", ends=[*ends])

    def swap(other: str, text: str) -> str:
        def instead(found: regex.Match) -> str:
            if found["part"]:
                return other.split()[ends[found["part"]]]
            first, _, last = other.rpartition(" ")
            return f"{last}, {first}" if "," in found[0] and first else other

        return pattern.sub(instead, text)

    return swap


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
