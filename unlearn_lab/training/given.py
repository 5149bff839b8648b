"""Wraps a model from elsewhere as a stage: an audit's, one of `retrain.checkpoints`, or a given original."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from unlearn_lab.callbacks.epochs import weights_file
from unlearn_lab.job.given import load_given
from unlearn_lab.job.splits import Splits
from unlearn_lab.models.base import save_tensors, weights_of
from unlearn_lab.phases.phase import Phase
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import write_json
from unlearn_lab.training.stage import Stage


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Stage):
    """A stage of one epoch that copies the weights at `location`. With None it uses the base's, without a copy."""

    location: str | None
    digest: str

    @cached_property
    def step(self) -> Step:
        inputs, location = self.setup.inputs, self.location

        def compute(folder: Path) -> None:
            save_tensors(weights_of(load_given(inputs, location)) if location else {}, folder / weights_file(1))
            write_json(folder / "outcome.json", {"notes": [{}], "diverged": False})

        return Step("given", "weights", 1, {"weights": self.digest}, compute)


def given(splits: Splits, phase: str, location: str | None, repeat: int | None = None) -> Stage:
    start, settings = splits.inputs.base.start(0), splits.setup.job.finetune
    digest = splits.setup.given[location] if location else splits.inputs.base.digest
    return Given(splits, phase, Phase, settings, start, repeat=repeat, location=location, digest=digest)
