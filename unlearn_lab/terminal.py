"""Everything that the package prints."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from unlearn_lab.errors import Notice

_console = Console(markup=False, highlight=False, emoji=False)
_bars = Progress(
    TextColumn("  {task.description:<30}", markup=False),
    BarColumn(24),
    TaskProgressColumn(),
    TimeRemainingColumn(),
    TextColumn("left"),
    console=_console,
    transient=True,
    refresh_per_second=2,
    speed_estimate_period=600,
    redirect_stderr=False,
)
_shown: list[set[str]] = []  # the notices printed so far, for each open `calm`
_marks: list[str] = []  # the prefix of each open `marked`
# The libraries' warnings that are not shown: a pattern in the message, and the logger that gives it, if one does.
_HARMLESS = {
    # A classifier's head is new on purpose. Any other weight that a checkpoint lacks is refused by name.
    "LOAD REPORT": "transformers.modeling_utils",
    # Pythia's tokenizer asks for a clean-up of decoded text that would corrupt it, and transformers rightly skips it.
    "Ignoring clean_up_tokenization_spaces": "transformers.tokenization_utils_tokenizers",
    # `dropout=false` puts the model in eval mode on purpose, and a method's reference model is always in it.
    r"module\(s\) in eval mode at the start of training": None,
    # `method=none` trains nothing on purpose.
    r"`LightningModule.configure_optimizers` returned `None`|`training_step` returned `None`": None,
    # Lightning calls a part of PyTorch that is deprecated, which no user can change.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated": None,
    # peft reads a property of transformers that is deprecated.
    "`is_gradient_checkpointing` is deprecated": None,
    # The job says which device it uses, and `trainer.device=cpu` is the user's choice.
    "GPU available but not used": None,
    # A job is one process that Lightning must not relaunch, so it is not started with srun.
    "The `srun` command is available on your system but is not used": None,
}


def say(text: str, style: str | None = None) -> None:
    _console.print(f"[{_marks[-1]}] {text.lstrip(chr(10))}" if _marks else text, style=style, soft_wrap=True)


def log(text: str) -> None:
    """Print a line of progress, but only when the output goes to a log file, which gets no progress bars."""
    if not (_console.is_terminal or _console.is_jupyter):
        say(text)


@contextmanager
def marked(mark: str) -> Iterator[None]:
    """Start each line with `mark` and draw no progress bars, for a job that shares the terminal with others."""
    _marks.append(mark)
    try:
        yield
    finally:
        _marks.pop()


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a progress bar with the time left, and yield the function that advances it. A log file gets no bar."""
    if _marks or not (_console.is_terminal or _console.is_jupyter):
        yield lambda done: None
        return
    _bars.start()
    task = _bars.add_task(label, total=total)
    try:
        yield lambda done: _bars.advance(task, done)
    finally:
        _bars.remove_task(task)
        if not _bars.tasks:
            _bars.stop()


def table(columns: dict[str, list[str]], notes: Sequence[str]) -> None:
    drawn = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for header in columns:
        drawn.add_column(Text(header + " "), no_wrap=True)
    for row in zip(*columns.values(), strict=True):
        drawn.add_row(*(Text(cell + " ") for cell in row))
    say("")
    Console(width=1000).print(drawn)  # a narrow window wraps the lines; it never cuts a number
    say("")
    for note in notes:
        say(note, "dim")


@contextmanager
def calm() -> Iterator[None]:
    """Print each of our own notices once. Show the libraries' warnings too, except those in `_HARMLESS`."""
    shown, show_other = _shown[-1] if _shown else set(), warnings.showwarning

    def show(message: Warning | str, *more: Any, **named: Any) -> None:
        if (text := str(message)) not in shown:
            shown.add(text)
            if isinstance(message, Notice):
                say(f"Note: {text}", "yellow")
            elif not _is_harmless(text):
                show_other(message, *more, **named)

    def passes(record: logging.LogRecord) -> bool:
        return not _is_harmless(record.getMessage())

    loggers, level = [logging.getLogger(name) for name in _HARMLESS.values() if name], logging.root.manager.disable
    logging.disable(max(level, logging.INFO))  # Lightning logs its hardware and a tip for every stage
    _shown.append(shown)
    try:
        for logger in loggers:
            logger.addFilter(passes)
        with warnings.catch_warnings():
            warnings.simplefilter("always", Notice)
            warnings.showwarning = show
            yield
    finally:
        _shown.pop()
        logging.disable(level)
        for logger in loggers:
            logger.removeFilter(passes)


def _is_harmless(message: str) -> bool:
    return any(re.search(pattern, message) for pattern in _HARMLESS)
