"""A stage: one training phase of a job, as a step of the store. It describes the training, and reads its outcome."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from unlearn_lab import seeds
from unlearn_lab.callbacks.epochs import EpochEnd, weights_file
from unlearn_lab.config import PhaseSettings
from unlearn_lab.config.additions import without_additions
from unlearn_lab.job.plugins import input_digests
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.half_precision import NARROW
from unlearn_lab.models.lora import has_unusual_layers
from unlearn_lab.phases.phase import Phase
from unlearn_lab.store.code import version_of
from unlearn_lab.store.entries import TIMING, Step
from unlearn_lab.store.files import read_json

_SCORING = ("recovery", "attempt")  # the phases that keep losses and no weights


@dataclass(frozen=True, eq=False)
class Stage:
    """A stage trains `module` with `settings`, from the end of `start`. `phase` is also its kind in the store."""

    splits: Splits
    phase: str
    module: type[Phase]
    settings: PhaseSettings
    start: "Stage | Checkpoint"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    helpers: Mapping[str, "Stage"] = field(default_factory=dict)
    repeat: int | None = None
    name: str | None = None
    purpose: tuple[Any, ...] = ()  # what its seed is derived from, in place of its label

    @property
    def setup(self) -> Setup:
        return self.splits.setup

    @property
    def label(self) -> str:
        return (self.name or self.phase) + ("" if self.repeat is None else f" {self.repeat}")

    @property
    def seed(self) -> int:
        own = getattr(self.settings, "seed", None)  # only unlearning may have one
        return seeds.derive(self.setup.job.seed if own is None else own, *self.purpose or [self.label])

    @property
    def keyed_arguments(self) -> dict[str, Any]:
        added = self.setup.job.added
        return {name: value for name, value in self.arguments.items() if name not in added or value != added[name]}

    @cached_property
    def step(self) -> Step:
        setup, module, ignored = self.setup, self.module, getattr(self.module, "measuring_only", ())
        digests, parents = self.splits.sources(module.roles)
        settings = {
            "arguments": {name: value for name, value in self.keyed_arguments.items() if name not in ignored},
            "training": without_additions(self.settings.model_dump(exclude={"seed"}), self.settings_group),
            "seed": self.seed,
            "start": None if isinstance(self.start, Stage) else self.start.digest,
            "rows": digests,
            "device": setup.device.type,
            "precision": setup.precision,
            "accumulate_grad_batches": setup.job.trainer.accumulate_grad_batches,
        }
        if files := input_digests(module, self.arguments):
            settings["files"] = files
        if module.columns:
            settings["columns"] = self.splits.columns_digest(module.roles, module.columns)
        parents |= {name: s.step for name, s in {"start": self.start, **self.helpers}.items() if isinstance(s, Stage)}
        return Step(
            self.phase,
            module.__qualname__,
            version_of(module) + self._corrected,
            settings,
            None,
            parents,
            setup.code(module),
            resumes=True,
        )

    @property
    def _corrected(self) -> bool:
        """Whether a correction that depends on the model raises this stage's version. docs/upgrading.md lists them."""
        base = self.setup.inputs.base
        if self.settings.lora_rank and has_unusual_layers(base.template):
            return True
        return (base.dtype in NARROW and self.phase != "recovery") or (base.corrected and self.phase in _SCORING)

    @cached_property
    def epochs(self) -> list[EpochEnd]:
        """The epochs that ended with usable weights. The stage must have been trained."""
        entry = self.setup.store.get(self.step)
        outcome = entry.json("outcome.json")
        ends = []
        for epoch, notes in enumerate(outcome["notes"], start=1):
            name, final = weights_file(epoch), epoch == len(outcome["notes"])
            path = entry.folder / name
            if final or path.exists():  # an earlier epoch may have been pruned
                entry.file(name)
            checkpoint = checkpoint_of(self.start).then(path, entry.files[name])
            ends.append(EpochEnd(epoch, checkpoint, notes, final and not outcome["diverged"]))
        return ends

    @property
    def diverged(self) -> bool:
        return not (self.epochs and self.epochs[-1].last)

    @property
    def seconds(self) -> float | None:
        """The training time, summed over the devices. It lacks the part of an epoch that ran before an interruption."""
        return read_json(self.setup.store.get(self.step).folder / TIMING).get("seconds")

    @property
    def remarks(self) -> list[str]:
        """The warnings about the trained stage, which are shown each time that a job uses it."""
        return self.setup.store.get(self.step).json("outcome.json").get("remarks", [])

    @property
    def settings_group(self) -> str:
        return {"retrain": "finetune", "helper": "finetune", "recovery": "relearn", "attempt": "unlearn"}.get(
            self.phase, self.phase
        )


def checkpoint_of(source: Stage | Checkpoint) -> Checkpoint:
    """Return a trained stage's last checkpoint, or `source` itself if it is a checkpoint."""
    return source.epochs[-1].checkpoint if isinstance(source, Stage) else source
