"""The estimator against closed forms. `pytest -s -m "slow or not slow"` on this file prints the figures in the docs."""

import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from unlearn_lab import Sampler, estimate_llc
from unlearn_lab.curvature.divergence import Divergence
from unlearn_lab.geometry.anchored.profile import Anchor
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.estimate import load_estimates, save_estimates
from unlearn_lab.geometry.shared_forward import Target
from unlearn_lab.models.rows import Rows

N = 20_000
N_BETA = N / math.log(N)


def gaussian(model, batch):
    return (model(batch["x"]) - batch["y"]).square().sum(1) / 2


def linear(*matrices):
    layers = [torch.nn.Linear(*matrix.shape[::-1], bias=False) for matrix in matrices]
    for layer, matrix in zip(layers, matrices, strict=True):
        layer.weight.data = matrix.clone()
    return torch.nn.Sequential(*layers)


def regression(truth, rows=N):
    """Rows of `y = truth x + noise`, and their least-squares matrix."""
    x = torch.randn(rows, truth.shape[1])
    y = x @ truth.T + torch.randn(rows, len(truth))
    return Rows({"x": x, "y": y}), torch.linalg.lstsq(x, y).solution.T


def reduced_rank_llc(m, h, n, r):
    """Aoyagi and Watanabe 2005."""
    if m + h < n + r:
        return (h * m - h * r + n * r) / 2
    if n + h < m + r:
        return (h * n - h * r + m * r) / 2
    if m + n < h + r:
        return m * n / 2
    return (2 * (h + r) * (m + n) - (m - n) ** 2 - (h + r) ** 2 + (m + h + n + r) % 2) / 8


@pytest.fixture
def regular():
    torch.manual_seed(0)
    rows, fitted = regression(torch.randn(4, 10))
    return linear(fitted), rows


@pytest.mark.parametrize(("preconditioner", "step_size"), [("none", 1e-5), ("rmsprop", 1.3e-6)])
@pytest.mark.slow
def test_a_regular_model_has_half_its_parameters(preconditioner, step_size):
    """The discretisation and the batches' noise add a few percent, and the sampling error is about 1%."""
    torch.manual_seed(0)
    rows, fitted = regression(torch.randn(20, 30))
    sampler = Sampler(step_size, N_BETA, 1, 4, 1500, 300, 1000, descent=False, preconditioner=preconditioner)
    estimate = estimate_llc(linear(fitted), rows, sampler, gaussian)
    print(f"regular, {preconditioner}: 300, {estimate}")
    assert estimate.value == pytest.approx(600 / 2, rel=0.05)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("shape", [(6, 3, 5, 3), (3, 2, 8, 1), (6, 4, 6, 2), (5, 5, 5, 1), (3, 8, 3, 2)], ids=str)
def test_reduced_rank_regression(shape):
    # The spare units spread by diffusion, far more slowly than the rest relaxes: hence the long burn-in.
    # The shape with the most room to spread in is still 11% low after 1,500 steps.
    sampler = Sampler(3e-5, N_BETA, 1, 8, 3000, 9000 if shape == (5, 5, 5, 1) else 1500, 2000, descent=False)
    estimate = estimate_llc(*reduced_rank(shape), sampler, gaussian)
    print(f"reduced rank {shape}: {reduced_rank_llc(*shape)}, {estimate}")
    assert estimate.value == pytest.approx(reduced_rank_llc(*shape), rel=0.1)
    assert estimate.health == "ok"


class SquaredError(Divergence):
    """The divergence between two normal distributions of unit variance."""

    def outputs(self, model, batch):
        return model(batch["x"])

    def from_anchor(self, model, batch, anchor):
        return lambda outputs: (outputs - anchor).square().sum(-1) / 2

    def noisy(self, model, batch, source):
        outputs = model(batch["x"])
        return (outputs * torch.randn(outputs.shape, generator=source)).sum(1)


def anchored(model, rows):
    target, sampler = Target("all", tuple(dict(model.named_parameters()))), AnchoredSampler(N_BETA, 16, max_steps=5000)
    return Anchor(model, rows.take(range(200)), [target], sampler, SquaredError()).estimates(1.0)["all"]


def test_the_anchored_llc_of_a_regular_model_is_half_its_parameters(regular):
    estimate = anchored(*regular)
    print(f"anchored, regular: 20, {estimate}")
    assert (estimate.value, estimate.quadratic) == pytest.approx((20, 20), rel=0.02)
    assert estimate.health == "ok"


