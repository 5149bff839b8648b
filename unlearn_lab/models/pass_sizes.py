"""How much a pass with no gradient computes at once. These sizes change no key, and a result only by rounding."""

import gc
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from unlearn_lab.errors import is_out_of_memory, notify

T = TypeVar("T")
BYTES_PER_UNIT = 100  # the peak memory of a pass, for each token and each unit of the hidden size
BYTES_PER_LOGIT = 16  # the same for each logit that it holds
MOST_LOGITS = 2**23  # of a part of the targets. Comparing two models in float64 takes 64 bytes for each.
MOST_SAMPLED = 2**24  # logits in one step of generation
MOST_WIDENED = 2**28  # weights of a 16-bit model that generation on a CPU copies into float32
_HALVINGS = 4
_SHARE = ContextVar("share", default=1.0)  # of the usual sizes, after memory has run out


class Sizes(NamedTuple):
    """A CPU's sizes suit its cache, and a GPU's keep it busy."""

    bytes: int  # of one pass
    tokens: int  # the most in one pass
    targets: int  # the most whose logits are held at once
    tile: int  # the side of a square of logits in `fast.head`
    widened: int  # how many 16-bit weights are converted to float32 at a time


CPU, GPU = Sizes(2**22 * BYTES_PER_UNIT, 2048, 64, 512, 2**20), Sizes(2**31, 2**15, 2048, 4096, 2**26)


def sizes_on(device: torch.device) -> Sizes:
    return CPU if device.type == "cpu" else GPU


def width_of(config: Any) -> int:
    return getattr(config.get_text_config(), "hidden_size", 1024)


def tokens_at_once(model: Any, logits: int = 0) -> int:
    """Choose the tokens of one pass that holds this many `logits` for each."""
    sizes = sizes_on(next(model.parameters()).device)
    each = BYTES_PER_UNIT * width_of(model.config) + BYTES_PER_LOGIT * logits
    return max(int(share() * min(sizes.tokens, sizes.bytes // each)), 1)


def targets_at_once(device: torch.device, vocabulary: int) -> int:
    return max(int(share() * min(sizes_on(device).targets, MOST_LOGITS // vocabulary)), 1)


def generated_bytes(config: Any) -> int:
    """Return the memory that generation takes for each token: its part of the first pass, and its keys and values."""
    text, width = config.get_text_config(), width_of(config)
    heads = getattr(text, "num_attention_heads", 1)
    shared = getattr(text, "num_key_value_heads", None) or heads
    narrower = shared / heads if isinstance(shared, int) and isinstance(heads, int) else 1
    return int(width * (BYTES_PER_UNIT + 8 * getattr(text, "num_hidden_layers", 1) * narrower))


def share() -> float:
    return _SHARE.get()


def with_smaller_passes(what: str, work: Callable[..., T], *arguments: Any) -> T:
    """Do the work, and each time that memory runs out, again with passes of half the size."""
    for halvings in range(_HALVINGS + 1):
        earlier = _SHARE.set(share() / 2**halvings)
        try:
            return work(*arguments)
        except Exception as error:
            if not is_out_of_memory(error) or halvings == _HALVINGS:
                raise
        finally:
            _SHARE.reset(earlier)
        gc.collect()
        notify(f"{what} ran out of memory, and is tried again in batches of 1/{2 ** (halvings + 1)} the size.")
    raise AssertionError
