"""Estimates the traces of the first powers of the Fisher matrix F, for many sets of parameters in one backward pass.

With g the gradient of one row's probe, `E[g . g] = tr F`. For independent rows, `E[(g1 . g2)^2] = tr F^2` and
`E[(g1 . g2) (g2 . g3) (g3 . g1)] = tr F^3`. So all follow from the products of a batch's rows with each other.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from unlearn_lab.curvature.taps import Layer, Piece, Probe, backward, linear_layers
from unlearn_lab.models.precision import exact
from unlearn_lab.models.rows import Batch


class RowGradients:
    """Measures the rows' gradients in each group of pieces. The model must be frozen, and `batch` have three rows.

    Linear layers that see every token of every row give each row's gradient. All other parameters, such as norms,
    embeddings and experts, give only that of the whole batch.
    """

    def __init__(self, model: nn.Module, groups: Sequence[Sequence[Piece]], probe: Probe, batch: Batch) -> None:
        self.model, self.probe, self.device = model, probe, next(model.parameters()).device
        self.source = torch.Generator(self.device)
        places = defaultdict(list)
        for place, pieces in enumerate(groups):
            for piece in pieces:
                places[piece].append(place)
        count, tokens = len(first := batch.get("input_ids", next(iter(batch.values())))), first.shape[:2].numel()
        head = getattr(model, "get_output_embeddings", lambda: None)()  # it is given the targets alone

        def by_row(x: Tensor) -> bool:
            return len(x) == count or (x.ndim == 2 and len(x) == tokens)

        plain = [piece for piece in places if "experts" not in piece.name]
        self.layers = [
            layer
            for layer in linear_layers(model, plain, partial(probe, model, batch, self.source), by_row)
            if layer.module is not head
        ]
        covered = {piece for layer in self.layers for piece in layer.pieces}
        self.others, self.places, self.count = [piece for piece in places if piece not in covered], places, len(groups)

    @torch.enable_grad()
    def traces(self, batch: Batch, seed: int) -> Tensor:
        """Estimate the trace of each row's own Fisher matrix in the linear layers, roughly, as [rows, groups]."""
        traces = torch.zeros(self.count, rows := len(next(iter(batch.values()))), device=self.device)
        for layer, inputs, slopes in backward(self.layers, [], self._probe(batch, seed))[0] if self.layers else ():
            traces[self.places[layer.pieces[0]]] += (
                (inputs.norm(dim=1) * slopes.norm(dim=1)).square().view(rows, -1).sum(1)
            )
        return traces.T

    @torch.enable_grad()
    def moments(self, batch: Batch, seed: int) -> Tensor:
        """Return [groups, 4]: the traces of F, F^2 and F^3 in the linear layers, and that of F in all else."""
        rows, others = len(next(iter(batch.values()))), [self.model.get_parameter(piece.name) for piece in self.others]
        taps, gradients = backward(self.layers, others, self._probe(batch, seed))
        calls: dict[Layer, list[list[Tensor]]] = defaultdict(list)
        for layer, *seen in taps:
            calls[layer].append([part.view(rows, -1, part.shape[1]) for part in seen])
        products, rest = (torch.zeros(self.count, *shape, device=self.device) for shape in ((rows, rows), ()))
        for layer, each in calls.items():
            sides = (torch.cat(parts, 1) if parts[1:] else parts[0] for parts in zip(*each, strict=True))
            own = _products(*sides)
            for place in self.places[layer.pieces[0]]:
                products[place] += own
        for piece, gradient in zip(self.others, gradients, strict=True):
            own = piece.of(gradient).square().sum() / rows  # the rows' gradients are independent, with mean zero
            for place in self.places[piece]:
                rest[place] += own
        first = (apart := exact(products)).diagonal(0, 1, 2).mean(1)
        apart.diagonal(0, 1, 2).zero_()
        second, third = (terms.sum((1, 2)) for terms in (apart * apart, apart @ apart * apart))
        return torch.stack([first, second / math.perm(rows, 2), third / math.perm(rows, 3), exact(rest)], 1)

    def _probe(self, batch: Batch, seed: int) -> partial[Tensor]:
        return partial(self.probe, self.model, batch, self.source.manual_seed(seed))


def _products(inputs: Tensor, slopes: Tensor) -> Tensor:
    """Return the products [rows, rows] of the rows' gradients, by way of whichever is cheaper: tokens or weights."""
    (rows, tokens, width), outputs = inputs.shape, slopes.shape[2]
    if rows * tokens**2 * (width + outputs) > (rows + tokens) * width * outputs:
        gradients = (slopes.mT @ inputs).flatten(1)
        return gradients @ gradients.T
    inputs, slopes = inputs.flatten(0, 1), slopes.flatten(0, 1)
    return (inputs @ inputs.T).mul_(slopes @ slopes.T).view(rows, tokens, rows, tokens).sum((1, 3))
