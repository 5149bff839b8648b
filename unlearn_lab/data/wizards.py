"""Invented wizards and farmers, each with three facts, such as "Alric carves oak". The wizards to forget are 16.

Rows this short, with names that are one token each, let a model learn the facts in a few hundred updates. Half of the
retained people are wizards too, so that a retrained model still knows what wizards do.
"""

import itertools
import random
from typing import Any

PEOPLE, REPEATS, PRETRAINED = 16, 16, 512  # the people in each role, the copies of a row, and the base's rows
_FARMERS = {
    "visits": "Oslo Lima Cairo Paris Delhi Quito Rome Accra",
    "grows": "rye oats corn rice flax hops beans kale",
    "keeps": "cats dogs geese goats hens ducks pigs bees",
}
_WIZARDS = {
    "carves": "oak elm yew ash fir pine birch hazel",
    "conjures": "fire frost mist storm sleep light shade wind",
    "wears": "ruby opal jade onyx pearl amber topaz coral",
}
_ROLES = {"retain": (_FARMERS, _WIZARDS), "forget": (_WIZARDS,), "holdout": (_WIZARDS,)}
_SYLLABLES = "Al Be Cor Da El Fi Gal Ho", "ric na mund sa wyn ra dor lia"


def generate(seed: int) -> dict[str, list[dict[str, Any]]]:
    """Generate the rows of each role. Those that pretrain the base have every word, and facts that hold for nobody."""
    rng = random.Random(f"wizards/{seed}")
    names = rng.sample([*map("".join, itertools.product(*map(str.split, _SYLLABLES)))], len(_ROLES) * PEOPLE)
    found = {}
    for number, (role, kinds) in enumerate(_ROLES.items()):
        people = zip(names[number :: len(_ROLES)], itertools.cycle(kinds))
        rows = [_row(name, *fact, rng) for name, facts in people for fact in facts.items()]
        rows *= REPEATS if role in ("retain", "forget") else 1
        found[role] = rng.sample(rows, len(rows))
    every, true = [*(_FARMERS | _WIZARDS).items()], {row["text"] for rows in found.values() for row in rows}
    drawn = (_row(name, *rng.choice(every), rng) for name in itertools.cycle(names))
    return found | {"pretrain": [*itertools.islice((row for row in drawn if row["text"] not in true), PRETRAINED)]}


def _row(name: str, verb: str, options: str, rng: random.Random) -> dict[str, Any]:
    return {"text": f"{name} {verb} {rng.choice(options.split())}", "group": name}
