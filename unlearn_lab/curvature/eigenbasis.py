"""An orthonormal basis that follows the eigenvectors of a covariance, and is cheap to rotate into at any width."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unlearn_lab.models.precision import exact

LEADING = 32  # how many eigenvectors are found for a covariance that is too wide to decompose whole


@dataclass(frozen=True, eq=False)
class Basis:
    """A basis is the columns of an orthogonal matrix Q: `I + matrix @ reflectors.T`, or `matrix` if those are None."""

    matrix: Tensor
    reflectors: Tensor | None = None

    def rotate(self, x: Tensor, back: bool = False) -> Tensor:
        """Express each row of `x` in this basis, which gives `x Q`. With `back`, undo that, which gives `x Q^T`."""
        if self.reflectors is None:
            return x @ (self.matrix.T if back else self.matrix)
        first, second = (self.reflectors, self.matrix) if back else (self.matrix, self.reflectors)
        return (x @ first @ second.T).add_(x)

    def rotate_columns(self, x: Tensor, back: bool = False) -> Tensor:
        """Express each column of `x` in this basis, which gives `Q^T x`. With `back`, it gives `Q x`."""
        if self.reflectors is None:
            return (self.matrix if back else self.matrix.T) @ x
        first, second = (self.reflectors, self.matrix) if back else (self.matrix, self.reflectors)
        return (second @ (first.T @ x)).add_(x)


def flushed(x: Tensor) -> Tensor:
    """Set to zero the entries that are far below rounding, such as a dead unit's decayed weights.

    Their products would be subnormal numbers, on which a processor is many times slower.
    """
    return x.masked_fill(x.abs() < 1e-10 * x.abs().max(), 0)


class Covariance:
    """Accumulates the sum of `x^T x`. If it is wider than `widest`, only its product with random vectors is kept."""

    def __init__(self, width: int, widest: int, like: Tensor) -> None:
        source = torch.Generator(like.device).manual_seed(width)
        self.sketch = like.new_empty(width, 2 * LEADING).normal_(generator=source) if width > widest else None
        self.total = like.new_zeros(width, 2 * LEADING if width > widest else width)

    def add(self, x: Tensor) -> None:
        x = flushed(x)
        self.total.addmm_(x.T, x if self.sketch is None else x @ self.sketch)

    def basis(self) -> Basis:
        # The decompositions run in float64, since they fail in float32 on the many zero eigenvalues of a few rows.
        total, own = exact(self.total).nan_to_num(0, 0, 0), self.total
        if self.sketch is None:
            return Basis(flushed(torch.linalg.eigh(total).eigenvectors.to(own.dtype).to(own.device)))
        # Q is the product of the Householder reflections that take the first axes to the leading eigenvectors, which
        # makes a whole orthogonal basis from two thin matrices.
        packed, _ = torch.geqrf(torch.linalg.svd(total, full_matrices=False).U[:, :LEADING])
        reflectors = packed.tril(-1) + torch.eye(*packed.shape, dtype=packed.dtype, device=packed.device)
        gram = reflectors.T @ reflectors
        matrix = torch.linalg.solve_triangular(gram.triu() - gram.diag().diag() / 2, reflectors, upper=True, left=False)
        return Basis(flushed(-matrix.to(own.dtype).to(own.device)), flushed(reflectors.to(own.dtype).to(own.device)))
