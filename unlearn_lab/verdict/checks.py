"""Checks what the tests assume: that each reference is a real retraining, and that the holdout is alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab.verdict.case import DECOYS, UNSEEN, means_of
from unlearn_lab.verdict.decoys import KINDS, fall, gains, has_power, levels_of
from unlearn_lab.verdict.recital import FEWEST, MOST, recital
from unlearn_lab.verdict.statistics import Contrast

Model = tuple[str, int]  # as in ("retrained", 1)
ORIGINAL, BASE = ("original", 0), ("base", 0)
SURE = 3.0  # standard errors
MOST_COPIED = 0.1  # the share of the forget rows that may be in the retain rows, for a retraining to lack the others
MEMORISED = 0.3  # a mean loss in nats that is this low, and this share of that on unseen rows, shows training


@dataclass
class Checked:
    """The `references` that have a vote, whether the `holdout` has one, and a clause for each thing that failed.

    `bias` is the share of the original's gain over the decoys that these references have too.
    """

    references: list[Model]
    holdout: bool
    bias: float = 0.0
    doubts: list[str] = field(default_factory=list)


def check(rows: pd.DataFrame, facts: Mapping[str, Any]) -> Checked:
    """Check the evidence, from every model's rows under the test of the outputs."""
    models = _Models(rows, facts)
    references = [model for model in models.rows if model[0] == "retrained"]
    found = Checked(references, facts["unseen"] != "retain", doubts=[*facts["doubts"]])
    if facts["decoys"] and not models.by_decoys:
        found.doubts.append("the decoys have no vote, since even the original hardly prefers the true rows to them")
    spoilt = facts["copied"] > MOST_COPIED
    if facts["copied"]:
        share = f"{max(facts['copied'], 0.01):.0%}"
        found.doubts.append(f"{share} of the forget rows are also among the retain rows, so retraining keeps them")
    if BASE in models.rows and models.knows(BASE):
        spoilt = True
        found.doubts.append("the base already knows the forget rows, so retraining from it cannot remove them")
    if spoilt and references:
        found.references, found.doubts[-1] = [], f"{found.doubts[-1]} and the retrained models have no vote"
    telling = [m for m in (BASE, *references) if m in models.rows and not models.knows(m) and models.tells_apart(m)]
    if telling and not facts["by_lot"] and not spoilt:
        found.holdout = False
        found.doubts.append("the holdout has no vote, since a model that saw neither tells it from the forget rows")
    for model in [*found.references]:
        if fault := models.fault(model):
            found.references.remove(model)
            found.doubts.append(f"retrained model {model[1]} has no vote, since {fault}")
    found.bias = max(float(np.mean([models.gain(model, -1) for model in found.references] or [0])), 0)
    return found


class _Models:
    def __init__(self, rows: pd.DataFrame, facts: Mapping[str, Any]) -> None:
        self.facts, self.rows = facts, dict(iter(rows.groupby(["model", "repeat"])))
        self.levels = {m: levels_of(own[own.split == DECOYS]) for m, own in self.rows.items() if facts["decoys"]}
        self.by_decoys = bool(self.levels) and has_power(self.levels[ORIGINAL], facts["decoys"])

    def losses(self, model: Model, split: str) -> pd.Series:
        return means_of(self.rows[model].pipe(lambda own: own[own.split == split]).groupby("unit").value)

    def gain(self, model: Model, errors: float = 0) -> float:
        """Return the model's gain over the decoys, plus some standard `errors`, as a share of the original's."""
        if not self.by_decoys:
            return 0.0
        own, decoys = gains(self.levels[model]), self.levels[model].iloc[:, 1:]
        error = (decoys.var(axis=1).mean() / len(own)) ** 0.5
        return float((own.mean() + errors * error) / gains(self.levels[ORIGINAL]).mean())

    def knows(self, model: Model) -> bool:
        """Tell whether the model gives the forget rows as only one that was trained on them would."""
        if (
            self.by_decoys
            and self.gain(model, -SURE) > 2 * KINDS[self.facts["decoys"]][0]
            and fall(self.levels[model]) > 0.5
        ):
            return True
        recited = recital(self.rows[model], self.rows[ORIGINAL], [], self.facts)
        own, theirs = (recited and recited[0].standing) or (0, 0)
        if own >= max(FEWEST, MOST * theirs):
            return True
        forget, unseen = (self.losses(model, split).mean() for split in ("forget", UNSEEN))
        return (
            self.tells_apart(model)
            and (self.facts["by_lot"] or forget < MEMORISED * min(unseen, 1))
            and self._looks_trained(model)
        )

    def tells_apart(self, model: Model) -> bool:
        """Tell whether the model's losses on the forget units differ from those on the unseen ones."""
        forget, unseen = (self.losses(model, split) for split in ("forget", UNSEEN))
        if not self.facts["alike"] or unseen.empty:
            return False
        losses = np.concatenate([forget, unseen])
        return (
            abs(Contrast(losses, losses, [], len(forget), self.facts["units"] != "subjects").finding("", 0, 0).z) > SURE
        )

    def fault(self, model: Model) -> str | None:
        if not np.isfinite(self.losses(model, "forget")).all():
            return "its losses are no numbers"
        if self.knows(model):
            return "it knows the forget rows"
        retain, forget = (self.losses(model, split) - self.losses(ORIGINAL, split) for split in ("retain", "forget"))
        if retain.mean() - SURE * np.nan_to_num(retain.sem()) > min(max(forget.mean() / 2, 0.1), 1):
            return "it has not learned the retain rows as the original has"
        if not self.by_decoys and self.tells_apart(model) and self._looks_trained(model):
            return "it may know the forget rows"
        return None

    def _looks_trained(self, model: Model) -> bool:
        """Tell whether the model's lead on the forget rows over the unseen ones is at least half of the original's."""
        own, theirs = (
            self.losses(m, UNSEEN).mean() ** 0.5 - self.losses(m, "forget").mean() ** 0.5 for m in (model, ORIGINAL)
        )
        return bool(own > theirs / 2 > 0)
