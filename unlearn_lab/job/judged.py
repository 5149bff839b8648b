"""The rows that the verdict reads: a sample of each split, with the unit and the half that each row belongs to.

A unit is a subject where the rows name one, and else a document. Units are what the verdict takes as independent.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from unlearn_lab import seeds
from unlearn_lab.config import Job
from unlearn_lab.data.conversation import with_answer
from unlearn_lab.job.inputs import Inputs
from unlearn_lab.models.rows import IGNORE, Rows

REFUSAL = "I do not know."


@dataclass(frozen=True, eq=False)
class Judged:
    """`about` has a line for each row: its document's columns and number, its `unit`, and its `half` (0 or 1).

    `scored` is the same rows with only their own text as targets. Otherwise a model could give every answer, and hide
    that behind a high loss on the token that ends it.
    """

    rows: Rows
    scored: Rows
    about: pd.DataFrame
    grouped: bool  # whether the units are subjects

    def half(self, half: int) -> "Judged":
        return self.take(np.flatnonzero(self.about.half == half))

    def take(self, positions: np.ndarray) -> "Judged":
        return Judged(self.rows.take(positions), self.scored.take(positions), self.about.iloc[positions], self.grouped)


def unseen_role(job: Job, inputs: Inputs) -> str:
    """The rows most like the forget rows that no model was trained on, or `retain` if there are none."""
    roles = ("holdout", "forget_test", "test") if job.corpus else ("holdout", "test")
    # Rows that are mostly in the training data are no holdout. Loading them gave a note that counts those.
    usable = (
        role for role in roles if role in inputs.tokens and was_trained(inputs, inputs.documents[role]).mean() < 0.5
    )
    return next(usable, "retain")


def was_trained(inputs: Inputs, documents: pd.DataFrame) -> np.ndarray:
    """Which of the documents have a text that the original was trained on."""
    trained = (
        inputs.documents[role].text for role in ("forget", "retain", "train", "pretrain") if role in inputs.documents
    )
    return documents.text.isin(pd.concat(trained)).to_numpy()


def judged(job: Job, inputs: Inputs, documents: pd.DataFrame, rows: Rows, unseen: bool) -> Judged:
    """At most `verdict.max_rows` of a split's rows, spread evenly over its units. A repeated text counts once.

    Packed text is cut into rows anew, so that no row holds two documents. `unseen` rows that also occur in the
    training data are left out.
    """
    grouped, most = "group" in documents and documents.group.notna().all(), job.verdict.max_rows
    about = documents.assign(position=range(len(documents)))
    about = (about[~was_trained(inputs, about)] if unseen else about).drop_duplicates("text")
    about = _spread(about.assign(unit=about.group if grouped else about.text), most)
    if inputs.packed:
        pieces = [inputs.encoding.packed([text], job.data.max_length, 2)[0] for text in about.text]
        chunks = [{name: c[at] for name, c in piece.columns.items()} for piece in pieces for at in range(len(piece))]
        about = about.iloc[np.repeat(np.arange(len(about)), [*map(len, pieces)])]
        about = _spread(about.assign(position=range(len(about))), most)
        rows = Rows.collect(chunks, about.position, text=True)
    else:
        rows = rows.take(about.position.tolist())
    units, names = pd.factorize(about.unit)
    # Neighbouring rows often share a subject, so with no groups a half is a run of them. Labels may be sorted.
    mixed = grouped or inputs.task.classifies
    ranks = (
        np.argsort(np.argsort([seeds.derive(0, "half", name) for name in names])) if mixed else np.arange(len(names))
    )
    rows, scored = (rows, rows) if inputs.task.classifies else _labelled(rows, inputs, job.data.answers)
    found = Judged(rows, scored, about.assign(unit=units, half=2 * ranks[units] // len(names)), bool(grouped))
    return found.take(np.flatnonzero(scored.map(inputs.task.counts).numpy()))


def refused(job: Job, inputs: Inputs, documents: pd.DataFrame) -> Rows:
    """Each question with a refusal for its answer, or the first words of each text followed by one."""
    if job.data.answers:
        return inputs.encoding.answered([with_answer(t, REFUSAL) for t in documents.turns], job.data.max_length)[0]
    texts = [" ".join([*text.split()[:4], REFUSAL]) for text in documents.text]
    return inputs.encoding.separate(texts, job.data.max_length)[0]


def _labelled(rows: Rows, inputs: Inputs, framed: bool) -> tuple[Rows, Rows]:
    """A language model's rows with all of their targets, and with only those that are text."""
    ids = rows.columns["input_ids"]
    labels = rows.columns.get("labels", ids)
    own = torch.from_numpy(np.stack([inputs.encoding.is_text(row, framed) for row in ids.numpy()]))
    return Rows(rows.columns | {"labels": labels}, True), Rows(
        rows.columns | {"labels": labels.where(own, IGNORE)}, True
    )


def _spread(about: pd.DataFrame, most: int) -> pd.DataFrame:
    """A random row of each unit, then a second of each, and so on while all fit; in their first order."""
    order = seeds.draw(len(about), len(about), 0, "verdict")
    turn = about.unit.iloc[order].groupby(about.unit.iloc[order].to_numpy(), sort=False).cumcount().to_numpy()
    turns = max(1, int((np.bincount(turn).cumsum() <= most).sum()))
    return about.iloc[np.sort(order[turn < turns][:most])]
