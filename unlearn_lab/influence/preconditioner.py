"""Approximates the inverse of the damped Gauss-Newton matrix by EK-FAC, which `curvature.ekfac` explains."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.curvature.eigenbasis import flushed
from unlearn_lab.curvature.ekfac import fit_fisher
from unlearn_lab.curvature.objective import Loss
from unlearn_lab.curvature.taps import Piece, Probe
from unlearn_lab.influence.solvers import Product
from unlearn_lab.models.rows import Batch, Rows

_WIDEST = 4096  # the widest side of a matrix that gets all of its eigenvectors
_TOKENS_AT_ONCE, _BATCHES = 1024, 32


def ekfac_inverse(
    model: nn.Module, names: Sequence[str], probe: Probe, rows: Rows, damping: float, seed: int
) -> Product:
    """Fit EK-FAC on a sample of the rows, and return a function that applies its damped inverse to a flat vector."""
    parameters = [model.get_parameter(name) for name in names]
    size = len(next(iter(next(rows.batches("cpu", _TOKENS_AT_ONCE)).values())))
    order = seeds.draw(len(rows), _BATCHES * size, seed, "ekfac").reshape(_BATCHES, size)
    fisher = fit_fisher(
        model, [*map(Piece, names)], probe, [rows.batch(index, parameters[0].device) for index in order], seed, _WIDEST
    )
    damped = fisher.eigenvalues + max(damping, 1e-6 * float(fisher.eigenvalues.mean()))

    def inverse(vector: Tensor) -> Tensor:
        pieces = flushed(vector).split([parameter.numel() for parameter in parameters])
        tensors = {name: piece.view_as(p) for name, piece, p in zip(names, pieces, parameters, strict=True)}
        solved = dict(fisher.restore(fisher.rotate(tensors) / damped))
        return flushed(torch.cat([solved[name].flatten() for name in names]))

    return inverse


def signed(loss: Loss) -> Probe:
    """Turn a user's loss into a probe for EK-FAC, by giving each row's loss a random sign.

    Such a loss names no distribution to draw labels from, so the rows' own gradients stand in for those draws.
    """

    def probe(model: nn.Module, batch: Batch, source: torch.Generator) -> Tensor:
        losses = loss(model, batch)
        return losses * (2 * torch.empty_like(losses).random_(2, generator=source) - 1)

    return probe
