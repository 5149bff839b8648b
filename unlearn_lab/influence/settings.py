"""The settings of an influence solve."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from unlearn_lab.errors import require

Name = Literal["cg", "pcg", "ekfac", "lissa", "identity"]


@dataclass(frozen=True)
class Solver:
    """These settings choose how `(H + damping I) x = b` is solved, where H is the curvature of the training loss.

    `cg` is conjugate gradients, and `pcg` is the same, preconditioned by EK-FAC (see `curvature.ekfac`). Both read
    `tolerance` and `iterations`. `ekfac` takes that preconditioner as the inverse, and `identity` takes x = b. `lissa`
    is LiSSA, an iteration on random batches, and reads `scale`, `depth` and `batch_size`.

    Given a `scale`, LiSSA returns its last iterate. Without one it estimates a stable scale, and averages the later
    half of its iterates, since the long steps of that scale are noisy. `depth` is the number of steps: "rows" means one
    for each training row, and None lets the solver choose.
    """

    name: Name = "cg"
    damping: float = 3e-3
    tolerance: float = 1e-4
    iterations: int = 200
    scale: float | None = None
    depth: int | Literal["rows"] | None = None
    batch_size: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        require("solver", self.name, self.name in get_args(Name), "'cg', 'pcg', 'ekfac', 'lissa' or 'identity'")
        require("damping", self.damping, 0 <= self.damping < math.inf, "zero or a positive number")
        require("tolerance", self.tolerance, 0 < self.tolerance < 1, "between 0 and 1")
        require("scale", self.scale, self.scale is None or 0 < self.scale < math.inf, "a positive number")
        for name in ("iterations", "batch_size", *(() if self.depth in (None, "rows") else ("depth",))):
            value = getattr(self, name)
            require(name, value, isinstance(value, int) and 0 < value <= 10**7, "a whole number from 1 to 10,000,000")
