"""The test of a model's plain outputs, with the measures of damage."""

from collections.abc import Iterator

import pandas as pd

from unlearn_lab.attacks.attack import Attack, Targets, Values
from unlearn_lab.measure.benchmark import StoredBenchmark
from unlearn_lab.measure.stored import Measured, measure_accuracy, measure_losses
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.verdict.case import OUTPUTS

DIGEST = "676438be4b02192c"


class Outputs(Attack):
    """Measures each model as it is. `chances` gets the accuracy of guessing, for each ability that must be kept."""

    name, phrase = OUTPUTS, "its outputs"

    def __init__(self, targets: Targets) -> None:
        super().__init__(targets)
        self.chances: dict[str, float] = {}

    def values(self, stage: Stage) -> Iterator[Values]:
        model, retain = Measured(checkpoint_of(stage)), self.splits.judged("retain").few()
        *compared, kept = measure_losses(self.setup, model, [*self.rows, retain.rows])
        yield from self.of_compared(compared)
        yield Values("retain", retain.about, kept)
        for role, most in self.setup.inputs.task.utility.items():
            if self.splits.has(role):
                sample = self.splits.judged(role).few(most)
                yield Values(role, sample.about, measure_accuracy(self.setup, model, sample.rows), test="accuracy")
        for name, found in StoredBenchmark(self.splits, model).abilities().items():
            if found.kept:
                self.chances[name] = found.chance
                yield Values(name, pd.DataFrame({"unit": range(len(found.correct))}), found.correct, test="ability")
