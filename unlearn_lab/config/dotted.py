"""Settings under the dotted names that users type, such as `unlearn.lr`."""

from collections.abc import Mapping
from typing import Any


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings: `{"unlearn": {"lr": 1}}` becomes `{"unlearn.lr": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def key_of(override: str) -> str:
    """Return the setting that an override names: `+unlearn.lr=1` gives `unlearn.lr`."""
    return override.partition("=")[0].lstrip("+~")
