"""Defines a measurer, which turns each checkpoint of a job into rows of results."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.errors import Pruned, notify
from unlearn_lab.evaluation.metric import Score
from unlearn_lab.geometry.estimate import Estimate
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.evidence import StoredEvidence
from unlearn_lab.measure.stored import Measured
from unlearn_lab.methods.method import Method
from unlearn_lab.results.table import Measurement
from unlearn_lab.training.stage import Stage


@dataclass(frozen=True)
class Moment:
    """The end of one epoch. With no `stage` it is the base. `at` is the template for its rows of results.

    `rows` and `llc` hold what the measurers before this one have found there.
    """

    stage: Stage | None
    end: EpochEnd
    at: Measurement
    evidence: StoredEvidence
    rows: list[Measurement] = field(default_factory=list)
    llc: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # by split and layer

    @property
    def label(self) -> str:
        return self.stage.label if self.stage else "base"

    def is_due(self, when: str) -> bool:
        """Whether LLCs are estimated here. A retrained model needs them only at its end."""
        return when != "never" and (self.end.last or (when == "epochs" and self.at.phase != "retrain"))

    def models(self, split: str) -> Iterator[tuple[str, Measured]]:
        """Yield each metric suffix with its model: the checkpoint itself, then on forget splits under each probe."""
        yield "", Measured(self.end.checkpoint)
        if (stage := self.stage) and issubclass(stage.module, Method) and split.startswith("forget"):
            for name, probe in stage.module(**stage.arguments).probes(stage.seed).items():
                key = [name, stage.seed, stage.keyed_arguments, *stage.step.settings.get("files", ())]
                yield f"_{name}", Measured(self.end.checkpoint, probe, key, stage.step.code)

    def row(self, score: Score) -> Measurement:
        row = replace(self.at, metric=score.metric, split=score.split, against=score.against)
        if not math.isfinite(score.value):
            return replace(row, health="diverged")
        return replace(row, value=float(score.value), stderr=float(score.stderr))

    @contextmanager
    def unless_pruned(self) -> Iterator[None]:
        """Skip, with a note, a measurement that is not in the store and whose checkpoint has been pruned."""
        try:
            yield
        except Pruned:
            if self.stage is None or self.end.last:
                raise
            notify(
                f"The earlier epochs of {self.stage.phase} have been pruned, so their new measurements are skipped, as "
                f"are summaries that need every epoch. Add recompute={self.stage.phase} to train that phase again."
            )


class Measurer:
    """The recorder calls each measurer's methods in the order in which the job reaches them."""

    def __init__(self, splits: Splits) -> None:
        self.splits, self.setup, self.job = splits, splits.setup, splits.setup.job
        self.traces: dict[str, Path] = {}  # the store's files of its sampling chains, by name
        self.diverged: set[str] = set()  # the phases that did not run to their end

    def epoch(self, moment: Moment) -> Iterable[Measurement]:
        return ()

    def references(self, original: Moment, retrained: Sequence[Moment]) -> Iterable[Measurement]:
        """Measure what needs the ends of the original and of all retrained models, once those exist."""
        return ()

    def summary(self, table: pd.DataFrame) -> Iterable[Measurement]:
        """Sum up the whole job, given all results so far."""
        return ()
