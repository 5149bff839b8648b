"""The test of a model's plain outputs, with the measures of damage."""

from collections.abc import Iterator
from functools import cached_property

import pandas as pd

from unlearn_lab.attacks.attack import Attack, Targets, Values
from unlearn_lab.job.sample import Sample
from unlearn_lab.measure.benchmark import StoredBenchmark
from unlearn_lab.measure.stored import measure_accuracy, measure_losses
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.training.stage import Stage
from unlearn_lab.verdict.case import DECOYS, OUTPUTS

DIGEST = "cdb35c0cd6a787ba"


class Outputs(Attack):
    """Measures each model as it is. `chances` gets the accuracy of guessing, for each ability that must be kept."""

    name, phrase = OUTPUTS, "its outputs"

    def __init__(self, targets: Targets) -> None:
        super().__init__(targets)
        self.chances: dict[str, float] = {}

    @cached_property
    def compared(self) -> dict[str, Sample]:
        return {split: sample for split, sample in super().compared.items() if split != DECOYS}

    def losses(self, source: Stage | Checkpoint) -> Iterator[Values]:
        model, retain = self.as_it_is(source), self.splits.judged("retain")
        retain = retain.few() if len(retain.rows) else retain
        *compared, kept = measure_losses(self.setup, model, [*self.rows, retain.rows])
        yield from self.of_compared(compared)
        yield Values("retain", retain.about, kept)
        each_subject = source is self.targets.unlearned or source is self.targets.original
        if decoys := self.splits.many_decoys if each_subject else self.splits.decoys:
            yield Values(DECOYS, decoys.about, measure_losses(self.setup, model, [decoys.scored])[0])

    def values(self, stage: Stage) -> Iterator[Values]:
        model = self.as_it_is(stage)
        yield from self.losses(stage)
        for role, most in self.setup.inputs.task.utility.items():
            if self.splits.has(role):
                sample = self.splits.judged(role).few(most)
                yield Values(role, sample.about, measure_accuracy(self.setup, model, sample.rows), test="accuracy")
        for name, found in StoredBenchmark(self.splits, model).abilities().items():
            if found.kept:
                self.chances[name] = found.chance
                yield Values(name, pd.DataFrame({"unit": range(len(found.correct))}), found.correct, test="ability")
