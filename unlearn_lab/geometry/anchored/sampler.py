"""The settings of the chains that sample the anchored Local Learning Coefficient."""

from dataclasses import dataclass

from unlearn_lab.errors import require, require_numbers

_COUNTS = {"chains": (2, 1024), "draws": (2, 10**6), "max_steps": (8, 10**7), "seed": (0, 2**63 - 1)}
_COUNTS |= {"batch_tokens": (1, 10**7), "factor_tokens": (1, 10**8), "scored_tokens": (1, 10**12)}


@dataclass(frozen=True)
class AnchoredSampler:
    """These settings say how long the anchored chains run, and how much they read.

    Each of the `chains` gives at least `draws` draws. It goes on until the standard error is at most `precision` times
    the value, or for `max_steps` steps. A step reads about `batch_tokens` tokens, and the Fisher matrix is fitted on
    twice `factor_tokens`. Where a few rows hold most of the curvature, one pass over the data finds them, provided that
    it has at most `scored_tokens` tokens. `memory_gb` bounds the chains' weights and activations. It changes no
    result, but the whole model gets no chains unless they fit.
    """

    n_beta: float = 1000.0
    chains: int = 4
    draws: int = 50
    precision: float = 0.03
    max_steps: int = 500
    batch_tokens: int = 512
    factor_tokens: int = 4096
    scored_tokens: int = 1_000_000
    seed: int = 0
    memory_gb: float = 2.0

    def __post_init__(self) -> None:
        require_numbers(self, ("n_beta", "memory_gb"), _COUNTS)
        require("precision", self.precision, 0 < self.precision <= 0.1, "above 0 and at most 0.1")
        require("max_steps", self.max_steps, self.max_steps >= 2 * self.draws, f"at least twice draws={self.draws}")
