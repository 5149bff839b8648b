"""Saving a half-trained stage, so that the same command resumes it and reaches the same weights."""

import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from unlearn_lab.callbacks.signals import HeldSignals
from unlearn_lab.store.entries import damaged
from unlearn_lab.store.files import file_digest


class ResumeFile:
    """The saved state of a half-trained stage.

    The file's name holds a serial number and its hash, so one rename makes a new state both current and checkable.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, mapped: bool = False) -> dict[str, Any]:
        """Load the latest state, or an empty one. If `mapped`, a tensor is read from disk only when it is used."""
        if not (found := self._files()):
            return {"epochs": [], "progress": None}
        if not found[-1].stem.endswith(file_digest(found[-1])[:16]):
            raise damaged(self.folder, found[-1].name)
        return torch.load(found[-1], map_location="cpu", weights_only=True, mmap=mapped)

    def save(self, state: dict[str, Any]) -> None:
        draft, older = self.folder / "resume.draft", self._files()
        with draft.open("wb") as file:
            torch.save(state, file)
        serial = int(older[-1].name.split("-")[1]) + 1 if older else 0
        draft.rename(self.folder / f"resume-{serial:08d}-{file_digest(draft)[:16]}.pt")
        for path in older:
            path.unlink()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("resume-*.pt"))


class Resumable(Callback):
    """Saves the training state after each epoch, every `minutes`, and when a signal asks the job to stop.

    A signal waits until the current update has ended. During measuring it does not wait, since all is saved by then.
    """

    def __init__(self, file: ResumeFile, epochs: list[dict[str, Any]], minutes: float, signals: HeldSignals) -> None:
        self.file, self.epochs, self.seconds, self.signals = file, epochs, 60 * minutes, signals
        self.saved_at = time.monotonic()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.signals.listen()

    def on_train_batch_start(self, *_: Any) -> None:
        self.signals.unsaved = True

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        updated = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        due = self.signals.waiting is not None or time.monotonic() - self.saved_at >= self.seconds
        if updated and not trainer.is_last_batch and module.anywhere(due):
            self._save(trainer, module.progress(module.current_epoch, module.batch_number(batch_idx) + 1))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._save(trainer, None if self.epochs[-1]["last"] else module.progress(module.current_epoch + 1, 0))

    def _save(self, trainer: Trainer, progress: dict[str, Any] | None) -> None:
        if trainer.is_global_zero:
            self.file.save({"epochs": self.epochs, "progress": progress})
        trainer.strategy.barrier()
        self.saved_at, self.signals.unsaved = time.monotonic(), False
        self.signals.pass_on()
