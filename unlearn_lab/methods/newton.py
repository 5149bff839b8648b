"""One Newton step towards the optimum of the retain rows (Guo et al. 2020)."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.config.base import Count, Share
from unlearn_lab.influence.scores import solved, warn_if_rough
from unlearn_lab.influence.settings import Solver
from unlearn_lab.methods.gradients import OneEdit

DIGEST = "e291f6834efa7588"


class Newton(OneEdit):
    """Sets the weights w to `w + scale (H + damping I)^-1 sum(forget gradients) / retain rows`.

    H is the Gauss-Newton matrix of the mean retain loss, on at most `max_rows` retain rows.
    """

    no_lora = "its step has full rank"
    working_copies = 8

    def __init__(
        self,
        damping: Positive = 0.01,
        scale: NonNegative = 1.0,
        solver: Literal["cg", "pcg", "ekfac"] = "cg",
        iterations: Count = 50,
        tolerance: Share = 0.01,
        max_rows: Count = 2048,
    ) -> None:
        super().__init__()
        self.scale, self.max_rows, self.solver = scale, max_rows, (solver, damping, tolerance, iterations)

    def weights(self, original: nn.Module) -> Mapping[str, Tensor]:
        assert self.context.load_saved
        forget, retain = map(self.context.rows, self.roles)
        some = retain.take(seeds.draw(len(retain), min(len(retain), self.max_rows), self.context.seed, "curvature"))
        plain = self.context.load_saved().to(self.device).requires_grad_()  # this copy has second derivatives
        step, residual = solved(plain, some, forget, Solver(*self.solver, seed=self.context.seed))
        warn_if_rough(residual, "Newton step")
        named = dict(original.named_parameters())
        pieces = zip(named, step.split([parameter.numel() for parameter in named.values()]), strict=True)
        return {
            name: named[name] + self.scale * len(forget) / len(retain) * piece.view_as(named[name])
            for name, piece in pieces
        }
