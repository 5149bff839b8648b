"""Tests the new model and the base for each person, with the verdict's tests and the old model as their control."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab.attacks.attack import Targets, Values
from unlearn_lab.attacks.outputs import Outputs
from unlearn_lab.attacks.table import attacks_named
from unlearn_lab.erasure.people import People
from unlearn_lab.erasure.search import Found
from unlearn_lab.job.decoys import units_of
from unlearn_lab.job.sample import Sample
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.stored import Measured, measure_losses
from unlearn_lab.pipeline import tested, train_all
from unlearn_lab.training.given import given
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.verdict.case import DECOYS, OUTPUTS, Harm
from unlearn_lab.verdict.decoys import chances, levels_of
from unlearn_lab.verdict.rules import Decision, decide
from unlearn_lab.verdict.subjects import SEEN, subjects_of
from unlearn_lab.verdict.tables import by_loss

FOUND = ("remembered", "hidden")
SCORED, RETAINED = 20, 64  # the most rows of each person, and of the remaining ones, whose losses are reported


class _Outputs(Outputs):
    """Reads the forget rows and their decoys, and a few retain rows unless the model is the base."""

    @cached_property
    def compared(self) -> dict[str, Sample]:
        return {"forget": self.splits.judged("forget")}

    def values(self, stage: Stage) -> Iterator[Values]:
        parts = self.compared | ({DECOYS: decoys} if (decoys := self.splits.many_decoys) else {})
        for split, sample in parts.items():
            yield Values(split, sample.about, _losses(stage, sample.scored))
        if getattr(self.targets.unlearned, "location", None):
            retain = self.splits.judged("retain").few(RETAINED)
            yield Values("retain", retain.about, _losses(stage, retain.rows))


def _losses(stage: Stage, rows: Any) -> np.ndarray:
    return measure_losses(stage.setup, Measured(checkpoint_of(stage)), [rows])[0]


@dataclass(frozen=True)
class Checks:
    """Compares the models at the locations `old` and `new`. The new one is `exact` if it was retrained here."""

    setup: Setup
    people: People
    old: str
    new: str
    exact: bool

    def of(self, some: Sequence[Found]) -> dict[Found, dict[str, Any]]:
        """Test these people together, and return each one's part of the record."""
        results = {own: _undecided("No row of this person has text that the model reads.") for own in some}
        if not (inputs := self.people.only(some)):
            return results
        old, new, base = self._models(splits := Splits(replace(self.setup, inputs=inputs)))
        rows, decision, _ = tested(_Outputs(Targets(new, old, [])), attacks_named(self.setup.job.verdict.tests))
        decision = decide(replace(decision.case, exact=self.exact and not decision.case.planned))
        words = _words(rows, decision)
        of_base = _words(*tested(_Outputs(Targets(base, old, [])), ())[:2]) if base else None
        units = units_of(splits.subjects, splits.judged("forget")).index
        for own in (own for own in some if self.people.groups[own] in units):
            word, p, shown = words.loc[unit := units.get_loc(self.people.groups[own]), ["verdict", "p", "shown"]]
            knows = None if of_base is None else of_base.verdict[unit] in FOUND
            word = "hidden" if knows and word not in FOUND else word
            because = _because(word, bool(knows), bool(shown), decision, decoys=not math.isnan(p))
            results[own] = {"verdict": word, "because": because, "p": None if math.isnan(p) else p, "base_knows": knows}
        return results

    def scores(self, found: Sequence[Found]) -> dict[Found, dict[str, float]]:
        """Return each person's mean loss under each model, on the text of their first rows."""
        inputs, forget = self.people.inputs, self.people.inputs.documents["forget"]
        _, rows = inputs.task.own_text(inputs.tokens["forget"], inputs.encoding, self.setup.job.data.answers)
        places = {own: np.flatnonzero(forget.row.isin(own.rows[:SCORED]))[:SCORED] for own in found}
        every = np.unique(np.concatenate([*places.values()]))
        stages = zip(("before", "after", "base"), self._models(Splits(self.setup)), strict=True)
        losses = pd.DataFrame({name: _losses(stage, rows.take(every)) for name, stage in stages if stage}, every)
        return {own: _numbers(losses.loc[at].mean().to_dict()) for own, at in places.items() if len(at)}

    def retained(self) -> Harm:
        """Compare the two models on a sample of the remaining rows."""
        old, new, _ = self._models(splits := Splits(self.setup))
        before, after = (_losses(stage, splits.judged("retain").few(RETAINED).rows) for stage in (old, new))
        return by_loss("the old model", float(before.mean()), float(after.mean()), pd.Series(after - before).sem())

    def _models(self, splits: Splits) -> tuple[Stage, Stage, Stage | None]:
        """Return the old model, the new one and the base. A classifier's base has no head, so it cannot be tested."""
        old, new = given(splits, "finetune", self.old), given(splits, "unlearn", self.new)
        base = None if splits.inputs.base.new else given(splits, "unlearn", None)
        train_all(*filter(None, (old, new, base)))
        return old, new, base


def _numbers(values: Mapping[str, float]) -> dict[str, Any]:
    return {name: round(value, 4) if math.isfinite(value) else None for name, value in values.items()}


def _undecided(because: str) -> dict[str, Any]:
    return {"verdict": "undecided", "because": because, "p": None, "base_knows": None}


def _words(rows: pd.DataFrame, decision: Decision) -> pd.DataFrame:
    """Give each unit its `verdict`, its `p`, and whether the old model has `shown` it.

    The verdict's tests have no vote on a person whom the old model lacks, such as one who was erased before. That
    person is still `remembered` if their chance is small, and their loss is under half of both the decoys' and the
    old model's.
    """
    words = subjects_of(decision).set_index("row").reindex(decision.case.first_rows).reset_index().assign(shown=False)
    plain = pd.DataFrame(rows.to_numpy(), columns=rows.columns).infer_objects()
    plain = plain[(plain.test == OUTPUTS) & (plain.split == DECOYS)]
    if len(plain) and np.isfinite(plain.value).all():
        own, control = (levels_of(plain[plain.model == model]) for model in ("unlearned", "original"))
        p, shown = chances(own), chances(control) <= SEEN
        usual = np.minimum((own.iloc[:, 1:] ** 2).mean(axis=1), control[0] ** 2)
        alone = (p <= decision.case.level / 2 / len(own)) & (own[0] ** 2 < usual / 2)
        words.loc[own.index[alone], "verdict"] = "remembered"
        words.loc[own.index, "p"], words.loc[own.index, "shown"] = p, shown
    return words


def _because(word: str, base_knows: bool, shown: bool, decision: Decision, decoys: bool) -> str:
    if base_knows:
        return "The base already knows this person, so retraining from it cannot remove them."
    if word != "undecided":
        return {
            "no_trace": "The tests find this person in the old model, and not in the new one.",
            "remembered": "The new model still gives this person's rows far better than a model that never saw them.",
            "hidden": "The new model's outputs do not show this person, but an attack brings them back.",
        }[word]
    if not decoys:
        return "This person's rows have no decoys, since no text to predict follows their name, so no test applies."
    if not shown:
        return "The tests do not find this person even in the old model, so finding nothing in the new one says little."
    if decision.word == "damaged":
        return "The new model knows the remaining rows much worse than the old one, so finding nothing says little."
    if decision.flagged or decision.suspects:
        return "There is a sign of these people's rows, too weak to name this person and too strong to clear them."
    return "No test finds this person, but the tests lack the power to clear them."
