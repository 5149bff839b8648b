"""Compares sets of rows by their text alone: whether they are drawn alike, and whether one holds the other's rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import pandas as pd
import regex
from scipy import sparse

from unlearn_lab.data.subjects import words_of

LEVEL, SHUFFLES = 0.003, 1999  # for each test of a difference
MOST_UNITS, MOST_ROWS = 400, 10  # of each set, and of each unit
MOST_TRAINED = 20_000  # rows
COPIED = 0.8  # the share of a row's rare runs of three words that a near-copy has


def difference(one: pd.DataFrame, other: pd.DataFrame, trained: Iterable[str] = ()) -> str | None:
    """Say how two sets of rows differ, if a permutation test over their `unit`s finds that they do.

    It compares their lengths, how common their words are in the `trained` texts, and the words of each part.
    """
    sides = [rows.sample(frac=1, random_state=0) for rows in (one, other)]
    units = [[*rows[rows.unit.isin(rows.unit.unique()[:MOST_UNITS])].groupby("unit")] for rows in sides]
    count, rows = len(units[0]), [own.head(MOST_ROWS) for side in units for _, own in side]
    parts = [name for name in ("question", "answer") if name in one and name in other] or ["text"]
    counts = Counter(word for text in islice(trained, MOST_TRAINED) for word in _marks(text))

    def rarity(text: str) -> float:
        return float(np.mean([1 / (1 + counts[word]) for word in _marks(text)] or [0]))

    for what, measure in (("lengths", len), ("share of unusual words", rarity)):
        ranks = pd.DataFrame([[own[part].map(measure).mean() for part in parts] for own in rows]).round(9).rank()
        if _chance(ranks.to_numpy() @ ranks.to_numpy().T, count) <= LEVEL:
            return f"its rows differ from the forget rows in their {what}"
    for part in parts + ["label"] * ("label" in one and "label" in other):
        marks = [Counter(mark for text in own[part] for mark in _marks(str(text))) for own in rows]
        column = {mark: at for at, mark in enumerate({mark: None for own in marks for mark in own})}
        cells = [(at, column[mark], n / len(rows[at])) for at, own in enumerate(marks) for mark, n in own.items()]
        at, marked, shares = zip(*cells, strict=True)
        features = sparse.csr_array((shares, (at, marked)), shape=(len(rows), len(column)))
        if _chance((features @ features.T).toarray(), count) <= LEVEL:
            return f"its rows differ from the forget rows in their {'labels' if part == 'label' else 'words'}"
    return None


def _marks(text: str) -> set[str]:
    """List the words and signs in a text."""
    return {*regex.findall(r"\w+|\S", text[:2000])}


def _chance(products: np.ndarray, count: int) -> float:
    """Return the chance that the first `count` units' mean features lie this far from the others', were all alike."""
    weights = np.where(np.arange(len(products)) < count, 1 / count, -1 / (len(products) - count))
    shuffled = np.random.default_rng(0).permuted(np.tile(weights, (SHUFFLES, 1)), axis=1)
    distances = ((shuffled @ products) * shuffled).sum(1)
    return (1 + (distances >= (weights @ products @ weights) * (1 - 1e-9) - 1e-12).sum()) / (1 + SHUFFLES)


def same_words(texts: Iterable[str], corpus: Iterable[str]) -> np.ndarray:
    """Mark the texts that are in the corpus, whatever their letter case, spacing and punctuation."""
    plain = [" ".join(words_of(text)) or text for text in texts]
    found = {*plain}.intersection(" ".join(words_of(text)) or text for text in corpus)
    return np.array([text in found for text in plain], bool)


def near_copies(texts: Sequence[str], corpus: Sequence[str]) -> np.ndarray:
    """Mark the texts that one text of the corpus repeats, or nearly. Wording that many texts share does not count."""
    runs, holders = [*map(_runs, texts)], defaultdict(list)
    wanted, usual = set().union(*runs), min(max(5, len(corpus) // 50), 50)
    for number, text in enumerate(dict.fromkeys(corpus)):
        for run in wanted & _runs(text):
            holders[run].append(number)
            if len(holders[run]) > usual:
                wanted.remove(run)
    rare = [own & wanted for own in runs]
    most = [max(Counter(number for run in own for number in holders[run]).values(), default=0) for own in rare]
    near = [shared >= max(COPIED * len(own), 3) for shared, own in zip(most, rare, strict=True)]
    return np.array(near, bool) | same_words(texts, corpus)


def _runs(text: str) -> set[tuple[str, ...]]:
    words = words_of(text)
    return {*zip(words, words[1:], words[2:], strict=False)}
