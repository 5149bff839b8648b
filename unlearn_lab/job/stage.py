"""A stage: one training phase of a job, as a step of the store. It describes the training, and reads its outcome."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from unlearn_lab import seeds
from unlearn_lab.callbacks.epochs import EpochEnd, weights_file
from unlearn_lab.config import PhaseSettings
from unlearn_lab.config.additions import without_additions
from unlearn_lab.errors import UserError
from unlearn_lab.job.remarks import is_own, lacked_edits
from unlearn_lab.job.setup import LOADING, Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.phases.phase import Phase
from unlearn_lab.store.entries import TIMING, Entry, Step
from unlearn_lab.store.files import digest, file_digest

_TRAINING = ("job.stage", "job.training", "job.fit", "job.splits", "job.judged", "callbacks.epochs", "callbacks.resume")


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

    @property
    def setup(self) -> Setup:
        return self.splits.setup

    @property
    def label(self) -> str:
        return (self.name or self.phase) + ("" if self.repeat is None else f" {self.repeat}")

    @property
    def seed(self) -> int:
        own = getattr(self.settings, "seed", None)  # only unlearning may have one
        return seeds.derive(self.setup.job.seed if own is None else own, self.label)

    @property
    def keyed_arguments(self) -> dict[str, Any]:
        return without_additions(self.arguments, f"{self.module.__module__}.{self.module.__qualname__}")

    @cached_property
    def step(self) -> Step:
        setup, ignored = self.setup, getattr(self.module, "measuring_only", ())
        digests, parents = self.splits.sources(self.module.roles)
        settings = {
            "module": self.module.__qualname__,
            "code": setup.code(self.module.__module__, *LOADING, callers=[f"unlearn_lab.{m}" for m in _TRAINING]),
            "arguments": {name: value for name, value in self.keyed_arguments.items() if name not in ignored},
            "training": without_additions(self.settings.model_dump(exclude={"seed"}), self.settings_group),
            "seed": self.seed,
            "start": None if isinstance(self.start, Stage) else self.start.digest,
            "rows": digests,
            "device": setup.device.type,
            "precision": setup.precision,
            "accumulate_grad_batches": setup.job.trainer.accumulate_grad_batches,
        }
        if files := input_digests(self.module, self.arguments):
            settings["files"] = files
        if self.module.columns:
            settings["columns"] = self.splits.columns_digest(self.module.roles, self.module.columns)
        parents |= {name: s.step for name, s in {"start": self.start, **self.helpers}.items() if isinstance(s, Stage)}
        return Step(self.phase, settings, parents=parents, resumes=True, stale=lambda entry: self._lacked(entry)[0])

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
        with suppress(OSError, ValueError):  # the first release recorded no times
            return json.loads((self.setup.store.get(self.step).folder / TIMING).read_bytes())["seconds"]
        return None

    @property
    def remarks(self) -> list[str]:
        """The warnings about the trained stage, which are shown each time that a job uses it."""
        entry = self.setup.store.get(self.step)
        unsaved = (
            f"An earlier release trained {self.module.__name__}, and saved none of its frozen tensors. If it edits "
            "any, the results lack those edits: add recompute=unlearn."
        )
        return entry.json("outcome.json").get("remarks", []) + [unsaved] * self._lacked(entry)[1]

    def _lacked(self, entry: Entry) -> tuple[bool, bool]:
        file = next(entry.folder.glob("epoch-*.safetensors"), None) if is_own(self.module) else None
        return lacked_edits(file, self.setup.inputs.base.template) if file else (False, False)

    @property
    def settings_group(self) -> str:
        return {"retrain": "finetune", "helper": "finetune", "recovery": "relearn", "attempt": "unlearn"}.get(
            self.phase, self.phase
        )


def checkpoint_of(source: Stage | Checkpoint) -> Checkpoint:
    """Return a trained stage's last checkpoint, or `source` itself if it is a checkpoint."""
    return source.epochs[-1].checkpoint if isinstance(source, Stage) else source


def input_digests(module: type[Phase], arguments: Mapping[str, Any]) -> list[str]:
    """Hash the content of each file or folder that the module declares in `input_files`."""
    if module.input_files is Phase.input_files:
        return []
    declared: Any = module(**arguments).input_files()
    digests = []
    for path in (Path(one).expanduser() for one in ([declared] if isinstance(declared, str | Path) else declared)):
        if path.is_dir():
            inside = (file for file in path.rglob("*") if file.is_file())
            digests.append(digest({file.relative_to(path).as_posix(): file_digest(file) for file in inside}))
        elif path.is_file():
            digests.append(file_digest(path))
        else:
            raise UserError(f"{module.__name__} reads {path}, and there is no such file or folder in {Path.cwd()}.")
    return digests
