import copy
import math
from dataclasses import replace

import datasets
import numpy as np
import pytest
import tiny
import torch
from devinterp.optim import SGMCMC
from devinterp.slt.sampler import sample_single_chain

from unlearn_lab import Sampler, estimate_llc, layer_profile
from unlearn_lab.errors import Notice, UserError
from unlearn_lab.geometry.sgld.profile import block_targets, estimate_targets
from unlearn_lab.geometry.shared_forward import SharedForward, Target
from unlearn_lab.models.blocks import block_parameters

SAMPLER = Sampler(step_size=1e-4, n_beta=20, localization=300, chains=4, draws=5, batch_size=3)


def all_targets(network):
    return [*block_targets(network), Target("all", tuple(dict(network.named_parameters())))]


def plain_loss(network, batch):
    labels = batch["input_ids"]
    logits = network(input_ids=labels).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").mean(1)


def assert_same(found, expected, tolerance=2e-5):
    for part in ("traces", "twin", "baseline"):
        np.testing.assert_allclose(getattr(found, part), getattr(expected, part), atol=tolerance)


@pytest.mark.parametrize("layer", ["2", "all"])
def test_the_fast_estimator_follows_devinterp_given_the_same_noise_and_batches(layer):
    """devinterp's own loop and optimizer, on transformers' own loss. Only the noise is handed in."""
    network, rows = tiny.model(resid_dropout=0.0), tiny.records(lengths=(10,) * 6)
    sampler = replace(SAMPLER, draws=12)
    targets = all_targets(network)
    ours = estimate_targets(network, rows, sampler, targets)[layer]
    names = next(target.names for target in targets if target.label == layer)

    unit, losses = 1, []
    sources = [torch.Generator().manual_seed(sampler.noise_seed(unit, name)) for name in names]
    turn = iter(sources * sampler.draws)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "normal", lambda size, **_: torch.randn(size, generator=next(turn)))
        sample_single_chain(
            network,
            [rows[i] for i in sampler.batches(len(rows))[unit].flatten()],
            lambda model, data: (model(data["input_ids"], labels=data["input_ids"]).loss, {}),
            dict.fromkeys(names),
            num_draws=sampler.draws,
            sampling_method=SGMCMC.sgld,
            sampling_method_kwargs={"lr": 1e-4, "nbeta": 20, "localization": 300},
            callbacks=[lambda loss, **_: losses.append(loss.item())],
            batch_size=3,
            shuffle=False,
        )
    assert np.abs(ours.traces[2 * unit] - ours.baseline[unit]).max() > 0.02
    np.testing.assert_allclose(ours.traces[2 * unit], losses, atol=2e-5)


@pytest.mark.parametrize("preconditioner", ["none", "rmsprop"])
@pytest.mark.slow
def test_both_engines_give_the_same_measurement(preconditioner):
    network, sampler = tiny.model(), replace(SAMPLER, chains=2, preconditioner=preconditioner, step_size=1e-5)
    targets = all_targets(network)[-2:]
    fast, slow = (estimate_targets(network, tiny.records(), sampler, targets, engine=e) for e in ("fast", "devinterp"))
    for layer in fast:
        assert_same(fast[layer], slow[layer])


@pytest.mark.filterwarnings("error::unlearn_lab.errors.Notice")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_one_pass_equals_sampling_each_block_alone(family):
    network, rows = tiny.model(family), tiny.records(family)
    profile = layer_profile(network, rows, SAMPLER)
    alone = [estimate_llc(network, rows, SAMPLER, parameters=names) for names in block_parameters(network).values()]
    assert list(profile.columns) == ["layer", "value", "stderr", "descent", "health"]
    assert profile.layer.tolist() == list(range(1, len(alone) + 1))
    np.testing.assert_allclose(profile[["value", "descent"]], [[e.value, e.descent] for e in alone], atol=1e-4)


def test_a_walk_that_cannot_be_proven_is_not_used(monkeypatch):
    network, rows = tiny.model(), tiny.records()
    expected, losses = layer_profile(network, rows, SAMPLER), SharedForward.losses
    monkeypatch.setattr(SharedForward, "losses", lambda *arguments: losses(*arguments).flip(0))
    with pytest.warns(Notice, match="one by one"):
        np.testing.assert_allclose(layer_profile(network, rows, SAMPLER).value, expected.value, atol=1e-4)


def test_the_default_loss_equals_a_plain_one_on_a_hugging_face_dataset():
    network, rows = tiny.model(), tiny.records(lengths=(9,) * 5)
    table = datasets.Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in rows], "text": ["a"] * 5})
    assert_same(estimate_llc(network, table, SAMPLER), estimate_llc(network, rows, SAMPLER, loss=plain_loss))


@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
@pytest.mark.parametrize("memory_gb", [1e-6, 6e-4])
@pytest.mark.slow
def test_the_memory_budget_changes_no_result(memory_gb):
    network, rows = tiny.model(), tiny.records()
    free, tight = (
        estimate_targets(network, rows, replace(SAMPLER, memory_gb=gb), all_targets(network)) for gb in (2, memory_gb)
    )
    for layer in free:
        assert_same(tight[layer], free[layer])


def test_sampling_leaves_the_model_and_the_global_generator_alone():
    network = tiny.model().half().train()
    network.transformer.ln_f.requires_grad_(False)
    before, state = copy.deepcopy(network), torch.get_rng_state()
    with torch.no_grad():
        first, again, other = (layer_profile(network, tiny.records(), replace(SAMPLER, seed=s)) for s in (0, 0, 1))
    assert first.equals(again)
    assert not first.equals(other)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [(type(m), m.training) for m in network.modules()] == [(type(m), True) for m in before.modules()]
    assert [(p.requires_grad, p.grad) for p in network.parameters()] == [
        (p.requires_grad, None) for p in before.parameters()
    ]


def test_a_diverged_chain_gives_no_number():
    estimate = estimate_llc(tiny.model(), tiny.records(), replace(SAMPLER, step_size=10.0))
    assert estimate.health == "diverged"
    assert all(map(math.isnan, (estimate.value, estimate.stderr, estimate.descent, *estimate.interval())))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"parameters": []}, "no parameters to sample"),
        ({"parameters": ["nope"]}, "no parameter 'nope'"),
        ({"dataset": []}, "no rows"),
        ({"dataset": [(1, 2)]}, "dicts of tensors"),
        ({"loss": lambda model, batch: plain_loss(model, batch).mean()}, "one loss a row"),
        ({"loss": lambda model, batch: torch.ones(len(batch["input_ids"]))}, "does not depend"),
        ({"model": torch.nn.Linear(2, 2)}, "Pass `loss=`"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        estimate_llc(**{"model": tiny.model(), "dataset": tiny.records(), "sampler": SAMPLER} | arguments)


@pytest.mark.parametrize(
    "bad", [{"chains": 3}, {"step_size": 0}, {"draws": 2.5}, {"n_beta": math.nan}, {"burn_in": -1}]
)
def test_bad_sampler_settings_are_named(bad):
    with pytest.raises(UserError, match=f"{next(iter(bad))} must be"):
        Sampler(**bad)
