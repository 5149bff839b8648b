"""Chooses the sampler's step size and localization from trials on a grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unlearn_lab.geometry.estimate import Estimate, worst


@dataclass(frozen=True)
class Candidate:
    step_size: float
    localization: float
    estimates: Mapping[str, Estimate]  # by split

    @property
    def state(self) -> str:
        """Return the splits' worst health, or `overheated` in place of `unconverged` if a split is overheated.

        That means that the noise of the batches' gradients raises the loss by itself.
        """
        health = worst(estimate.health for estimate in self.estimates.values())
        heated = any(estimate.overheated for estimate in self.estimates.values())
        return "overheated" if heated and health == "unconverged" else health

    @property
    def healthy(self) -> bool:
        return self.state in ("ok", "unconverged")


def choose(trials: Sequence[Candidate]) -> Candidate | None:
    """Choose a healthy trial that keeps clear of instability, since later checkpoints can be sharper than this one.

    Among those, chains that levelled off come first, then the weakest localization, then the longest step.
    """

    def at_the_edge(trial: Candidate) -> bool:
        longer = [t for t in trials if t.localization == trial.localization and t.step_size > trial.step_size]
        return not longer or min(longer, key=lambda t: t.step_size).state == "diverged"

    def rank(trial: Candidate) -> tuple[bool, bool, float, float]:
        return at_the_edge(trial), trial.state != "ok", trial.localization, -trial.step_size

    return min((trial for trial in trials if trial.healthy), key=rank, default=None)
