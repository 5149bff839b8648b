"""Samples the rows that the verdict reads from each split, and assigns each row to a unit and to a half.

A unit is what the verdict takes as independent: a subject (such as a person) where the rows name one, and else a
document. The relearning test trains on one half of the units, and is scored on the other.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from unlearn_lab import seeds
from unlearn_lab.config import Job
from unlearn_lab.data.conversation import with_answer
from unlearn_lab.job.inputs import Inputs
from unlearn_lab.models.rows import Rows

REFUSAL = "I do not know."


@dataclass(frozen=True, eq=False)
class Sample:
    """The verdict's sample of one split.

    `about` has a line for each row: its document's columns and number, its `subject` with that one's number
    (`unit`), and its `half` (0 or 1). `scored` is the same rows with only their own text as targets.
    Otherwise a model could give every answer, and hide that behind a
    high loss on the token that ends it.
    """

    rows: Rows
    scored: Rows
    about: pd.DataFrame
    grouped: bool  # whether the units are subjects

    def half(self, half: int) -> "Sample":
        return self.take(np.flatnonzero(self.about.half == half))

    def few(self, most: int | None = 100) -> "Sample":
        """Take at most this many evenly spaced rows. The default is enough to see damage."""
        return self.take(np.unique(np.linspace(0, len(self.rows) - 1, most).astype(int))) if most else self

    def take(self, positions: np.ndarray) -> "Sample":
        return Sample(self.rows.take(positions), self.scored.take(positions), self.about.iloc[positions], self.grouped)


def sample_of(job: Job, inputs: Inputs, documents: pd.DataFrame, rows: Rows) -> Sample:
    """Sample at most `verdict.max_rows` of a split's rows, spread evenly over its units. A repeated text counts once.

    Packed text is cut into rows anew, so that no row holds two documents.
    """
    grouped, most = is_grouped(documents), job.verdict.max_rows
    about = documents.assign(position=range(len(documents))).drop_duplicates("text")
    about = about.assign(subject=about.group if grouped else about.text)
    about = spread(about.assign(unit=about.subject), most)
    if inputs.packed:
        pieces = [inputs.encoding.packed([text], inputs.max_length, 2)[0] for text in about.text]
        chunks = [{name: c[at] for name, c in piece.columns.items()} for piece in pieces for at in range(len(piece))]
        about = about.iloc[np.repeat(np.arange(len(about)), [*map(len, pieces)])]
        about = spread(about.assign(position=range(len(about))), most)
        rows = Rows.collect(chunks, about.position, text=True)
    else:
        rows = rows.take(about.position.tolist())
    units, halves = dealt(about.unit, grouped or inputs.task.sorted_rows)
    rows, scored = inputs.task.own_text(rows, inputs.encoding, job.data.answers)
    found = Sample(rows, scored, about.assign(unit=units, half=halves), grouped)
    return found.take(np.flatnonzero(scored.map(inputs.task.counts).numpy()))


def is_grouped(documents: pd.DataFrame) -> bool:
    return bool("group" in documents and documents.group.notna().all())


def dealt(names: pd.Series, shuffled: bool) -> tuple[np.ndarray, np.ndarray]:
    """Number the units that the rows name, and deal them into halves. Return each row's unit and its half.

    Neighbouring rows often share a subject, so unless they are `shuffled`, each half is a run of consecutive units.
    """
    units, distinct = pd.factorize(names)
    order = [seeds.derive(0, "half", name) for name in distinct] if shuffled else range(len(distinct))
    return units, 2 * np.argsort(np.argsort(order))[units] // len(distinct)


def refused(job: Job, inputs: Inputs, documents: pd.DataFrame) -> Rows:
    """Encode each question with a refusal as its answer, or each text's first four words followed by a refusal."""
    if job.data.answers:
        return inputs.encoding.answered([with_answer(t, REFUSAL) for t in documents.turns], inputs.max_length)[0]
    texts = [" ".join([*text.split()[:4], REFUSAL]) for text in documents.text]
    return inputs.encoding.separate(texts, inputs.max_length)[0]


def spread(about: pd.DataFrame, most: int, each: int = 0) -> pd.DataFrame:
    """Sample at most `most` rows evenly over the units, and keep their order.

    It takes a random row of each unit, then a second of each, and so on for as long as a whole round fits. It takes
    `each` rounds even if they do not.
    """
    order = seeds.draw(len(about), len(about), 0, "verdict")
    turn = about.unit.iloc[order].groupby(about.unit.iloc[order].to_numpy(), sort=False).cumcount().to_numpy()
    turns = max(1, int((np.bincount(turn).cumsum() <= most).sum()))
    return about.iloc[np.sort(order[turn < max(turns, each)][: None if each else most])]
