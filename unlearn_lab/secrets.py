"""Keeps access tokens out of what a run saves."""

import os
import re

_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
_FORMS = (r"\bhf_[A-Za-z0-9]{30,}", r"\bwandb_v1_\w{30,}", rf"(?:{'|'.join(_VARIABLES)})['\"]?\s*=\s*['\"]?\w{{8,}}")


def hidden(text: str) -> str:
    """The text, with `<token>` for each token of the environment and for whatever has a token's form."""
    known = [re.escape(value) for name in _VARIABLES if len(value := os.environ.get(name, "")) >= 8]
    return re.sub("|".join([*known, *_FORMS]), "<token>", text)
