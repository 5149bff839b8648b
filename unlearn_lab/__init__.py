"""Did the model really forget? Unlearning sweeps with per-layer learning coefficients and retrained references."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unlearn_lab.cli import run as run
    from unlearn_lab.commands.in_memory import audit as audit
    from unlearn_lab.evaluation.logs import tofu_scores as tofu_scores
    from unlearn_lab.geometry import signatures as signatures
    from unlearn_lab.geometry.anchored.profile import anchored_profile as anchored_profile
    from unlearn_lab.geometry.sgld.profile import estimate_llc as estimate_llc
    from unlearn_lab.geometry.sgld.profile import layer_profile as layer_profile
    from unlearn_lab.geometry.sgld.sampler import Sampler as Sampler
    from unlearn_lab.influence.scores import influence_scores as influence_scores
    from unlearn_lab.results.load import load_results as load_results
    from unlearn_lab.verdict.load import load_subjects as load_subjects
    from unlearn_lab.verdict.load import load_verdicts as load_verdicts

_HOMES = {
    "Sampler": "geometry.sgld.sampler",
    "anchored_profile": "geometry.anchored.profile",
    "audit": "commands.in_memory",
    "estimate_llc": "geometry.sgld.profile",
    "influence_scores": "influence.scores",
    "layer_profile": "geometry.sgld.profile",
    "load_results": "results.load",
    "load_subjects": "verdict.load",
    "load_verdicts": "verdict.load",
    "run": "cli",
    "tofu_scores": "evaluation.logs",
}
__all__ = [*_HOMES, "signatures"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and config errors do not wait for torch.
    if name == "signatures":
        return import_module("unlearn_lab.geometry.signatures")
    if name in _HOMES:
        return getattr(import_module(f"unlearn_lab.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'unlearn_lab' has no attribute {name!r}")
