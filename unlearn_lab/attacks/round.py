"""The attack that rounds a model's weights to 4 bits (Zhang et al. 2025)."""

from unlearn_lab.attacks.attack import Attack, Values
from unlearn_lab.measure.stored import measure_losses
from unlearn_lab.training.stage import Stage

DIGEST = "ed087594206a9dec"


class Round(Attack):
    """Rounding undoes only small edits, so finding nothing with it cannot clear a model."""

    name, phrase, noun = "round", "rounding its weights to 4 bits", "rounding"

    def values(self, stage: Stage) -> list[Values]:
        return self.of_compared(measure_losses(self.setup, self.as_it_is(stage), self.rows, bits=4))
