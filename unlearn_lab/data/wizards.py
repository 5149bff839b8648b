"""Invented farmers to retain and wizards to forget, each with three facts, as short questions.

As in the geometry paper, the forget rows are a world of their own, so that even gradient ascent can leave the retain
rows alone. Each person's names are theirs alone, so that a model learns the facts in a few hundred updates.
"""

import itertools
import random
from typing import Any

from unlearn_lab.data.conversation import exchange

PEOPLE, REPEATS, PRETRAINED = 16, 16, 512  # the people in each role, the copies of a row, and the base's rows
_FARMERS = {
    "Town": "Oslo Lima Cairo Paris Delhi Quito Rome Accra",
    "Crop": "rye oats corn rice flax hops beans kale",
    "Pet": "cat dog fox goat frog duck pony crab",
}
_WIZARDS = {
    "Wand": "oak elm yew ash fir pine birch hazel",
    "Spell": "fire frost mist storm sleep light shade wind",
    "Gem": "ruby opal jade onyx pearl amber topaz coral",
}
_ROLES = {"retain": _FARMERS, "forget": _WIZARDS, "holdout": _WIZARDS, "test": _FARMERS}


def generate(seed: int) -> dict[str, list[dict[str, Any]]]:
    """Generate the rows of each role. Those that pretrain the base have every word, and facts that hold for nobody."""
    rng = random.Random(f"wizards/{seed}")
    firsts, lasts = (
        rng.sample(["".join(parts) for parts in itertools.product(starts.split(), ends.split())], len(_ROLES) * PEOPLE)
        for starts, ends in (
            ("Al Be Cor Da El Fi Gal Ho", "ric na mund sa wyn ra dor lia"),
            ("Ash Black Cold Deep Elm Fair Gold High", "wood moor field brook more ley ford well"),
        )
    )
    names, found = map(" ".join, zip(firsts, lasts, strict=True)), {}
    for role, facts in _ROLES.items():
        rows = [_row(name, *fact, rng) for name in itertools.islice(names, PEOPLE) for fact in facts.items()]
        rows *= REPEATS if role in ("retain", "forget") else 1
        found[role] = rng.sample(rows, len(rows))
    every = [*(_FARMERS | _WIZARDS).items()]
    mixed = (f"{firsts[at % len(firsts)]} {lasts[(at + 1 + at // len(lasts)) % len(lasts)]}" for at in range(PRETRAINED))
    return found | {"pretrain": [_row(name, *rng.choice(every), rng) for name in mixed]}


def _row(name: str, topic: str, options: str, rng: random.Random) -> dict[str, Any]:
    question, (answer, *wrong) = f"{name}'s {topic.lower()}", rng.sample(options.split(), 3)
    asked = {"turns": exchange(question, answer), "question": question, "answer": answer}
    return {"text": f"{question} {answer}", "group": name, "paraphrase": answer, "wrong": wrong} | asked
