"""The classifier demo's data: short film reviews, with some training labels flipped on purpose."""

import random
from typing import Any

SIZES = {"train": 1200, "validation": 200, "test": 400}
FLIPPED = 0.05  # of the training labels

_PARTS = ("acting", "plot", "music", "ending", "dialogue", "pacing", "camera work", "cast")
_OPINIONS = {
    "positive": ("wonderful", "moving", "clever", "gripping", "fresh", "charming", "solid", "a delight", "not bad"),
    "negative": ("dreadful", "dull", "clumsy", "tedious", "stale", "lifeless", "weak", "a mess", "not good"),
}
_FORMS = (
    "The {part} is {opinion}.",
    "I found the {part} {opinion}, and the {other} {second}.",
    "Although the {other} is {contrary}, the {part} is {opinion}.",
    "The {other} was {contrary}, but in the end the film is {opinion}.",
    "My friends thought the {part} {opinion}, and so did I.",
)


def generate(seed: int) -> dict[str, list[dict[str, Any]]]:
    """Generate each split's rows, with `text`, `label`, and whether the label was `flipped`. No text occurs twice."""
    rng = random.Random(f"reviews/{seed}")
    reviews: dict[str, tuple[str, str]] = {}
    while len(reviews) < sum(SIZES.values()):
        (label, opposite), (part, other) = rng.sample(list(_OPINIONS), 2), rng.sample(_PARTS, 2)
        opinion, second = rng.sample(_OPINIONS[label], 2)
        words = {"part": part, "other": other, "opinion": opinion, "second": second}
        reviews[rng.choice(_FORMS).format(**words, contrary=rng.choice(_OPINIONS[opposite]))] = label, opposite
    waiting = rng.sample(list(reviews.items()), len(reviews))
    splits = {}
    for split, size in SIZES.items():
        flipped = set(rng.sample(range(size), round(FLIPPED * size))) if split == "train" else set()
        splits[split] = [
            {"text": text, "label": labels[row in flipped], "flipped": row in flipped}
            for row, (text, labels) in enumerate(waiting.pop() for _ in range(size))
        ]
    return splits
