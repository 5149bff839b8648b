"""The settings of the sampler that estimates a Local Learning Coefficient, and the batches that they imply."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from unlearn_lab import seeds
from unlearn_lab.errors import require, require_numbers

_COUNTS = {"chains": (1, 1024), "draws": (2, 10**6), "burn_in": (0, 10**6), "batch_size": (1, 10**6)}
_COUNTS |= {"seed": (0, 2**63 - 1)}


@dataclass(frozen=True)
class Sampler:
    """These settings describe stochastic gradient Langevin dynamics (SGLD) around the checkpoint's weights w*.

    A step is `w <- w - step_size/2 * (n_beta * grad + localization * (w - w*)) + sqrt(step_size) * noise`.

    A *unit* is one independent repeat: an antithetic pair of chains (same batches, opposite noise), or a single
    chain if `antithetic` is off. With `descent`, each unit has a twin chain with no noise. `memory_gb` bounds the
    chains' weights and activations and changes no result. `precision="bf16"` computes in bfloat16 over float32 weights.
    """

    step_size: float = 1e-5
    n_beta: float = 148.0
    localization: float = 100.0
    chains: int = 4
    draws: int = 200
    burn_in: int = 0
    batch_size: int = 32
    seed: int = 0
    descent: bool = True
    antithetic: bool = True
    preconditioner: Literal["none", "rmsprop"] = "none"
    memory_gb: float = 2.0
    precision: Literal["32", "bf16"] = "32"

    def __post_init__(self) -> None:
        require_numbers(self, ("step_size", "n_beta", "memory_gb"), _COUNTS)
        self._require("localization", 0 <= self.localization < math.inf, "zero or a positive number")
        self._require("chains", self.chains % len(self.signs) == 0, "even (they run in pairs unless antithetic=false)")
        self._require("preconditioner", self.preconditioner in ("none", "rmsprop"), "'none' or 'rmsprop'")
        self._require("precision", self.precision in ("32", "bf16"), "'32' or 'bf16'")

    def _require(self, name: str, holds: bool, what: str) -> None:
        require(name, getattr(self, name), holds, what)

    @property
    def signs(self) -> tuple[int, ...]:
        """The sign of the noise in each chain of a unit."""
        return (1, -1) if self.antithetic else (1,)

    @property
    def all_signs(self) -> tuple[int, ...]:
        """Return `signs`, followed by 0 for the noiseless twin if `descent` is on."""
        return (*self.signs, 0) if self.descent else self.signs

    @property
    def units(self) -> int:
        return self.chains // len(self.signs)

    @property
    def steps(self) -> int:
        return self.burn_in + self.draws

    def batches(self, rows: int) -> np.ndarray:
        """Draw the row numbers [units, steps, batch]. They depend on no model, so layers and checkpoints share them."""
        size = min(self.batch_size, rows)
        orders = [seeds.draw(rows, self.steps * size, self.seed, "batches", unit) for unit in range(self.units)]
        return np.stack(orders).reshape(self.units, self.steps, size)

    def noise_seed(self, unit: int, parameter: str) -> int:
        """Seed a parameter's noise by its name, so that it does not depend on which other parameters are sampled."""
        return seeds.derive(self.seed, "noise", unit, parameter)
