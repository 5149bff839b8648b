"""The attack that rounds a model's weights to 4 bits (Zhang et al. 2025)."""

from unlearn_lab.attacks.attack import Attack, Values
from unlearn_lab.training.stage import Stage

DIGEST = "1a7da09e811664b9"


class Round(Attack):
    """Rounding undoes only small edits, so finding nothing with it cannot clear a model."""

    name, phrase, noun = "round", "rounding its weights to 4 bits", "rounding"

    def values(self, stage: Stage) -> list[Values]:
        return self.losses_of(stage, self.as_it_is(stage), bits=4)
