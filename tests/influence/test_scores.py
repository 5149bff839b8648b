import copy

import numpy as np
import pytest
import tiny
import torch
from torch.func import functional_call
from torch.nn import functional as F

from unlearn_lab import influence_scores
from unlearn_lab.errors import Notice, UserError
from unlearn_lab.influence.scores import influence
from unlearn_lab.influence.settings import Solver

PENALTY = 0.02


def penalised(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none") + PENALTY / 2 * model.weight.square().sum()


def fit(x, y):
    model = torch.nn.Linear(4, 3, bias=False).double()
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=100, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = penalised(model, {"x": x, "y": y}).mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    return model


def as_rows(x, y):
    return [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]


@pytest.fixture(scope="module")
def convex():
    torch.manual_seed(0)
    x = torch.randn(130, 4, dtype=torch.float64) * torch.tensor([2, 1, 1, 0.3])
    y = (x @ torch.randn(4, 3, dtype=torch.float64) + torch.randn(130, 3)).argmax(1)
    return fit(x[:80], y[:80]), (x[:80], y[:80]), (x[80:], y[80:])


def test_scores_predict_the_rise_in_target_loss_from_real_leave_one_out_retraining(convex):
    model, (x, y), target = convex
    scores = influence_scores(model, as_rows(x, y), as_rows(*target), penalised, damping=0)

    def target_loss(fitted):
        return penalised(fitted, dict(zip("xy", target, strict=True))).mean().item()

    rises = [target_loss(fit(x[keep], y[keep])) - target_loss(model) for keep in ~np.eye(len(x), dtype=bool)]
    assert np.corrcoef(scores, rises)[0, 1] > 0.95
    assert np.polyfit(scores, rises, 1)[0] == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("solver", "options", "error"),
    [
        ("cg", {}, 1e-3),
        ("pcg", {}, 1e-3),
        ("lissa", {}, 0.1),
        ("lissa", {"batch_size": 80, "scale": 3.0, "depth": 1000}, 1e-3),
        ("identity", {}, 1e-9),
    ],
)
def test_each_solver_agrees_with_a_dense_solve(convex, solver, options, error):
    model, train, target = convex

    def losses(weight, x, y):
        return F.cross_entropy(x @ weight.view(3, 4).T, y, reduction="none") + PENALTY / 2 * weight.square().sum()

    weight = model.weight.detach().flatten()
    hessian = torch.autograd.functional.hessian(lambda w: losses(w, *train).mean(), weight) + 3e-3 * torch.eye(12)
    of_rows, of_target = (torch.func.jacrev(losses)(weight, *rows) for rows in (train, target))
    solved = of_target.mean(0) if solver == "identity" else torch.linalg.solve(hessian, of_target.mean(0))
    dense = (of_rows @ solved / 80).numpy()

    found = influence_scores(model, as_rows(*train), as_rows(*target), penalised, solver, **options)
    assert np.linalg.norm(found - dense) < error * np.linalg.norm(dense)


@pytest.mark.parametrize(
    ("family", "name"),
    [("distilbert", "distilbert.transformer.layer.0.attention.q_lin.bias"), ("gpt_neo", "transformer.h.0.ln_1.weight")],
)
def test_cg_solves_with_the_gauss_newton_matrix_of_a_transformer(family, name):
    network, train, target = tiny.model(family).double(), tiny.records(family), tiny.records(family, (4, 6), seed=1)
    value = network.get_parameter(name).detach()

    def pieces(row):
        """The row's gradient and Fisher matrix, from the Jacobian of its log-probabilities."""

        def log_probs(v):
            return tiny.plain_log_probs(lambda **inputs: functional_call(network, {name: v}, (), inputs), row)

        every, true = torch.autograd.functional.jacobian(log_probs, value, vectorize=True)
        return -true.mean(0), torch.einsum("tc,tci,tcj->ij", log_probs(value)[0].exp(), every, every) / len(true)

    gradients, fishers = map(torch.stack, zip(*map(pieces, train), strict=True))
    b = torch.stack([pieces(row)[0] for row in target]).mean(0)
    dense = gradients @ torch.linalg.solve(fishers.mean(0) + 0.01 * torch.eye(16), b) / len(train)

    before = copy.deepcopy(network.state_dict())
    found = influence_scores(network, train, target, damping=0.01, parameters=[name], tolerance=1e-6)
    np.testing.assert_allclose(found, dense.detach(), atol=1e-3 * dense.abs().max().item())
    torch.testing.assert_close(network.state_dict(), before)


def test_a_rough_solve_is_reported_and_a_diverged_one_is_an_error(convex):
    arguments = convex[0], as_rows(*convex[1]), as_rows(*convex[2]), penalised, "lissa"
    with pytest.warns(Notice, match="relative residual of 0.9"):
        influence_scores(*arguments, scale=1e3, depth="rows")
    with pytest.raises(UserError, match="lissa solve diverged"):
        influence_scores(*arguments, scale=0.05, depth=300)


def test_ekfac_undoes_correlated_features_so_few_iterations_are_left():
    torch.manual_seed(0)
    x = torch.randn(700, 30) * 0.8 ** torch.arange(30) @ torch.linalg.qr(torch.randn(30, 30)).Q
    y, model = torch.randint(3, (700,)), torch.nn.Linear(30, 3)
    train, target, found, steps = as_rows(x[:600], y[:600]), as_rows(x[600:], y[600:]), {}, {}

    def loss(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")

    for name in ("cg", "pcg", "ekfac", "identity"):
        found[name] = influence(model, train, target, Solver(name, 1e-4), loss, None, steps.setdefault(name, []).append)
    assert found["pcg"].residual < 1e-4 and 3 * len(steps["pcg"]) <= len(steps["cg"])
    agreement = {name: np.corrcoef(one.scores, found["cg"].scores)[0, 1] for name, one in found.items()}
    assert agreement["pcg"] > 0.9999 and agreement["ekfac"] > 0.95 and agreement["identity"] < 0.8


@pytest.mark.parametrize("family", ["gpt2", "distilbert"])
def test_the_preconditioned_solve_equals_the_plain_one_on_a_whole_transformer(family):
    model, rows = tiny.model(family), tiny.records(family)
    plain, fast = (influence_scores(model, rows, rows[:2], solver=name, damping=10.0) for name in ("cg", "pcg"))
    np.testing.assert_allclose(fast, plain, atol=2e-3 * np.abs(plain).max())
