"""EK-FAC and the divergence against the Fisher matrix and the divergence that plain loops give."""

import copy

import plain_chain
import pytest
import tiny
import torch
from torch.func import functional_call

from unlearn_lab.curvature.divergence import KL, WEIGHT, kl_for
from unlearn_lab.curvature.eigenbasis import LEADING, Covariance
from unlearn_lab.curvature.ekfac import fit_fisher
from unlearn_lab.curvature.taps import Piece
from unlearn_lab.models.blocks import block_parameters
from unlearn_lab.models.fast.modules import shadow
from unlearn_lab.tasks.kinds import task_for


@pytest.mark.parametrize("width", [40, 300])
def test_a_basis_is_orthonormal_and_has_the_leading_eigenvectors(width):
    torch.manual_seed(0)
    axes = torch.linalg.qr(torch.randn(width, width)).Q
    covariance = Covariance(width, 100, axes)
    covariance.add((axes * 0.5 ** torch.arange(width)).T)
    basis, eye = covariance.basis(), torch.eye(width)
    matrix = basis.rotate(eye)
    torch.testing.assert_close(matrix.T @ matrix, eye)
    torch.testing.assert_close((basis.rotate_columns(eye), basis.rotate(matrix, back=True)), (matrix.T, eye))
    torch.testing.assert_close(basis.rotate_columns(matrix.T, back=True), eye)
    assert (axes[:, :3].T @ matrix).abs().amax(1).min() > 0.99
    assert width < 100 or basis.matrix.shape == (width, LEADING)


@pytest.mark.parametrize("family", ["gpt2", "llama", "distilbert"])
def test_the_eigenvalues_are_the_fisher_matrixs_diagonal_in_the_eigenbasis(family):
    """GPT-2's matrices are fused and transposed, and Llama's have no bias."""
    model, records = shadow(tiny.model(family)), tiny.records(family)
    names, batch, kl = block_parameters(model)["2"], tiny.batch(records), KL(task_for(model))
    fisher = fit_fisher(model, [*map(Piece, names)], kl.probe, [batch] * 120, 0, 100)
    weights = {name: model.get_parameter(name) for name in names}
    torch.testing.assert_close(dict(fisher.restore(fisher.rotate(weights))), weights, atol=1e-5, rtol=1e-4)

    divergence = plain_chain.divergence(moved := copy.deepcopy(model), records)
    largest = fisher.eigenvalues.topk(3)
    for eigenvalue, place in zip(*largest, strict=True):
        size = (1e-4 / eigenvalue).sqrt()
        for name, move in fisher.restore(size * (torch.arange(len(fisher.eigenvalues)) == place)):
            moved.get_parameter(name).copy_(weights[name] + move)
        assert (2 * divergence() / size**2).item() == pytest.approx(eigenvalue.item(), rel=0.25)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_divergence_and_its_gradient_equal_those_from_logits(family):
    model, records = tiny.model(family), tiny.records(family)
    kl, plain, batch = kl_for(model, task_for(model)), plain_chain.divergence(model, records), tiny.batch(records)
    with torch.no_grad():
        assert not kl(model, batch).any()
        for weight in (weights := [model.get_parameter(name) for name in block_parameters(model)["1"]]):
            weight.add_(0.05 * torch.randn_like(weight))
    ours, theirs = kl(model, batch).mean().float(), plain().float()
    assert theirs > 1e-3
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(k, weights) for k in (ours, theirs)), atol=1e-5, rtol=1e-3)


def test_a_rows_weight_multiplies_its_divergence_and_its_fisher_matrix():
    model = tiny.model("bert")
    kl, batch = KL(task_for(model)), tiny.batch(tiny.records("bert"))
    found = []
    for own in (batch, batch | {WEIGHT: torch.full([6], 4.0)}):
        kl(model, own)
        moved = kl(lambda **inputs: functional_call(model, {"classifier.bias": torch.arange(3.0)}, (), inputs), own)
        found.append(torch.stack([moved, kl.probe(model, own, torch.Generator().manual_seed(0)) ** 2]))
    torch.testing.assert_close(4 * found[0], found[1])
