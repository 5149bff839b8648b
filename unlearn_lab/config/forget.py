"""The settings under `forget` and `influence`, which choose the forget set."""

from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from unlearn_lab.config.base import Names, Settings, Share
from unlearn_lab.influence.settings import Solver


class ForgetSettings(Settings):
    kind: Literal["corpus", "random", "influential", "high_loss", "class_matched", "ids"]
    """How the forget set is chosen. `corpus` uses the data's own forget rows, and the others select training rows."""
    fraction: Share | None = None
    """The forget set's size, as a share of the training rows."""
    count: PositiveInt | None = None
    """The forget set's size in rows, in place of `forget.fraction`."""
    tail: Literal["highest", "lowest", "absolute"] = "highest"
    """Which rows are forgotten, by influence or loss: the `highest`, the `lowest`, or the largest `absolute` ones."""
    file: str | None = None
    """The file that lists the row numbers to forget, for `forget=ids`."""

    @model_validator(mode="before")
    @classmethod
    def _count_replaces_fraction(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw if raw.get("count") is None else raw | {"fraction": None}

    @property
    def by_influence(self) -> bool:
        return self.kind in ("influential", "class_matched")


class InfluenceSettings(Settings):
    target: Literal["validation", "test"]
    """The split on whose loss each training row's influence is measured."""
    parameters: Names | None
    """Names or patterns of the parameters over which influence is computed. By default it is all that train."""
    solver: str
    """How the curvature matrix is inverted: `cg` (conjugate gradients), `pcg` (the same result sooner, preconditioned
    by EK-FAC), `ekfac` (EK-FAC alone, a Kronecker-factored approximation), `lissa` (a stochastic iteration), or
    `identity` for not at all."""
    damping: float
    """The number that is added to the curvature matrix's diagonal, so that it can be inverted."""
    tolerance: float
    """The relative residual at which the solvers `cg` and `pcg` stop."""
    iterations: int
    """The most iterations that the solvers `cg` and `pcg` take."""
    scale: float | None
    """The number by which the solver `lissa` divides the curvature. By default a stable one is estimated."""
    depth: int | str | None
    """The number of steps of the solver `lissa`, or `rows` for as many as there are training rows. By default it
    follows from `influence.scale`."""
    batch_size: int
    """The number of rows in each step of the solver `lissa`."""

    def typed(self, seed: int) -> Solver:
        rest = self.model_dump(exclude={"target", "parameters"})
        return Solver(name=rest.pop("solver"), seed=seed, **rest)

    @model_validator(mode="after")
    def _solver_accepts(self) -> Self:
        self.typed(0)
        return self


def is_alike(unseen: str, kind: str) -> bool:
    """Tell whether the rows of the role `unseen` are taken to be drawn like a forget set of this `kind`."""
    kinds = {"holdout": ("corpus", "random", "ids"), "forget_test": ("corpus",)}
    return kind in kinds.get(unseen, ("random",) if unseen in ("test", "validation") else ())
