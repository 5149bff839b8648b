"""Saving a half-trained stage, so that the same command goes on from there to the same weights."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from unlearn_lab.store.entries import damaged
from unlearn_lab.store.files import file_digest

# Ctrl-C, pre-emption, and submitit's notice of a time-out.
_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class ResumeFile:
    """A file's name holds its serial number and its hash, so one rename makes a state both current and checkable."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self) -> dict[str, Any] | None:
        if not (found := self._files()):
            return None
        if not found[-1].stem.endswith(file_digest(found[-1])[:16]):
            raise damaged(self.folder, found[-1].name)
        return torch.load(found[-1], map_location="cpu", weights_only=True)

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
    """Saves after each epoch, every `minutes`, and when a signal asks the job to stop.

    A signal waits for the end of the update in hand, and is then passed on to whoever would have had it. A second
    signal is passed on at once, as is one that comes while measuring, when everything is saved already.
    """

    def __init__(self, file: ResumeFile, epochs: list[dict[str, Any]], minutes: float) -> None:
        self.file, self.epochs, self.seconds = file, epochs, 60 * minutes
        self.saved_at, self.unsaved = time.monotonic(), False
        self.waiting: int | None = None
        self.handlers: dict[int, Any] = {}

    @contextmanager
    def signals(self) -> Iterator[None]:
        """Goes around `fit`, where Lightning sets handlers of its own."""
        if threading.current_thread() is threading.main_thread():
            self.handlers = {
                n: signal.getsignal(n) for n in _STOPS if signal.getsignal(n) not in (None, signal.SIG_IGN)
            }
        try:
            yield
        finally:
            for number, handler in self.handlers.items():
                signal.signal(number, handler)
        self._pass_on()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        for number in self.handlers:
            signal.signal(number, self._note)

    def on_train_batch_start(self, *_: Any) -> None:
        self.unsaved = True

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        updated = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        due = self.waiting is not None or time.monotonic() - self.saved_at >= self.seconds
        if updated and due and not trainer.is_last_batch:
            self._save(module.progress(module.current_epoch, module.batch_number(batch_idx) + 1))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._save(None if self.epochs[-1]["last"] else module.progress(module.current_epoch + 1, 0))

    def _save(self, progress: dict[str, Any] | None) -> None:
        self.file.save({"epochs": self.epochs, "progress": progress})
        self.saved_at, self.unsaved = time.monotonic(), False
        self._pass_on()

    def _note(self, number: int, _frame: Any) -> None:
        insists, self.waiting = self.waiting is not None, number
        if insists or not self.unsaved:
            self._pass_on()

    def _pass_on(self) -> None:
        if (number := self.waiting) is not None:
            self.waiting = None
            ours = signal.signal(number, self.handlers[number])
            signal.raise_signal(number)
            signal.signal(number, ours)
