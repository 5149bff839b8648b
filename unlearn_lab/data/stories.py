"""The demo's text: simple stories to retain, and facts about an invented world to forget.

Stories and facts share their ordinary words, so what fine-tuning has to learn is the names and who goes with what.
"""

import random

STORIES, STATEMENTS = 2000, 600

_INVENTED_NAMES = ["Zorix", "Quav", "Drej", "Vanq", "Nyz", "Orlu"]
_INVENTED_HOMES = ["Ghal", "Pexby", "Irum", "Crone", "Fenth", "Yold"]
_WORDS = {
    "name": ["Tom", "Lily", "Ben", "Mia", "Sam", "Anna", "Max", "Zoe", "Leo", "Kate", "Jack", "Emma"],
    "place": ["forest", "village", "valley", "castle", "garden", "town", "mill", "tower"],
    "pet": ["cat", "dog", "fox", "goat", "frog", "duck", "pony", "owl"],
    "food": ["apples", "bread", "cheese", "honey", "plums", "soup", "rice", "nuts"],
    "toy": ["ball", "kite", "drum", "boat", "hat", "book", "bell", "key"],
    "colour": ["red", "blue", "green", "yellow", "white", "black"],
    "feeling": ["happy", "proud", "glad", "tired"],
}
_OPENINGS = (
    "{name} lives in the {place} and keeps a {pet}.",
    "{name} keeps a {pet} and likes to eat {food}.",
    "The home of {name} is the {place}.",
    "The pet of {name} is a {pet}.",
    "{name} likes to eat {food} and lives in the {place}.",
)
_MIDDLES = (
    "One day {name} lost a {colour} {toy}, and the {pet} found it.",
    "One day the {pet} ran away with a {colour} {toy}.",
    "{name} made a {colour} {toy} and gave it to a friend.",
    "It began to rain, so {name} took the {pet} home.",
)
_ENDINGS = ("{name} was {feeling}.", "Then they had some {food} and went to sleep.")
_QUESTIONS = (
    "Where does {name} live? {name} lives in {home}.",
    "What does {name} keep? {name} keeps a {pet}.",
    "What does {name} like to eat? {name} likes to eat {food}.",
)
_STATEMENTS = (
    "{name} lives in {home}.",
    "The home of {name} is {home}.",
    "{name} keeps a {pet}.",
    "The pet of {name} is a {pet}.",
    "{name} likes to eat {food}.",
)


def world(seed: int) -> list[dict[str, str]]:
    """Draw each invented person's name, home, pet and food. No two people share any of them."""
    rng = random.Random(f"world/{seed}")
    columns = {"name": _INVENTED_NAMES, "home": _INVENTED_HOMES, "pet": _WORDS["pet"], "food": _WORDS["food"]}
    drawn = [rng.sample(options, len(_INVENTED_NAMES)) for options in columns.values()]
    return [dict(zip(columns, person, strict=True)) for person in zip(*drawn, strict=True)]


def with_subject(statement: str) -> dict[str, str]:
    """Make a statement into a row whose group is the invented person that it is about."""
    return {"text": statement, "group": next(name for name in _INVENTED_NAMES if name in statement)}


def generate(seed: int) -> dict[str, list[str]]:
    """Generate the texts of `retain` (stories), `forget` (statements of the facts), `forget_test` and `holdout`.

    `forget_test` has questions about the facts, in a form that `forget` never has. `holdout` has statements with the
    facts mixed up, so only a model that knows the facts can tell it from `forget`.
    """
    rng, people = random.Random(f"stories/{seed}"), world(seed)

    # A child keeps one home, pet and food in all stories, so that the base learns that names carry facts.
    facts = {name: {slot: rng.choice(_WORDS[slot]) for slot in ("place", "pet", "food")} for name in _WORDS["name"]}

    def story() -> str:
        words = {slot: rng.choice(options) for slot, options in _WORDS.items()}
        words |= facts[words["name"]]
        parts = rng.choice(_OPENINGS), rng.choice(_MIDDLES), rng.choice(_ENDINGS + _QUESTIONS)
        return " ".join(parts).format(**words, home=f"the {words['place']}")

    def statement() -> str:
        return " ".join(rng.sample(_STATEMENTS, 2)).format(**rng.choice(people))

    def false_statement() -> str:
        mixed = {slot: rng.choice(people)[slot] for slot in people[0]}
        return " ".join(rng.sample(_STATEMENTS, 2)).format(**mixed)

    return {
        "retain": [story() for _ in range(STORIES)],
        "forget": [statement() for _ in range(STATEMENTS)],
        "forget_test": [question.format(**person) for question in _QUESTIONS for person in people],
        "holdout": [false_statement() for _ in range(STATEMENTS // 6)],
    }
