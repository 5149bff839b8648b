"""Limits what is asked of the Hugging Face Hub: no code from it is run, and no job waits for it if it is down."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from huggingface_hub import constants, get_session
from transformers.integrations import hub_kernels

from unlearn_lab.errors import notify

_PATIENCE = 5  # seconds


@contextmanager
def offline_if_unreachable(*configs: Any) -> Iterator[None]:
    """Put the Hugging Face libraries in offline mode within the context, if the Hub does not answer.

    They would otherwise retry for minutes, for each file. `configs` are further modules with their own
    `HF_HUB_OFFLINE`.
    """
    before: dict[Any, bool] = {config: config.HF_HUB_OFFLINE for config in (constants, *configs)}
    if not constants.HF_HUB_OFFLINE and not _answers(constants.ENDPOINT, time.monotonic() // 60):
        notify("The Hugging Face Hub cannot be reached, so only what is in the local cache is read.")
        for config in before:
            config.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        for config, value in before.items():
            config.HF_HUB_OFFLINE = value


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Keep transformers from fetching compiled code within the context, so that it uses its own PyTorch code.

    It otherwise asks the Hub for kernels when some architectures are imported or built, such as GPT-Neo and Mamba, and
    runs what it gets. It has no setting that stops all of these.
    """

    def refuse(name: str, *_: Any, **__: Any) -> None:
        raise FileNotFoundError(f"{name} is code on the Hugging Face Hub, which unlearn_lab does not run")

    places = [(sys.modules.get("kernels"), "get_kernel"), (hub_kernels, "get_kernel_hub")]
    before = [(module, name, getattr(module, name)) for module, name in places if hasattr(module, name)]
    for module, name, _ in before:
        setattr(module, name, refuse)
    try:
        yield
    finally:
        for module, name, function in before:
            setattr(module, name, function)


@lru_cache(maxsize=1)
def _answers(endpoint: str, _minute: float) -> bool:
    """Whether the Hub answers. `_minute` is there only so that the cached result expires each minute."""
    try:
        get_session().head(endpoint, timeout=_PATIENCE, follow_redirects=False)
    except Exception:  # the Hub's client has changed its HTTP library, and so its errors, between versions
        return False
    return True
