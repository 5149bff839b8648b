"""Approximates the Fisher matrix of some parameters by EK-FAC (eigenvalue-corrected Kronecker-factored curvature).

For a linear layer, the eigenvectors are taken to be products of those of its inputs' covariance and those of its output
gradients' covariance. The eigenvalues are then measured: they are the mean squares of the gradients in that basis. A
layer's bias is one more column of its matrix. Every other parameter (a norm, an embedding, a matrix that two modules
share, or experts kept in one tensor) keeps its own axes as its basis, and so has a diagonal Fisher matrix.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.curvature.eigenbasis import Basis, Covariance, flushed
from unlearn_lab.curvature.taps import Piece, Probe, backward, linear_layers
from unlearn_lab.models.rows import Batch

_GROUPS, _LONGEST_GROUP = 16, 128  # a batch's gradient is squared in this many parts, of at most this many tokens


@dataclass(frozen=True, eq=False)
class Factor:
    """A factor is the Fisher matrix of one parameter, or of a linear layer's matrix and bias together.

    A linear layer has `sides`, the bases of its outputs and of its inputs, and its `eigenvalues` are [outputs, inputs].
    """

    pieces: tuple[Piece, ...]
    eigenvalues: Tensor
    sides: tuple[Basis, Basis] | None = None
    transposed: bool = False  # GPT-2 keeps a matrix as [inputs, outputs]

    def rotate(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Express tensors shaped like the parameters in the eigenbasis. They may be stacked along a first axis."""
        first, *bias = (piece.of(tensors[piece.name]) for piece in self.pieces)
        if self.sides is None:
            return first
        matrix = first.mT if self.transposed else first
        matrix = torch.cat([matrix, bias[0][..., None]], -1) if bias else matrix
        return self.sides[0].rotate_columns(self.sides[1].rotate(matrix))

    def restore(self, rotated: Tensor) -> dict[str, Tensor]:
        """Undo `rotate`."""
        if self.sides is None:
            return {self.pieces[0].name: self.pieces[0].spread(rotated)}
        whole = self.sides[1].rotate(self.sides[0].rotate_columns(rotated, back=True), back=True)
        matrix, *bias = (whole[..., :-1], whole[..., -1]) if self.pieces[1:] else (whole,)
        pairs = zip(self.pieces, [matrix.mT if self.transposed else matrix, *bias], strict=True)
        return {piece.name: piece.spread(own) for piece, own in pairs}


class Fisher:
    """Joins factors into one block-diagonal matrix. A vector in its eigenbasis is flat, like `eigenvalues`."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        self.factors = factors

    @property
    def eigenvalues(self) -> Tensor:
        return torch.cat([factor.eigenvalues.flatten() for factor in self.factors])

    def of(self, pieces: Sequence[Piece]) -> "Fisher":
        return Fisher([factor for factor in self.factors if factor.pieces[0] in pieces])

    def rotate(self, tensors: Mapping[str, Tensor], stack: Sequence[int] = ()) -> Tensor:
        return torch.cat([f.rotate(tensors).reshape(*stack, -1) for f in self.factors], -1)

    def restore(self, vector: Tensor) -> Iterator[tuple[str, Tensor]]:
        pieces = vector.split([factor.eigenvalues.numel() for factor in self.factors], -1)
        for factor, piece in zip(self.factors, pieces, strict=True):
            yield from factor.restore(piece.view(vector.shape[:-1] + factor.eigenvalues.shape)).items()


@torch.enable_grad()
def fit_fisher(
    model: nn.Module, pieces: Sequence[Piece], probe: Probe, batches: Sequence[Batch], seed: int, widest: int
) -> Fisher:
    """Fit the Fisher matrix of these pieces of parameters, as a mean over rows.

    The first half of the `batches` gives the bases, and the rest the eigenvalues. The model must be frozen. A side of a
    matrix that is wider than `widest` gets only its leading eigenvectors.
    """
    source = torch.Generator(next(model.parameters()).device)
    layers, half = linear_layers(model, pieces, partial(probe, model, batches[0], source)), len(batches) // 2
    covered = {piece for layer in layers for piece in layer.pieces}
    others = {piece: model.get_parameter(piece.name) for piece in pieces if piece not in covered}
    source.manual_seed(seeds.derive(seed, "bases"))
    covariances = {layer: [Covariance(side, widest, layer.module.weight) for side in layer.shape] for layer in layers}
    for batch in batches[:half] if layers else ():
        for layer, inputs, slopes in backward(layers, [], partial(probe, model, batch, source))[0]:
            covariances[layer][0].add(slopes)
            # Weighting each input by the size of its output's gradient leaves out padding, whose gradient is zero.
            covariances[layer][1].add(inputs * slopes.norm(dim=1, keepdim=True).sqrt())
    sides = {layer: (outputs.basis(), inputs.basis()) for layer, (outputs, inputs) in covariances.items()}
    del covariances
    squares = {layer: layer.module.weight.new_zeros(layer.shape) for layer in layers}
    diagonals, total = {piece: torch.zeros_like(piece.of(parameter)) for piece, parameter in others.items()}, 0
    source.manual_seed(seeds.derive(seed, "eigenvalues"))
    for batch in batches[half:]:
        total += (rows := len(next(iter(batch.values()))))
        taps, gradients = backward(layers, [*others.values()], partial(probe, model, batch, source))
        for layer, inputs, slopes in taps:
            # The rows' gradients are independent and have mean zero, so on average the square of their sum is the sum
            # of their squares.
            size = min(math.ceil(len(inputs) / rows) * math.ceil(rows / _GROUPS), _LONGEST_GROUP)
            rotated = (
                side.rotate(flushed(x)).split(size) for side, x in zip(sides[layer], (slopes, inputs), strict=True)
            )
            for left, right in zip(*rotated, strict=True):
                squares[layer].addcmul_(gradient := left.T @ right, gradient)
        for (piece, diagonal), gradient in zip(diagonals.items(), gradients, strict=True):
            diagonal.addcmul_(own := piece.of(gradient), own)
    factors = [Factor(layer.pieces, squares[layer].div_(total), sides[layer], layer.transposed) for layer in layers]
    # A diagonal has one sample for each batch, so each entry is steadied by the mean of its tensor.
    return Fisher(factors + [Factor((piece,), (d + d.mean()) / (2 * total)) for piece, d in diagonals.items()])
