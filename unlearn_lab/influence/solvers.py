"""Solves `(H + damping I) x = b` from matrix-vector products alone, without forming the curvature matrix H."""

from collections.abc import Callable

import torch
from torch import Tensor

from unlearn_lab.errors import UserError
from unlearn_lab.models.precision import exact

Product = Callable[[Tensor], Tensor]  # multiplies a vector by a matrix, such as `H + damping I`
Progress = Callable[[float], None]
MOST_LISSA_STEPS = 5000  # the limit applies only where the user gives no depth


def conjugate(
    product: Product, b: Tensor, tolerance: float, iterations: int, progress: Progress, inverse: Product = torch.clone
) -> tuple[Tensor, Tensor]:
    """Solve by conjugate gradients, and return the solution and its residual.

    This form of the method minimises the residual, so a further step never makes it worse. `inverse` is a
    preconditioner, which approximates the matrix's inverse. The residual is then minimised in the norm that it defines.
    """
    x, residual, guess = torch.zeros_like(b), b, inverse(b)
    direction, bent_direction, energy = torch.zeros_like(b), torch.zeros_like(b), 1.0
    for _ in range(iterations):
        if residual.norm() <= tolerance * b.norm():
            break
        bent = product(guess)
        before, energy = energy, _dot(guess, bent)
        if not energy > 0:
            raise UserError("The conjugate-gradient solve diverged: the curvature is not positive. Raise the damping.")
        direction = guess + energy / before * direction
        bent_direction = bent + energy / before * bent_direction
        step = energy / _dot(bent_direction, undone := inverse(bent_direction))
        x += step * direction
        residual, guess = residual - step * bent_direction, guess - step * undone
        progress(1 / iterations)
    return x, residual


def lissa(sampled: Product, b: Tensor, scale: float, depth: int, averaged: int, progress: Progress) -> Tensor:
    """Solve by the LiSSA iteration, `x <- x + (b - sampled(x)) / scale`, with each product on a fresh batch.

    It takes `depth` steps, and returns the mean of the last `averaged` iterates.
    """
    x, total = b / scale, torch.zeros_like(b)
    for step in range(depth):
        x += (b - sampled(x)) / scale
        if step >= depth - averaged:
            total += x
        if step % 100 == 0 and not torch.isfinite(x).all():
            return x
        progress(1 / depth)
    return total / averaged


def safe_scale(sampled: Product, start: Tensor) -> float:
    """Choose a stable `scale` for LiSSA: twice the largest norm seen in a power iteration on changing batches."""
    vector, largest = start, 0.0
    for _ in range(30):
        vector = sampled(vector / vector.norm())
        largest = max(largest, float(vector.norm()))
    return 2 * largest


def _dot(a: Tensor, b: Tensor) -> float:
    return float(exact(a * b).sum())
