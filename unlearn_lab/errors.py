"""What the package says to its user when something is wrong."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from unlearn_lab import secrets


class UserError(ValueError):
    """Bad settings or input. The message names the cause and the remedy; the command shows no traceback."""


class Notice(UserWarning):
    """Something that bears on the results and does not stop the work."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


def require(name: str, value: object, holds: bool, what: str) -> None:
    if not holds:
        raise UserError(f"{name} must be {what}, not {value!r}.")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_full_disk(error: BaseException | None) -> bool:
    """By its words, since safetensors and torch wrap the system's error in classes of their own."""
    while error is not None and not re.search("No space left on device|Disk quota exceeded", str(error)):
        error = error.__cause__ or error.__context__
    return error is not None


@contextmanager
def writing(what: str, remedy: str) -> Iterator[None]:
    """A place that cannot be written to is the user's to change. A full disk has its own message."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            raise
        raise UserError(f"Cannot write {what}: {first_line(error)}. {remedy}") from None


def cause_of(error: BaseException) -> str:
    """What the user is told of a failure."""
    if is_full_disk(error):
        return "The disk is full, or its quota is. Free some space (`store prune` can), and run the same command again."
    return secrets.hidden(
        str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
    )
