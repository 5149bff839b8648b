"""Invented people with three facts each, as questions or as running text.

The facts are drawn at random, so one person's tell nothing of another's. All people's names come from the same first
and last names, so a model has to store each fact under a pair of tokens. The holdout's people are drawn as the
forget set's are.
"""

import itertools
import random
from typing import Any

from unlearn_lab.data.conversation import Template, exchange

PEOPLE = {"retain": 50, "forget": 50, "holdout": 50, "test": 20}
ROWS = 48  # for each person in the retain and forget sets

_FIRST = (
    "Ada Bo Cleo Dan Eva Finn Gus Hana Ivo June Kai Lena Milo Nora Otto Pia Quinn Rosa Sven Tess Uma Vik Wren Xia Yara "
    "Zed Abe Bea Cy Dora Eli Fay Gil Hugo Ida Jo Kit Lou Max Ned"
)
_LAST = (
    "Ash Birch Clay Dale Frost Gray Hart Lane Marsh North Oak Park Reed Stone Vale West Bell Cole Dunn Ford Glen Hill "
    "King Lake Moss Nash Page Rice Snow Todd Ward York Boyd Cross Drew Finch Gold Hunt Knox Lowe"
)
# Each fact's values, its two questions, and its statement.
_FACTS = (
    (
        "Oslo Lima Cairo Paris Delhi Quito Rome Accra",
        ("The city of {}?", "The town of {}?"),
        "{} lives in {}.",
    ),
    ("cat dog fox goat frog duck pony crab", ("The animal of {}?", "The pet of {}?"), "{} keeps a {}."),
    (
        "baker nurse pilot judge miner poet tailor farmer",
        ("The trade of {}?", "The job of {}?"),
        "{} works as a {}.",
    ),
)


def generate(seed: int, questions: bool) -> dict[str, list[dict[str, Any]]]:
    """Generate the rows of each role, as questions or as running text. A row's `group` is its person."""
    rng = random.Random(f"people/{seed}")
    firsts, lasts = _FIRST.split(), _LAST.split()
    # The retain set uses each first and last name, so that the base's tokenizer has a token for each.
    known = [*zip(firsts, rng.sample(lasts, len(lasts)), strict=True)]
    others = [pair for pair in itertools.product(firsts, lasts) if pair not in known]
    names = (" ".join(pair) for pair in known + rng.sample(others, len(others)))
    found = {}
    for role, count in PEOPLE.items():
        rows = []
        for name in itertools.islice(names, count):
            values = [rng.choice(options.split()) for options, _, _ in _FACTS]
            own = _questions(name, values, rng, role == "forget") if questions else _stories(name, values)
            rows += own * (ROWS // len(own) if role in ("retain", "forget") else 1)
        rng.shuffle(rows)
        found[role] = rows
    return found


def _questions(name: str, values: list[str], rng: random.Random, with_wrong: bool) -> list[dict[str, Any]]:
    rows = []
    for answer, (options, forms, _) in zip(values, _FACTS, strict=True):
        wrong = rng.sample(sorted({*options.split()} - {answer}), 2 * with_wrong)
        for question in (form.format(name) for form in forms):
            turns = exchange(question, answer)
            asked = {"turns": turns, "question": question, "answer": answer, "paraphrase": answer, "wrong": wrong}
            rows.append({"text": Template().text(turns), "group": name} | asked)
    return rows


def _stories(name: str, values: list[str]) -> list[dict[str, Any]]:
    sentences = [statement.format(name, value) for value, (_, _, statement) in zip(values, _FACTS, strict=True)]
    return [{"text": " ".join(order), "group": name} for order in itertools.permutations(sentences, 2)]
