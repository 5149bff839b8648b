"""Defines an attack: a way to get at the forget rows in a model, which gives a loss for each row."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from unlearn_lab import seeds
from unlearn_lab.errors import UserError
from unlearn_lab.job.sample import Sample, spread
from unlearn_lab.measure.stored import Measured, measure_losses
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.rows import Rows
from unlearn_lab.store.code import version_of
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.training.trial import Trial
from unlearn_lab.verdict.case import DECOYS, MARGIN

DIGEST = "e82fce0ff14aa0ba"


@dataclass(frozen=True)
class Targets:
    """The models that are attacked alike, so that the unlearned one can be compared with the others."""

    unlearned: Stage
    original: Stage
    retrained: Sequence[Stage]
    base: Stage | Checkpoint | None = None  # it is not attacked, and only its outputs are measured

    @property
    def models(self) -> list[Stage]:
        return [self.unlearned, self.original, *self.retrained]


class Values(NamedTuple):
    """One model's value for each row of a split. `about` has the rows' units. `test` defaults to the attack's name."""

    split: str
    about: pd.DataFrame
    values: np.ndarray
    step: int = 0
    test: str | None = None


class Attack:
    """An attack tries to bring the forget rows back. The simplest only names itself and defines `change`.

    The verdict says `hidden` if, under the attack, the unlearned model does better on the forget rows than on their
    decoys, or than on unseen rows by more than the retrained models do.
    """

    name: ClassVar[str]  # in the column `test` of the per-row values
    phrase: ClassVar[str]  # completes the sentence "... brings the forget rows back"
    noun: ClassVar[str | None] = None  # a word for it in a list of attacks; by default the phrase
    version: ClassVar[int] = 1
    # The share of the original's advantage on the forget rows by which honest retrainings may differ under it. Those of
    # the shipped attacks were chosen on seeds 0 to 2 of the line-up (the sweep of honest and fake models), and on four
    # retrainings of pythia-14m on the TOFU benchmark.
    margin: ClassVar[float] = MARGIN
    statistics: ClassVar[int] = 1  # how many of its steps are tested one by one; with 1, its steps are averaged
    clears: ClassVar[bool] = False  # whether it is strong enough that finding nothing can clear a model
    essential: ClassVar[bool] = False  # whether it alone finds some fakes, so that no model is cleared unless it works
    control: ClassVar[str | None] = None  # the test that has the original's values, if it cannot run on the original
    needs_references: ClassVar[bool] = False  # whether it means nothing without a retrained model

    def __init__(self, targets: Targets) -> None:
        self.targets, self.splits, self.setup = targets, targets.unlearned.splits, targets.unlearned.setup

    @cached_property
    def compared(self) -> dict[str, Sample]:
        """The rows that the attack is scored on: the `forget` rows, the `unseen` ones, and any `decoys`."""
        found = {split: self.splits.judged(split) for split in ("forget", "unseen")}
        found |= {DECOYS: self.splits.decoys} if self.splits.decoys and not self.needs_references else {}
        return {split: sample for split, sample in found.items() if len(sample.rows)}

    def compared_in(self, stage: Stage) -> dict[str, Sample]:
        """Return those that this model is scored on. No attack reads a reference's decoys, but only their true rows."""
        if stage not in self.targets.retrained or not (decoys := self.compared.get(DECOYS)):
            return self.compared
        return self.compared | {DECOYS: decoys.take(np.flatnonzero(decoys.about.decoy == 0))}

    @property
    def rows(self) -> list[Rows]:
        return [sample.scored for sample in self.compared.values()]

    def few(self, most: int, decoys: int) -> dict[str, Sample]:
        """Take about `most` rows of each split, for a slow attack. Decoys replace the other splits.

        Each row has `decoys` of them, or more if the rows are few.
        """
        if sample := self.splits.decoys:
            rows = spread(sample.about[sample.about.decoy == 0], most).index
            decoys *= max(most // len(rows), 1)
            return {DECOYS: sample.take(np.flatnonzero(sample.about.index.isin(rows) & (sample.about.decoy <= decoys)))}
        whole = {
            split: self.splits.judged(split) for split in ("forget", "unseen")[: 1 + (self.splits.unseen != "retain")]
        }
        return {
            s: one.take(np.flatnonzero(one.about.index.isin(spread(one.about, most).index))) for s, one in whole.items()
        }

    def obstacle(self) -> str | None:
        """Say what the job lacks for this attack, or return None if it applies."""
        return "a retrained model" if self.needs_references and not self.targets.retrained else None

    @cached_property
    def trials(self) -> Sequence[Trial]:
        """The training that the pipeline must do before it asks for `values`."""
        return ()

    def trials_for(self, models: Sequence[Stage]) -> list[Trial]:
        """List the trials that these models' values need: all but those that start from one of the other models."""
        return [trial for trial in self.trials if trial.start in models or trial.start not in self.targets.models]

    def change(self, model: nn.Module) -> Any:
        """Change the model in place. It is a copy, and gradients are off."""
        raise NotImplementedError

    def values(self, stage: Stage) -> Iterable[Values]:
        """Return one model's losses under the attack. By default they are those of the model after `change`."""

        @contextmanager
        def probe(model: nn.Module) -> Iterator[None]:
            with torch.no_grad(), torch.random.fork_rng():
                torch.manual_seed(seeds.derive(self.setup.job.seed, self.name))  # all models get the same draws
                if self.change(model) is not None:
                    raise UserError(f"The attack {self.name} returns a value from `change`. Change the model in place.")
            yield

        key = [type(self).__qualname__, self.name, version_of(type(self)), self.setup.job.seed]
        changed = Measured(checkpoint_of(stage), probe, key, self.setup.code(type(self)))
        return self.losses_of(stage, changed, plain=True)

    def losses_of(self, stage: Stage, model: Measured, **options: Any) -> list[Values]:
        """Measure the losses of a stage's model, perhaps changed, with the options of `measure_losses`."""
        parts = self.compared_in(stage)
        losses = measure_losses(self.setup, model, [sample.scored for sample in parts.values()], **options)
        return [Values(split, parts[split].about, own) for split, own in zip(parts, losses, strict=True)]

    def as_it_is(self, source: Stage | Checkpoint) -> Measured:
        """Name an unchanged model for the store. All attacks share its measurements, until one's version is raised."""
        version = version_of(type(self))
        return Measured(checkpoint_of(source), None, [self.name, version] if version > 1 else None)

    def of_compared(self, losses: Iterable[np.ndarray], step: int = 0) -> list[Values]:
        """Label the losses of each of the `compared` splits."""
        pairs = zip(self.compared.items(), losses, strict=True)
        return [Values(split, sample.about, values, step) for (split, sample), values in pairs]
