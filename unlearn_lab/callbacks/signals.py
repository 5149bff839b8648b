"""Holding back a signal to stop until the work in hand is saved."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# Ctrl-C, pre-emption, and submitit's notice of a time-out.
STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class HeldSignals:
    """Delays a signal to stop while there is `unsaved` work.

    The signal is kept in `waiting` until `pass_on` gives it to its original handler. A second one is not delayed.
    """

    def __init__(self, stops: Sequence[int] = STOPS) -> None:
        self.stops, self.unsaved = stops, False
        self.waiting: int | None = None
        self.handlers: dict[int, Any] = {}

    @contextmanager
    def around(self) -> Iterator[None]:
        """Save the signal handlers, and restore them after the block.

        The block calls `listen` to take the signals over, once Lightning has set handlers of its own.
        """
        if threading.current_thread() is threading.main_thread():
            found = {number: signal.getsignal(number) for number in self.stops}
            self.handlers = {
                number: handler for number, handler in found.items() if handler not in (None, signal.SIG_IGN)
            }
        try:
            yield
        finally:
            for number, handler in self.handlers.items():
                signal.signal(number, handler)
        self.pass_on()

    def listen(self) -> None:
        for number in self.handlers:
            signal.signal(number, self._note)

    def pass_on(self) -> None:
        if (number := self.waiting) is not None:
            self.waiting = None
            ours = signal.signal(number, self.handlers[number])
            signal.raise_signal(number)
            signal.signal(number, ours)

    def _note(self, number: int, _frame: Any) -> None:
        insists, self.waiting = self.waiting is not None, number
        if insists or not self.unsaved:
            self.pass_on()
