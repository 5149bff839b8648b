"""What the package says to its user when something is wrong."""

import warnings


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