@pytest.mark.parametrize(
    "shape",
    [
        tiny.slow((6, 3, 5, 3)),
        *(tiny.long(shape) for shape in [(5, 5, 5, 1), (3, 2, 8, 1), (6, 4, 6, 2), (3, 8, 3, 2)]),
    ],
    ids=str,
)
def test_the_anchored_llc_of_reduced_rank_regression(shape):
    estimate = anchored(*reduced_rank(shape))
    print(
        f"anchored, reduced rank {shape}: {reduced_rank_llc(*shape)}, {estimate}, closed form {estimate.quadratic:.3g}"
    )
    assert estimate.value == pytest.approx(reduced_rank_llc(*shape), rel=0.1)
    assert estimate.health == "ok"


def reduced_rank(shape):
    inputs, hidden, outputs, rank = shape
    torch.manual_seed(0)
    frames = (torch.linalg.qr(torch.randn(size, rank)).Q for size in (outputs, inputs))
    rows, fitted = regression(next(frames) @ next(frames).T)
    # The least-squares fit of the true rank, with the spare units at zero.
    directions = torch.linalg.svd(rows.columns["x"] @ fitted.T, full_matrices=False).Vh[:rank]
    a, b = torch.zeros(hidden, inputs), torch.zeros(outputs, hidden)
    a[:rank], b[:, :rank] = directions @ fitted, directions.T
    return linear(a, b), rows


@pytest.mark.slow
@pytest.mark.long
def test_the_t_interval_covers_the_long_run_mean(regular):
    sampler = Sampler(1e-4, N_BETA, 1, chains=8, draws=60, burn_in=40, batch_size=200, descent=False)
    long_run = estimate_llc(*regular, replace(sampler, draws=4000, seed=1000), gaussian).value
    intervals = [estimate_llc(*regular, replace(sampler, seed=seed), gaussian).interval() for seed in range(40)]
    covered = sum(low < long_run < high for low, high in intervals)
    print(f"the 95% interval covered {long_run:.2f} for {covered} of 40 seeds")
    assert covered >= 0.85 * 40


STEADY = Sampler(1e-4, N_BETA, 1, chains=4, draws=300, burn_in=50, batch_size=1000)


@pytest.mark.parametrize(
    ("health", "changes", "offset"),
    [
        ("ok", {}, 0),
        ("unconverged", {"step_size": 1e-7}, 0),
        ("unconverged", {"draws": 20}, 0),
        ("unconverged", {"step_size": 1e-8, "burn_in": 400, "draws": 60}, 0),  # a steady climb, after a long burn-in
        (
            "unconverged",
            {"step_size": 4e-6, "burn_in": 0, "draws": 600},
            0,
        ),  # level in the end, with its ramp averaged in
        ("unconverged", {"batch_size": 20}, 0),  # level, but heated by the batches' noise
        ("descending", {"draws": 20}, 0.1),
        ("nonlocal", {"n_beta": 10, "step_size": 1e-2}, 0),
        ("diverged", {"step_size": 1e-2}, 0),
        ("diverged", {"step_size": 2.5e-3, "burn_in": 0, "draws": 20}, 0),  # growing, but still finite
    ],
)
def test_each_health_state(regular, health, changes, offset):
    regular[0][0].weight.data += offset
    estimate = estimate_llc(*regular, replace(STEADY, **changes), gaussian)
    assert estimate.health == health
    assert math.isnan(estimate.value) == (health == "diverged")


def test_descent_is_the_fall_to_the_minimum_and_the_rest_is_the_llc(regular):
    model, rows = regular
    at_minimum = gaussian(model, rows.columns).mean().item()
    model[0].weight.data += 0.1
    fall = at_minimum - gaussian(model, rows.columns).mean().item()
    estimate = estimate_llc(model, rows, STEADY, gaussian)
    assert estimate.descent == pytest.approx(N_BETA * fall, rel=0.03)
    assert estimate.value - estimate.descent == pytest.approx(20, rel=0.15)


def test_stored_traces_give_the_estimate_again_and_with_another_burn_in(regular, tmp_path):
    whole, cut = (estimate_llc(*regular, replace(STEADY, draws=30 - b, burn_in=b), gaussian) for b in (0, 10))
    save_estimates({"all": whole}, tmp_path / "traces.npz")
    stored = load_estimates(tmp_path / "traces.npz")["all"]
    assert repr(stored) == repr(whole) != repr(cut) == repr(replace(stored, burn_in=10))
    pairs = N_BETA * (stored.traces.reshape(2, 2, 30).mean((1, 2)) - stored.baseline.mean(1))
    assert (whole.value, whole.stderr) == pytest.approx((pairs.mean(), np.ptp(pairs) / 2))
