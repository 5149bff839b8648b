"""One run of Lightning's Trainer: on the job's device, or as one of several processes that share the model."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn

from unlearn_lab.callbacks.epochs import EpochEnd, Measure, Saved, SaveWeights, ScoreLive, ShowProgress
from unlearn_lab.callbacks.resume import Resumable, ResumeFile
from unlearn_lab.callbacks.signals import HeldSignals
from unlearn_lab.config import PhaseSettings
from unlearn_lab.config.training import TrainerSettings
from unlearn_lab.errors import UserError
from unlearn_lab.job.inputs import Inputs
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.edits import own_trained, sharing_copy
from unlearn_lab.models.fast.modules import accelerate, checkpoint_blocks
from unlearn_lab.models.rows import Rows
from unlearn_lab.phases.phase import Context, Diverged, Phase
from unlearn_lab.store.code import code_of
from unlearn_lab.training.review import remarks_on
from unlearn_lab.training.strategies import strategy_for

Ended = tuple[list[Saved], bool]  # all of the stage's epochs, and whether it diverged after them


@dataclass(frozen=True)
class Fit:
    """Holds all that a stage's training needs beside the job's inputs, and can be sent to another process.

    `devices` has one device for each process. The checkpoints are written into `folder`.
    """

    label: str
    module: type[Phase]
    arguments: Mapping[str, Any]
    settings: PhaseSettings
    seed: int
    rows: Mapping[str, Rows]
    documents: Mapping[str, Any]
    start: Checkpoint
    helpers: Mapping[str, Checkpoint]
    trainer: TrainerSettings
    precision: Any
    devices: tuple[torch.device, ...]
    folder: Path
    saves: bool  # whether it writes checkpoints and can resume. If not, `on_epoch` is given the model in training.
    is_own: bool  # whether it is a user's code, which may write into any weight and so shares no memory with the base
    origins: list[str]  # what `origins_of` gave in the job's own process, for a worker to compare with

    def run(
        self,
        inputs: Inputs,
        signals: HeldSignals,
        advance: Callable[[float], None],
        on_epoch: Callable[[EpochEnd], None] = lambda end: None,
        rank: int = 0,
    ) -> Ended:
        """Train, going on from whatever an interrupted try left in the folder."""
        device, file = self.devices[rank], ResumeFile(self.folder)
        state = file.load(mapped=len(self.devices) > 1)
        epochs, gpus = state["epochs"], [one.index for one in self.devices if one.type == "cuda"]

        def review(module: Phase, tensors: Mapping[str, Tensor], saved: Checkpoint) -> Iterator[str]:
            return remarks_on(module, self.label, tensors, partial(self._load, inputs, device, saved), self.is_own)

        saver = SaveWeights(self.folder, self.start, epochs, review)
        resumable = Resumable(file, epochs, self.trainer.save_every_minutes, signals)
        live = ScoreLive(self.folder, self.start, epochs, on_epoch, signals.listen)
        callbacks = [saver, resumable, Measure(saver, on_epoch)] if self.saves else [live]
        with torch.random.fork_rng(devices=gpus[rank:][:1]), ExitStack() as held, signals.around():
            torch.default_generator.manual_seed(self.seed)  # for adapters, and a method that draws when it is built
            module = self._bound(inputs, device)
            if state["progress"]:
                module.resume(state["progress"])
            trainer = Trainer(
                accelerator=device.type,
                devices=gpus or len(self.devices),
                strategy=strategy_for(self.devices),
                use_distributed_sampler=False,
                precision=self.precision,
                max_epochs=self.settings.epochs - len(epochs),
                accumulate_grad_batches=self.trainer.accumulate_grad_batches,
                gradient_clip_val=self.settings.clip,
                reload_dataloaders_every_n_epochs=1,
                callbacks=[ShowProgress(advance), *callbacks],
                plugins=[LightningEnvironment()],  # or Lightning would act on SLURM's environment
                default_root_dir=self.folder,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            held.callback(_release, trainer, module)
            try:
                trainer.fit(module)
            except Diverged:
                return epochs, True
            except SystemExit as stop:
                if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into an exit with status 1
                    raise KeyboardInterrupt from None
                raise
        return epochs, False

    def _bound(self, inputs: Inputs, device: torch.device) -> Phase:
        module, load = self.module(**self.arguments), partial(self._load, inputs, device)
        rank = self.settings.lora_rank if module.takes_steps else None
        # The model and its reference then share the weights under the adapter. Shards cannot be shared that way.
        load_start = (
            partial(sharing_copy, load(self.start)) if rank and len(self.devices) == 1 else partial(load, self.start)
        )
        helpers = {name: partial(load, checkpoint) for name, checkpoint in self.helpers.items()}
        more = (
            inputs.encoding,
            self.documents,
            partial(inputs.base.load, self.start, "cpu", True),
            inputs.large,
            inputs.max_length,
        )
        simple = type(module).objective is Phase.objective and not (
            self.is_own or self.trainer.activation_checkpointing
        )
        task = inputs.task.sharing() if simple and len(self.devices) == 1 else inputs.task
        module.bind(Context(task, self.settings, self.seed, self._rows, load_start, helpers, *more))
        if rank:
            module.add_adapters(rank)
        own_trained(module.model)
        if self.trainer.activation_checkpointing:
            checkpoint_blocks(module.model)
        return module

    def _load(self, inputs: Inputs, device: torch.device, checkpoint: Checkpoint) -> nn.Module:
        return accelerate(inputs.base.load(checkpoint, device, not self.is_own))

    def _rows(self, role: str) -> Rows:
        if role not in self.rows:  # the store key covers only the declared roles
            raise UserError(f"{self.module.__name__} reads the {role} rows, so {role!r} must be among its `roles`.")
        return self.rows[role]


def origins_of(module: type[Phase], inputs: Inputs, command: str) -> list[str]:
    """Return the digests of the base and of the module's code, so that a worker can check that it has the same."""
    travels = module.__module__ == "__main__"  # cloudpickle sends such a class with its code
    return [inputs.base.digest, *(() if travels else code_of(module.__module__, command).digests)]


def _release(trainer: Trainer, module: Phase) -> None:
    """Free the models, gradients and optimizer states now.

    A Trainer, its module and its optimizers refer to each other, so they would otherwise wait for a full garbage
    collection, which Python seldom runs in a process that has imported this much.
    """
    for optimizer in trainer.optimizers:
        vars(optimizer).clear()
    adapted = module.context.settings.lora_rank or module.processes > 1
    vars(module).clear()
    vars(trainer).clear()
    if adapted:  # peft and PyTorch's sharding (FSDP) leave reference cycles of their own
        gc.collect()
