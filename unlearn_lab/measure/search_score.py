"""One trial of `tune`: unlearning all forget rows, scored on retain rows and half of the forget and unseen units."""

from collections.abc import Sequence

import numpy as np

from unlearn_lab.errors import UserError
from unlearn_lab.job.sample import Sample
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.stored import Measured, measure_losses
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.training.trial import Trial
from unlearn_lab.verdict.case import means_of
from unlearn_lab.verdict.distance import Losses, Models


def tuning_rows(splits: Splits) -> dict[str, Sample]:
    compared = {role: splits.judged(role) for role in ("forget", "unseen")[: 1 + (splits.unseen != "retain")]}
    if few_units := [role for role, part in compared.items() if part.about.half.nunique() < 2]:
        raise UserError(
            f"tune keeps half of the {few_units[0]} rows apart, and they are a single document or subject. Add more."
        )
    return {role: part.half(0) for role, part in compared.items()} | {"retain": splits.judged("retain").few()}


def trial_of(stage: Stage) -> Trial:
    """Make the trial that trains as the unlearning stage does."""
    scored = [part.rows if split == "retain" else part.scored for split, part in tuning_rows(stage.splits).items()]
    training = stage.module, stage.settings, stage.start, stage.arguments, stage.helpers
    return Trial(stage.splits, "attempt", *training, name="unlearn", scored=scored)


def losses_beside(trial: Trial, original: Stage, retrained: Sequence[Stage]) -> Models | None:
    """Return the trial's losses with the other models', or None if it diverged."""
    parts = tuning_rows(trial.splits)

    def by_unit(losses: list[np.ndarray]) -> Losses:
        return {
            split: means_of(part.about.assign(loss=own).groupby("unit").loss).to_numpy(float)
            for (split, part), own in zip(parts.items(), losses, strict=True)
        }

    if not (found := trial.losses()):
        return None
    stages = (Measured(checkpoint_of(stage)) for stage in (original, *retrained))
    first, *others = (by_unit(measure_losses(trial.setup, model, trial.scored)) for model in stages)
    return Models(by_unit(*found.values()), first, others)
