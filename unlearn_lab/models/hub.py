"""Falls back at once on the local Hugging Face cache where the Hub cannot be reached, as on a cluster's nodes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from huggingface_hub import constants, get_session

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


@lru_cache(maxsize=1)
def _answers(endpoint: str, _minute: float) -> bool:
    """Whether the Hub answers. `_minute` is there only so that the cached result expires each minute."""
    try:
        get_session().head(endpoint, timeout=_PATIENCE, follow_redirects=False)
    except Exception:  # the Hub's client has changed its HTTP library, and so its errors, between versions
        return False
    return True
