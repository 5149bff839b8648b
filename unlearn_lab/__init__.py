"""Did the model really forget? Unlearning sweeps with per-layer learning coefficients and retrained references."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unlearn_lab.cli import run
    from unlearn_lab.evaluation.logs import tofu_scores
    from unlearn_lab.geometry import signatures
    from unlearn_lab.geometry.anchored import anchored_profile
    from unlearn_lab.geometry.llc import estimate_llc, layer_profile
    from unlearn_lab.geometry.sampler import Sampler
    from unlearn_lab.influence.scores import influence_scores
    from unlearn_lab.results.load import load_results
    from unlearn_lab.verdict.load import load_verdicts

__all__ = [
    "Sampler",
    "anchored_profile",
    "estimate_llc",
    "influence_scores",
    "layer_profile",
    "load_results",
    "load_verdicts",
    "run",
    "signatures",
    "tofu_scores",
]

_HOMES = {
    "Sampler": "geometry.sampler",
    "anchored_profile": "geometry.anchored",
    "estimate_llc": "geometry.llc",
    "influence_scores": "influence.scores",
    "layer_profile": "geometry.llc",
    "load_results": "results.load",
    "load_verdicts": "verdict.load",
    "run": "cli",
    "tofu_scores": "evaluation.logs",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and config errors do not wait for torch.
    if name == "signatures":
        return import_module("unlearn_lab.geometry.signatures")
    if name in _HOMES:
        return getattr(import_module(f"unlearn_lab.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'unlearn_lab' has no attribute {name!r}")
