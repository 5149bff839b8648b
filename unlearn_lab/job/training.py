"""Training a stage with Lightning, into the store. Only the pipeline calls this."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from unlearn_lab import terminal
from unlearn_lab.callbacks.epochs import EpochEnd, Measure, SaveWeights, ShowProgress
from unlearn_lab.callbacks.resume import Resumable, ResumeFile
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.remarks import ALL_EDITS, is_own, remarks_on
from unlearn_lab.job.stage import Stage, checkpoint_of, input_digests
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.phases.phase import Context, Diverged, Phase
from unlearn_lab.store.files import write_json
from unlearn_lab.store.uses import note_use

MAY_DIVERGE = ("unlearn", "relearn", "recovery")  # there it is a finding; in any other phase it leaves nothing to study

OnEpoch = Callable[[EpochEnd], None]


def train(stage: Stage, on_epoch: OnEpoch = lambda end: None) -> None:
    """Train the stage, unless the store has it. The stages that it starts from must be in the store.

    `on_epoch` is called once for each epoch: as it ends if the stage is trained now, and else from the store.
    """
    store, seen = stage.setup.store, set()

    def once(end: EpochEnd) -> None:
        if end.epoch not in seen:
            seen.add(end.epoch)
            on_epoch(end)

    for parent in stage.step.parents.values():  # the key depends on their files
        store.get(parent)
    note_use(store.root, stage.setup.job.folder.parent, store.name(stage.step))
    store.get(stage.step, stage.step.compute or partial(_compute, stage, once))
    for end in stage.epochs:
        once(end)
    for remark in stage.remarks:
        notify(remark)


def _compute(stage: Stage, on_epoch: OnEpoch, folder: Path) -> None:
    """Write the stage's checkpoints into the folder, going on from whatever an interrupted try left there."""
    file = ResumeFile(folder)
    state = file.load() or {"epochs": [], "progress": None}

    def review(module: Phase, saved: Checkpoint) -> Iterator[str]:
        return remarks_on(module, stage.label, module.context.load_start, partial(stage.setup.load, saved))

    mark = ALL_EDITS if is_own(stage.module) else None
    saver = SaveWeights(folder, checkpoint_of(stage.start), state["epochs"], review, mark)
    for end in saver.ends():
        on_epoch(end)
    if progress := state["progress"]:
        terminal.say(f"  {stage.label} goes on from epoch {progress['epoch'] + 1}, batch {progress['batch'] + 1}")
    diverged = False
    _require_same_files(stage, folder)
    try:
        if progress or not saver.epochs:
            resumable = Resumable(file, saver.epochs, stage.setup.job.trainer.save_every_minutes)
            _fit(stage, saver, resumable, progress, on_epoch)
    except Diverged:
        diverged = True
    _require_same_files(stage, folder)
    if diverged and stage.phase not in MAY_DIVERGE:
        raise UserError(f"{stage.label} diverged in epoch {len(saver.epochs) + 1} at lr={stage.settings.lr}. Lower it.")
    outcome = {"notes": [end.notes for end in saver.ends()], "diverged": diverged}
    remarks = [remark for epoch in saver.epochs for remark in epoch.get("remarks", ())]
    write_json(folder / "outcome.json", outcome | {"remarks": remarks} if remarks else outcome)


def _require_same_files(stage: Stage, folder: Path) -> None:
    """The key has the hashes of the method's files as the job began, so training on edited ones must not be kept."""
    if input_digests(stage.module, stage.arguments) != stage.step.settings.get("files", []):
        shutil.rmtree(folder)
        raise UserError(f"A file that {stage.module.__name__} reads was edited during the job. Run the command again.")


def _fit(
    stage: Stage, saver: SaveWeights, resumable: Resumable, progress: dict[str, Any] | None, on_epoch: OnEpoch
) -> None:
    setup = stage.setup
    gpus = [setup.device.index] if setup.device.type == "cuda" else []
    helpers = {name: partial(setup.load, checkpoint_of(helper)) for name, helper in stage.helpers.items()}
    load_start = partial(setup.load, saver.start)
    with torch.random.fork_rng(devices=gpus), ExitStack() as held, resumable.signals():
        torch.default_generator.manual_seed(stage.seed)  # for a method that draws when it is built
        module = stage.module(**stage.arguments)
        module.bind(Context(setup.inputs.task, stage.settings, stage.seed, stage.rows, load_start, helpers))
        if progress:
            module.resume(progress)
        trainer = Trainer(
            accelerator=setup.device.type,
            devices=gpus or 1,
            precision=setup.precision,  # type: ignore[arg-type]
            max_epochs=stage.settings.epochs - len(saver.epochs),
            accumulate_grad_batches=setup.job.trainer.accumulate_grad_batches,
            gradient_clip_val=stage.settings.clip,
            reload_dataloaders_every_n_epochs=1,
            callbacks=[ShowProgress(stage.label, held), saver, resumable, Measure(saver, on_epoch)],
            plugins=[LightningEnvironment()],  # one device a job: Lightning must not take SLURM's job for its own
            default_root_dir=saver.folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        held.callback(_release, trainer, module)
        try:
            trainer.fit(module)
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into an exit with status 1
                raise KeyboardInterrupt from None
            raise


def _release(trainer: Trainer, module: Phase) -> None:
    """Free the models, gradients and optimizer states now.

    A Trainer, its module and its optimizers refer to each other, so they would otherwise wait for a full garbage
    collection, which Python seldom runs in a process that has imported this much.
    """
    for optimizer in trainer.optimizers:
        vars(optimizer).clear()
    vars(module).clear()
    vars(trainer).clear()
