"""A training phase as a step of the store: its key, its Lightning run, and its checkpoints."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from unlearn_lab import seeds, terminal
from unlearn_lab.callbacks.epochs import EpochEnd, Measure, SaveWeights, ShowProgress, weights_file
from unlearn_lab.callbacks.resume import Resumable, ResumeFile
from unlearn_lab.code_digest import code_digest
from unlearn_lab.config import PhaseSettings
from unlearn_lab.errors import UserError
from unlearn_lab.lab import LOADING, Lab
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.rows import Rows
from unlearn_lab.phases.phase import Context, Diverged, Phase
from unlearn_lab.store import Step, write_json

MAY_DIVERGE = ("unlearn", "relearn")  # there it is a finding; in any other phase it leaves nothing to study


@dataclass(eq=False)
class Stage:
    """Nothing is computed until `run` or `epochs` asks for it."""

    lab: Lab
    phase: str
    module: type[Phase]
    settings: PhaseSettings
    start: "Stage | Checkpoint"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    helpers: Mapping[str, "Stage"] = field(default_factory=dict)
    repeat: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        self._measure: Callable[[EpochEnd], None] = lambda end: None

    @property
    def label(self) -> str:
        return (self.name or self.phase) + ("" if self.repeat is None else f" {self.repeat}")

    @property
    def seed(self) -> int:
        return seeds.derive(self.lab.job.seed, self.label)

    @cached_property
    def step(self) -> Step:
        lab, ignored = self.lab, getattr(self.module, "measuring_only", ())
        digests, parents = lab.sources(self.module.roles)
        settings = {
            "module": self.module.__qualname__,
            "code": code_digest(self.module.__module__, *LOADING),
            "arguments": {name: value for name, value in self.arguments.items() if name not in ignored},
            "training": self.settings.model_dump(),
            "seed": self.seed,
            "start": None if isinstance(self.start, Stage) else self.start.digest,
            "rows": digests,
            "device": lab.device.type,
            "precision": lab.materials.precision,
            "accumulate_grad_batches": lab.job.trainer.accumulate_grad_batches,
        }
        parents |= {name: s.step for name, s in {"start": self.start, **self.helpers}.items() if isinstance(s, Stage)}
        return Step(self.phase, settings, self._fit, parents, resumes=True)

    def run(self, measure: Callable[[EpochEnd], None]) -> None:
        """Have each epoch measured: as it ends if the stage is computed now, else from the store."""
        seen = []

        def once(end: EpochEnd) -> None:
            if end.epoch not in seen:
                seen.append(end.epoch)
                measure(end)

        self._measure = once
        for end in self.epochs:
            once(end)

    @cached_property
    def epochs(self) -> list[EpochEnd]:
        """The epochs that ended with usable weights."""
        entry = self.lab.store.get(self.step)
        outcome = entry.json("outcome.json")
        ends = []
        for epoch, notes in enumerate(outcome["notes"], start=1):
            name = weights_file(epoch)
            last = epoch == len(outcome["notes"]) and not outcome["diverged"]
            path = entry.folder / name if name in entry.pruned else entry.file(name)
            ends.append(EpochEnd(epoch, checkpoint_of(self.start).then(path, entry.files[name]), notes, last))
        return ends

    @property
    def diverged(self) -> bool:
        return not (self.epochs and self.epochs[-1].last)

    def _rows(self, role: str) -> Rows:
        if role not in self.module.roles:  # they are not in the key
            raise UserError(f"{self.module.__name__} reads the {role} rows, so {role!r} must be among its `roles`.")
        return self.lab.rows(role)

    def _fit(self, folder: Path) -> None:
        file = ResumeFile(folder)
        state = file.load() or {"epochs": [], "progress": None}
        saver = SaveWeights(folder, checkpoint_of(self.start), state["epochs"])
        for end in saver.ends():
            self._measure(end)
        if progress := state["progress"]:
            terminal.say(f"  {self.label} goes on from epoch {progress['epoch'] + 1}, batch {progress['batch'] + 1}")
        diverged = False
        try:
            if progress or not saver.epochs:
                self._train(saver, Resumable(file, saver.epochs, self.lab.job.trainer.save_every_minutes), progress)
        except Diverged:
            diverged = True
        if diverged and self.phase not in MAY_DIVERGE:
            raise UserError(
                f"{self.label} diverged in epoch {len(saver.epochs) + 1} at lr={self.settings.lr}. Lower it."
            )
        write_json(folder / "outcome.json", {"notes": [end.notes for end in saver.ends()], "diverged": diverged})

    def _train(self, saver: SaveWeights, resumable: Resumable, progress: dict[str, Any] | None) -> None:
        lab = self.lab
        gpus = [lab.device.index] if lab.device.type == "cuda" else []
        helpers = {name: partial(lab.load, checkpoint_of(stage)) for name, stage in self.helpers.items()}
        with torch.random.fork_rng(devices=gpus), ExitStack() as bars, resumable.signals():
            torch.default_generator.manual_seed(self.seed)  # for a method that draws when it is built
            module = self.module(**self.arguments)
            module.bind(
                Context(lab.inputs.task, self.settings, self.seed, self._rows, partial(lab.load, saver.start), helpers)
            )
            if progress:
                module.resume(progress)
            trainer = Trainer(
                accelerator=lab.device.type,
                devices=gpus or 1,
                precision=lab.materials.precision,  # type: ignore[arg-type]
                max_epochs=self.settings.epochs - len(saver.epochs),
                accumulate_grad_batches=lab.job.trainer.accumulate_grad_batches,
                gradient_clip_val=self.settings.clip,
                reload_dataloaders_every_n_epochs=1,
                callbacks=[ShowProgress(self.label, bars), saver, resumable, Measure(saver, self._measure)],
                plugins=[LightningEnvironment()],  # one device a job: Lightning must not take SLURM's job for its own
                default_root_dir=saver.folder,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            try:
                trainer.fit(module)
            except SystemExit as stop:
                if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into an exit with status 1
                    raise KeyboardInterrupt from None
                raise


def checkpoint_of(source: Stage | Checkpoint) -> Checkpoint:
    """A stage's last checkpoint, trained now if need be."""
    return source.epochs[-1].checkpoint if isinstance(source, Stage) else source
