"""Training a stage, into the store. Only the pipeline calls this."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from unlearn_lab import terminal
from unlearn_lab.callbacks.epochs import EpochEnd, Saved, ends_of, weights_file
from unlearn_lab.callbacks.resume import ResumeFile
from unlearn_lab.callbacks.signals import HeldSignals
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.plugins import input_digests
from unlearn_lab.job.setup import require_files
from unlearn_lab.models.pass_sizes import share, with_smaller_passes
from unlearn_lab.store.entries import TIMING, damaged
from unlearn_lab.store.files import file_digest, write_json
from unlearn_lab.store.sweep_marks import note_uses
from unlearn_lab.training.fit import Ended, Fit, origins_of
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.training.workers import train_on_devices

# In these phases divergence is a result. In any other it is an error, since it leaves nothing to study.
MAY_DIVERGE = ("unlearn", "relearn", "recovery", "attempt")

OnEpoch = Callable[[EpochEnd], None]


def train(stage: Stage, on_epoch: OnEpoch = lambda end: None, wait: bool = True) -> None:
    """Train the stage, unless the store has it. The stages that it starts from must be in the store.

    `on_epoch` is called once for each epoch: as it ends, or from the store. For a large model or on several devices it
    waits for the end of training, whose memory the measurements need. Without `wait`, a stage that another job is
    training raises `Busy`.
    """
    store, seen = stage.setup.store, set()

    def once(end: EpochEnd) -> None:
        if end.epoch not in seen:
            on_epoch(end)
            seen.add(end.epoch)

    for parent in stage.step.parents.values():  # the key depends on their files
        store.get(parent)
    note_uses(store.root, stage.setup.job.folder.parent, [store.name(stage.step)])
    store.get(stage.step, stage.step.compute or partial(_compute, stage, once), wait)
    for end in stage.epochs:
        once(end)
    for remark in stage.remarks:
        notify(remark)


def _compute(stage: Stage, on_epoch: OnEpoch, folder: Path) -> None:
    """Write the stage's checkpoints into the folder, going on from whatever an interrupted try left there."""
    start, (epochs, resumes) = checkpoint_of(stage.start), _so_far(folder)
    for end in ends_of(folder, start, epochs):
        on_epoch(end)
    if resumes:
        terminal.say(f"  {stage.label} goes on from {resumes}")
    _require_same_files(stage, folder)
    epochs, diverged = _fit(stage, folder, on_epoch) if resumes or not epochs else (epochs, False)
    _require_same_files(stage, folder)
    if diverged and stage.phase not in MAY_DIVERGE:
        raise UserError(f"{stage.label} diverged in epoch {len(epochs) + 1} at lr={stage.settings.lr}. Lower it.")
    for end in ends_of(folder, start, epochs):
        on_epoch(end)
    if all("seconds" in epoch for epoch in epochs):
        write_json(folder / TIMING, {"seconds": sum(epoch["seconds"] for epoch in epochs)})
    outcome = {"notes": [epoch["notes"] for epoch in epochs], "diverged": diverged}
    remarks = [remark for epoch in epochs for remark in epoch.get("remarks", ())]
    write_json(folder / "outcome.json", outcome | {"remarks": remarks} if remarks else outcome)


def _so_far(folder: Path) -> tuple[list[Saved], str | None]:
    """Return the epochs that an earlier try saved, and the place at which it stopped if that was before the end."""
    state = ResumeFile(folder).load(mapped=True)
    for epoch, saved in enumerate(state["epochs"], start=1):
        path = folder / weights_file(epoch)
        if not path.is_file() or file_digest(path) != saved["digest"]:
            raise damaged(folder, path.name)
    progress = state["progress"]
    return state["epochs"], progress and f"epoch {progress['epoch'] + 1}, batch {progress['batch'] + 1}"


def _require_same_files(stage: Stage, folder: Path) -> None:
    """Discard the stage if the method's input files were edited, since its key has their earlier hashes."""
    if input_digests(stage.module, stage.arguments) != stage.step.settings.get("files", []):
        shutil.rmtree(folder)
        raise UserError(f"A file that {stage.module.__name__} reads was edited during the job. Run the command again.")


def _fit(stage: Stage, folder: Path, on_epoch: OnEpoch) -> Ended:
    setup, splits, module = stage.setup, stage.splits, stage.module
    start, helpers = checkpoint_of(stage.start), {name: checkpoint_of(helper) for name, helper in stage.helpers.items()}
    require_files(file for checkpoint in (start, *helpers.values()) for file in checkpoint.files)
    single = [role for role in module.roles if "/" not in role and not (setup.inputs.packed or role == "pretrain")]
    fit = Fit(
        label=stage.label,
        module=module,
        arguments=stage.arguments,
        settings=stage.settings,
        seed=stage.seed,
        rows={role: splits.rows(role) for role in module.roles},
        documents={role: splits.with_columns(role, module.columns) for role in single},
        start=start,
        helpers=helpers,
        trainer=setup.job.trainer,
        precision=setup.precision,
        devices=setup.devices if module.takes_steps else setup.devices[:1],
        folder=folder,
        is_own=bool(stage.step.code.files),
        origins=origins_of(module, setup.inputs, setup.store.command),
        saves=stage.phase != "recovery" or len(setup.devices) > 1,
    )
    with terminal.progress(stage.label, 1) as advance:
        if len(fit.devices) > 1:
            return train_on_devices(fit, setup.job, setup.store.command, advance)
        if fit.saves:
            return fit.run(setup.inputs, HeldSignals(), advance, (lambda end: None) if setup.inputs.large else on_epoch)
        return with_smaller_passes(
            f"The {stage.label}", lambda: _in_parts(fit).run(setup.inputs, HeldSignals(), advance, on_epoch)
        )


def _in_parts(fit: Fit) -> Fit:
    """After memory has run out, cut each batch into equal parts whose gradients add up to the same update."""
    size = fit.settings.batch_size
    parts = next((count for count in range(round(1 / share()), size) if size % count == 0), size)
    accumulated = {"accumulate_grad_batches": fit.trainer.accumulate_grad_batches * parts}
    return replace(
        fit,
        settings=fit.settings.model_copy(update={"batch_size": size // parts}),
        trainer=fit.trainer.model_copy(update=accumulated),
    )
