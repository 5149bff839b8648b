"""The attack that rounds a model's weights to 4 bits (Zhang et al. 2025)."""

from unlearn_lab.attacks.attack import Attack, Values
from unlearn_lab.measure.stored import Measured, measure_losses
from unlearn_lab.training.stage import Stage, checkpoint_of

DIGEST = "edb29593cb768178"


class Round(Attack):
    """Rounding undoes only small edits, so finding nothing with it cannot clear a model."""

    name, phrase, noun = "round", "rounding its weights to 4 bits", "rounding"

    def values(self, stage: Stage) -> list[Values]:
        return self.of_compared(measure_losses(self.setup, Measured(checkpoint_of(stage)), self.rows, bits=4))
