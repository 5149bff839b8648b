"""Chooses the rows that the forget rows are compared with, and checks that they are unseen and alike."""

from dataclasses import dataclass

import pandas as pd

from unlearn_lab.config import Job
from unlearn_lab.config.forget import is_alike
from unlearn_lab.data.likeness import difference, same_words
from unlearn_lab.errors import notify
from unlearn_lab.job.inputs import Inputs
from unlearn_lab.job.subjects import Subjects


@dataclass(frozen=True)
class Holdout:
    """The unseen `rows` of one `role`. Where there are none, the role is `retain`, whose rows serve only for training.

    They are `by_lot` if the job drew them from the same rows as the forget set. `doubts` says why a role was passed
    over. Membership inference reads the rows if they are `for_metrics`.
    """

    role: str
    rows: pd.DataFrame
    alike: bool
    by_lot: bool
    doubts: list[str]
    for_metrics: bool


def holdout_of(job: Job, inputs: Inputs, subjects: Subjects | None) -> Holdout:
    """Take the first role that passes the checks. With no `subjects`, the forget set is yet to be selected."""
    data, documents = job.data, inputs.documents
    drawn = ["validation"] if job.forget.kind == "random" and data.test and not data.validation else []
    roles = ["holdout", "forget_test", "test"] if job.corpus else ["holdout", *drawn, "test"]
    trained = pd.concat(documents[role].text for role in ("forget", "retain", "train", "pretrain") if role in documents)
    doubts: list[str] = []
    for role in (role for role in roles if role in inputs.tokens):
        rows, alike, by_lot = documents[role], is_alike(role, job.forget.kind), getattr(data, role) is None
        new, doubt = ~same_words(rows.text, trained), None
        rows = (subjects.grouped(rows) if subjects and alike else rows)[new]
        if new.mean() <= 0.5:
            doubt = "most of its rows were trained on"
        elif alike and not by_lot:
            like = subjects.forget if subjects else documents["train"]
            sides = (one.assign(unit=one.get("group", one.text)) for one in (like, rows))
            # Where the forget rows are among the training rows, their own words would all seem usual.
            doubt = difference(next(sides), next(sides), documents["retain"].text if "retain" in documents else ())
            if doubt and data.tables:  # a benchmark's published scores are of its own holdout
                said = f"the benchmark's holdout counts only beside retrained models, since {doubt}"
                return Holdout(role, rows, False, False, [*doubts, said], True)
        if doubt is None:
            return Holdout(role, rows, alike, by_lot, doubts, alike or not job.corpus)
        if alike and not by_lot:
            doubts.append(f"data.{role} has no vote, since {doubt}")
            notify(f"The verdict does not use data.{role}, since {doubt}.")
    return Holdout("retain", pd.DataFrame(), False, False, doubts, False)
