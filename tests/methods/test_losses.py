"""Each loss against the formula, worked row by row on unpadded rows with transformers' own forward pass."""

import math

import pytest
import tiny
import torch

from unlearn_lab.methods.ga import GradientAscent
from unlearn_lab.methods.graddiff import GradDiff
from unlearn_lab.methods.kga import KGA
from unlearn_lab.methods.npo import NPO
from unlearn_lab.methods.retain_finetune import RetainFinetune
from unlearn_lab.methods.rmu import RMU
from unlearn_lab.methods.simnpo import SimNPO
from unlearn_lab.methods.undial import UNDIAL

pytestmark = pytest.mark.parametrize("family", ["gpt_neo", "distilbert"])


@pytest.fixture
def case(family):
    forget, retain = tiny.records(family, (6, 2, 9)), tiny.records(family, (3, 8), seed=1)
    return tiny.model(family), tiny.model(family, seed=1), forget, retain


def loss_of(method, case):
    network, original, forget, retain = case
    return tiny.bound(method, network, original).loss(tiny.batch(forget), tiny.batch(retain)).item()


def log_probs(network, rows):
    return [tiny.plain_log_probs(network, row)[1].tolist() for row in rows]


def mean_of_all(rows):
    return sum(map(sum, rows)) / sum(map(len, rows))


def test_ga(case):
    assert loss_of(GradientAscent(), case) == pytest.approx(mean_of_all(log_probs(case[0], case[2])), rel=1e-5)


@pytest.mark.parametrize(("weight", "term"), [(0.0, "nll"), (0.7, "nll"), (0.7, "kl")])
def test_npo(case, weight, term):
    network, original, forget, retain = case
    pairs = zip(log_probs(network, forget), log_probs(original, forget), strict=True)
    expected = sum(2 / 0.3 * math.log(1 + math.exp(0.3 * (sum(now) - sum(then)))) for now, then in pairs) / 3
    if term == "nll":
        expected -= weight * mean_of_all(log_probs(network, retain))
    else:
        both = [[tiny.plain_log_probs(m, row)[0] for m in (original, network)] for row in retain]
        expected += weight * mean_of_all([(p.exp() * (p - q)).sum(1).tolist() for p, q in both])
    assert loss_of(NPO(0.3, weight, term), case) == pytest.approx(expected, rel=1e-5)


def test_npo_at_its_reference_is_gradient_ascent_on_the_summed_loss(case):
    network, _, forget, retain = case
    loss = tiny.bound(NPO(0.1), network).loss(tiny.batch(forget), tiny.batch(retain))
    summed = sum(tiny.plain_log_probs(network, row)[1].sum() for row in forget) / len(forget)
    assert loss.item() == pytest.approx(20 * math.log(2))
    gradients = (torch.autograd.grad(value, list(network.parameters())) for value in (loss, summed))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_graddiff_and_the_retain_control(case):
    forget, retain = (mean_of_all(log_probs(case[0], rows)) for rows in case[2:])
    assert loss_of(GradDiff(0.7), case) == pytest.approx(forget - 0.7 * retain, rel=1e-5)
    assert loss_of(RetainFinetune(), case) == pytest.approx(-retain, rel=1e-5)


def test_simnpo(case):
    network, _, forget, retain = case
    each = [2 / 0.3 * math.log(1 + math.exp(0.3 * (sum(row) / len(row) + 0.5))) for row in log_probs(network, forget)]
    expected = sum(each) / 3 - 0.7 * mean_of_all(log_probs(network, retain))
    assert loss_of(SimNPO(0.3, 0.5, 0.7), case) == pytest.approx(expected, rel=1e-5)


def test_undial(case):
    network, original, forget, retain = case
    terms = []
    for row in forget:
        truths = [row["labels"].item()] if "labels" in row else row["input_ids"][1:].tolist()
        now, before = (tiny.plain_log_probs(model, row)[0].tolist() for model in (network, original))
        for student, teacher, truth in zip(now, before, truths, strict=True):
            weights = [math.exp(value - 2.0 * (word == truth)) for word, value in enumerate(teacher)]
            terms.append(-sum(w * s for w, s in zip(weights, student, strict=True)) / sum(weights))
    expected = sum(terms) / len(terms) - 0.7 * mean_of_all(log_probs(network, retain))
    assert loss_of(UNDIAL(2.0, 0.7), case) == pytest.approx(expected, rel=1e-5)


def test_rmu(case):
    network, original, forget, retain = case

    def hidden(model, rows):
        return torch.cat([model(row["input_ids"][None], output_hidden_states=True).hidden_states[2][0] for row in rows])

    method = RMU(layer=2, c=5.0, alpha=3.0)
    vector = method.vector(0, torch.zeros(16))
    assert vector.min() >= 0
    assert vector.norm().item() == pytest.approx(5.0)
    steering = (hidden(network, forget) - vector).square().mean()
    keeping = (hidden(network, retain) - hidden(original, retain)).square().mean()
    assert loss_of(method, case) == pytest.approx((steering + 3 * keeping).item(), rel=1e-5)


@pytest.mark.parametrize("direction", ["printed", "reversed"])
def test_kga(case, family, direction):
    network, original, forget, retain = case
    on_forget, on_extra, extra = tiny.model(family, 2), tiny.model(family, 3), tiny.records(family, (4, 7), seed=2)

    def kl(first, second, rows):
        models = (first, second) if direction == "printed" else (second, first)
        p, q = (torch.cat([tiny.plain_log_probs(model, row)[0] for row in rows]).exp().tolist() for model in models)
        return sum(a * math.log(a / b) for ps, qs in zip(p, q, strict=True) for a, b in zip(ps, qs, strict=True)) / len(
            p
        )

    expected = abs(kl(network, on_forget, forget) - kl(original, on_extra, extra)) + 0.4 * kl(network, original, retain)
    helpers = {"forget helper": lambda: on_forget, "extra helper": lambda: on_extra}
    method = tiny.bound(KGA(0.4, direction), network, original, helpers=helpers)
    assert method.loss(*map(tiny.batch, (forget, retain, extra))).item() == pytest.approx(expected, rel=1e-4)
