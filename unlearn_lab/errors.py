"""What the package says to its user when something is wrong."""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")""")
_SHOWN: dict[Any, Any] = {}
_PRIVATE: list[Callable[[], Iterable[str]]] = []
_SHORTEST = 4  # characters of a private text
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
_TOKEN_FORMS = (
    r"\bhf_[A-Za-z0-9]{30,}",
    r"\bwandb_v1_\w{30,}",
    rf"(?:{'|'.join(_TOKEN_VARIABLES)})['\"]?\s*=\s*['\"]?\w{{8,}}",
)


class UserError(ValueError):
    """Bad settings or input. The message names the cause and the remedy; the command shows no traceback."""


class Pruned(UserError):
    """A checkpoint that is needed has been deleted from the store."""


class Notice(UserWarning):
    """A warning about something that affects the results but does not stop the work."""


def notify(message: str) -> None:
    # Unlike `warnings.warn`, this keeps Python from printing a line of our source under the message.
    warnings.warn_explicit(message, Notice, "unlearn_lab", 0, registry=_SHOWN)


def require(name: str, value: object, holds: bool, what: str) -> None:
    if not holds:
        raise UserError(f"{name} must be {what}, not {value!r}.")


def require_numbers(settings: object, positive: Iterable[str], counts: Mapping[str, tuple[int, int]]) -> None:
    """Check attributes of `settings`: each in `positive` is above 0, and each in `counts` is an integer.

    `counts` maps a name to its least and its greatest allowed value.
    """
    for name in positive:
        value = getattr(settings, name)
        require(name, value, isinstance(value, Real) and 0 < float(value) < math.inf, "a positive number")
    for name, (least, most) in counts.items():
        value = getattr(settings, name)
        require(name, value, isinstance(value, Integral) and int(value) >= least, f"a whole number from {least}")
        require(name, value, value <= most, f"at most {most:,}")


def refuse_lfs_pointer(path: object, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs."):
        raise UserError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its repository.")


def first_line(error: BaseException) -> str:
    return next(iter(without_rows(str(error)).strip().splitlines()), type(error).__name__)


def is_full_disk(error: BaseException | None) -> bool:
    """Tell a full disk by the error's text, since safetensors and torch wrap the OSError in their own classes."""
    while error is not None and not re.search("No space left on device|Disk quota exceeded", str(error)):
        error = error.__cause__ or error.__context__
    return error is not None


def is_out_of_memory(error: BaseException) -> bool:
    """Tell that an allocation failed. On a CPU and on Apple's GPU, PyTorch raises a plain RuntimeError."""
    said = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return bool(said) or type(error).__name__ in ("MemoryError", "OutOfMemoryError")


@contextmanager
def writing(what: str, remedy: str) -> Iterator[None]:
    """Turn an OSError in the block into a UserError. A full disk passes through, since it has its own message."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            raise
        raise UserError(f"Cannot write {what}: {first_line(error)}. {remedy}") from None


def cause_of(error: BaseException) -> str:
    """Describe a failure for the user, with any access token and any private text removed."""
    if is_full_disk(error):
        return "The disk is full, or its quota is. Free some space (`store prune` can), and run the same command again."
    if isinstance(error, UserError):
        return without_tokens(str(error))
    return f"{type(error).__name__}: {first_line(error)}"


def keep_private(texts: Callable[[], Iterable[str]]) -> None:
    """Have `without_rows` remove these texts, in place of any earlier ones. They are asked for only after an error."""
    _PRIVATE[:] = [texts]


def without_rows(message: str) -> str:
    """Remove the access tokens and the private texts from a message that other code wrote, such as a user's method.

    A text is removed where the message has it whole, a part of it in quotes, or four of its words in a row.
    """
    texts = {text for found in _PRIVATE for text in found() if len(text) >= _SHORTEST}
    for text in sorted((text for text in texts if text in message), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "<text>", message)
    whole = "\0".join(texts).casefold()

    def shown(quoted: re.Match[str]) -> str:
        start = quoted[0][1:-1].partition("\\")[0].rstrip(".")  # Python escapes a line break in quotes
        is_code = start.isidentifier() and start.islower()
        return "<text>" if len(start) >= _SHORTEST and not is_code and start.casefold() in whole else quoted[0]

    words = QUOTED.sub(shown, message).split(" ")
    runs = (range(at, at + 4) for at in range(len(words) - 3) if all(words[at : at + 4]))
    private = {at for run in runs if " ".join(words[at] for at in run).casefold() in whole for at in run}
    kept = ("<text>" if at in private else word for at, word in enumerate(words) if {at, at - 1} - private)
    return without_tokens(" ".join(kept))


def without_tokens(text: str) -> str:
    """Replace with `<token>` each access token that is in the environment, and any text that looks like one."""
    known = [re.escape(value) for name in _TOKEN_VARIABLES if len(value := os.environ.get(name, "")) >= 8]
    return re.sub("|".join([*known, *_TOKEN_FORMS]), "<token>", text)
