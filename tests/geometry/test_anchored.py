"""The anchored LLC: against a long plain chain, and the rules for its health on made-up traces."""

from dataclasses import replace

import numpy as np
import pandas as pd
import plain_chain
import pytest
import tiny
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from unlearn_lab import anchored_profile
from unlearn_lab.curvature.divergence import WEIGHT
from unlearn_lab.errors import Notice, UserError
from unlearn_lab.geometry.anchored import profile as anchored
from unlearn_lab.geometry.anchored import sampling
from unlearn_lab.geometry.anchored import walkers as anchored_walkers
from unlearn_lab.geometry.anchored.estimate import AnchoredEstimate, error_of_mean
from unlearn_lab.geometry.anchored.rows import RowDraws
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.anchored.targets import part_targets
from unlearn_lab.geometry.sgld.profile import block_targets, whole_target
from unlearn_lab.models.rows import Rows

QUICK = {"draws": 4, "precision": 0.1, "max_steps": 9, "factor_tokens": 128}


@pytest.mark.parametrize(("family", "weaker", "tokens"), [tiny.slow("gpt2", 100, 512), tiny.slow("gpt_neo", 20, 24)])
def test_an_estimate_agrees_with_a_long_plain_chain(family, weaker, tokens):
    """benchmarks/anchored_accuracy.py has many more cases. With 24 tokens the chains read batches."""
    model, rows = plain_chain.case(family, 10, rows=16)
    localization = anchored_profile(model, rows, **QUICK).localization[0] / weaker
    found = anchored_profile(model, rows, localization=localization, draws=20, batch_tokens=tokens).iloc[0]
    truth, error = plain_chain.plain_llc(model, rows, block_targets(model)[0].names, 1000, localization, 900)
    assert found.health == "ok"
    assert found.value == pytest.approx(truth, abs=3 * np.hypot(error, found.stderr))
    assert error < 0.06 * truth
    assert weaker < 100 or found.quadratic > 1.2 * truth


def test_a_sharpness_equals_the_chains_and_gives_way_to_them_where_it_is_biased(monkeypatch):
    model, rows = plain_chain.case("gpt2", 10, rows=8)
    anchor = anchored.Anchor(model, rows, block_targets(model)[:1], AnchoredSampler(factor_tokens=512))
    strong = anchor.localization()
    found = [anchor.estimates(localization)["1"] for localization in (strong, strong / 100)]
    monkeypatch.setattr(anchored, "is_sound", lambda *_: False)
    found.append(anchor.estimates(strong)["1"])
    assert [(one.independent, one.health) for one in found] == [(True, "ok"), (False, "ok"), (False, "ok")]
    assert found[0].value == pytest.approx(found[2].value, abs=3 * np.hypot(found[0].stderr, found[2].stderr))


ROWS, COLUMNS = np.s_[4:8], np.s_[:, 4:8]  # of the second of four heads, each of width four
HEADS = {  # a family's shape, and the weights of that head in the first block
    "gpt_neo": (
        {"num_heads": 4},
        {f"transformer.h.0.attn.attention.{kind}_proj.weight": ROWS for kind in "qkv"}
        | {"transformer.h.0.attn.attention.out_proj.weight": COLUMNS},
    ),
    "llama": (
        {"num_attention_heads": 4, "num_key_value_heads": 2},
        {f"model.layers.0.self_attn.{kind}_proj.weight": np.s_[:4] for kind in "kv"}
        | {"model.layers.0.self_attn.q_proj.weight": ROWS, "model.layers.0.self_attn.o_proj.weight": COLUMNS},
    ),
    "gpt2": (
        {"n_head": 4},
        {"transformer.h.0.attn.c_attn.weight": np.s_[:, np.r_[4:8, 20:24, 36:40]]}
        | {"transformer.h.0.attn.c_attn.bias": np.r_[4:8, 20:24, 36:40], "transformer.h.0.attn.c_proj.weight": ROWS},
    ),
    "gpt_neox": (
        {"num_attention_heads": 4},
        {f"gpt_neox.layers.0.attention.query_key_value.{kind}": np.s_[12:24] for kind in ("weight", "bias")}
        | {"gpt_neox.layers.0.attention.dense.weight": COLUMNS},
    ),
}


@pytest.mark.parametrize("family", HEADS)
def test_a_head_has_its_own_weights_in_grouped_and_fused_matrices(family):
    model = tiny.model(family, **HEADS[family][0])
    head = part_targets(model, "heads")[1]
    assert head.label == "1.head_2" and {piece.name for piece in head.pieces} == {*HEADS[family][1]}
    for piece in head.pieces:
        weight = model.get_parameter(piece.name)
        numbered = torch.arange(weight.numel()).view(weight.shape)
        assert torch.equal(piece.of(numbered), numbered[HEADS[family][1][piece.name]])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_neo", "llama"])
def test_a_heads_llc_is_that_of_a_plain_chain_over_its_weights(family):
    model, rows = plain_chain.case(family, 10, rows=12, **HEADS[family][0])
    anchor = anchored.Anchor(model, rows, part_targets(model, "heads")[1:2], AnchoredSampler())
    for scale in (1, 0.01):
        (found,) = anchor.estimates(anchor.localization(), scale).values()
        truth, error = plain_chain.plain_llc(model, rows, HEADS[family][1], 1000, found.localization, 900)
        assert (found.health, found.independent) == ("ok", scale == 1) and error < 0.1 * truth
        assert found.value == pytest.approx(truth, abs=3 * np.hypot(error, found.stderr))


def test_a_weak_head_is_not_cleared_of_its_bend_by_the_strong_ones():
    model = tiny.model("llama")
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight.data[:8] *= 0.02
    attention.o_proj.weight.data[:, :8] *= 0.02
    anchor = anchored.Anchor(
        model, tiny.records(lengths=[8] * 12), part_targets(model, "heads"), AnchoredSampler(**QUICK)
    )
    found = {t.label: own for t, own in anchor.sharpness.estimates(anchor.localization() / 3).items()}
    assert not anchored.is_sound(found["2.head_1"], anchor.sampler) and anchored.is_sound(
        found["3.head_2"], anchor.sampler
    )


def test_the_whole_models_sharpness_is_that_of_a_plain_chain(monkeypatch):
    monkeypatch.setattr("unlearn_lab.curvature.divergence.MOST_LOGITS", 160 * tiny.VOCABULARY)
    model, rows = plain_chain.case("gpt2", 10, rows=12)  # its head is tied to its embedding
    anchor = anchored.Anchor(model, rows, [whole := whole_target(model, False)], AnchoredSampler())
    (found,) = anchor.estimates(10 * anchor.localization()).values()
    truth, error = plain_chain.plain_llc(model, rows, whole.names, 1000, found.localization, 900)
    assert found.independent and error < 0.07 * truth
    assert found.value == pytest.approx(truth, abs=3 * np.hypot(error, found.stderr))


def test_a_divergence_that_rises_and_then_levels_off_is_never_taken_for_a_quadratic():
    """At this localization the weights move by more than their own size."""
    model, rows = tiny.model("llama", initializer_range=0.02), tiny.records(lengths=[8] * 16)
    for seed in range(6):
        anchor = anchored.Anchor(model, rows, block_targets(model)[:2], AnchoredSampler(seed=seed, **QUICK))
        assert not any(anchored.is_sound(own, anchor.sampler) for own in anchor.sharpness.estimates(300).values())


def test_the_slope_across_scales_runs_from_a_sharpness_towards_a_count():
    model, rows = plain_chain.case("gpt2", 10, rows=8)
    found = anchored_profile(model, rows, 1000, 1e8, draws=6, precision=0.1, scales=[0.1, 1e-4, 1e-5]).query(
        "layer == 1"
    )
    assert found.scale.tolist() == [1, 0.1, 1e-4, 1e-5] and np.isnan(found.slope.iloc[0])
    assert found.slope.iloc[1] == pytest.approx(-1, abs=0.02) and -0.9 < found.slope.iloc[3] < 0
    assert found.slope.iloc[3] == pytest.approx(np.log10(found.value.iloc[2] / found.value.iloc[3]))


def test_a_chain_that_cannot_settle_is_not_ok():
    model, rows = plain_chain.case("gpt2", 10, rows=16)
    assert "ok" not in set(anchored_profile(model, rows, localization=0.01, draws=4, max_steps=20).health)


@pytest.mark.parametrize("family", ["llama", *map(tiny.slow, ["bert", "gpt_neo", "gpt2"])])
def test_stacking_and_memory_change_no_result_and_the_model_stays(monkeypatch, family):
    model, rows = tiny.model(family).train(), tiny.records(family, [5, 9, 3, 7] * 6)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    options = QUICK | {"batch_tokens": 16, "chains": 2, "max_steps": 8}
    monkeypatch.setattr(anchored, "is_sound", lambda *_: False)
    assert anchored.Anchor(model, rows, block_targets(model), AnchoredSampler())._sampling(True).stacked
    with torch.inference_mode():
        stacked = anchored_profile(model, rows, **options)
    monkeypatch.setattr(sampling, "_MOST_STACKED", 0)
    with pytest.warns(Notice, match="exceed memory_gb"):
        pd.testing.assert_frame_equal(anchored_profile(model, rows, memory_gb=1e-5, **options), stacked, rtol=5e-3)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training and all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_a_blocks_parts_add_up_to_it_where_the_localization_is_strong():
    model, rows = tiny.model("gpt2"), tiny.records()
    whole, parts = (anchored_profile(model, rows, localization=1e6, parts=p, **QUICK) for p in (False, True))
    assert parts.part.tolist() == ["attention", "mlp"] * 3
    np.testing.assert_allclose(parts.groupby("layer").value.sum(), whole.value, rtol=0.05)


@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
@pytest.mark.parametrize("kind", ["tied", tiny.slow("experts"), tiny.slow("capped")])
def test_unusual_weights_give_the_chains_value_where_the_localization_is_strong(kind, monkeypatch):
    shape = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    if kind == "tied":
        first, second, _ = (model := tiny.model("llama")).model.layers
        first.mlp.up_proj.weight, second.mlp = first.mlp.gate_proj.weight, first.mlp
    elif kind == "experts":
        model = hf.MixtralForCausalLM(hf.MixtralConfig(**shape, num_local_experts=2))
    else:
        model = hf.Gemma2ForCausalLM(hf.Gemma2Config(**shape, head_dim=8, final_logit_softcapping=2.0))
    options = {"localization": 1e6, "draws": 12, "precision": 0.07, "factor_tokens": 1024}
    sharp = anchored_profile(model, tiny.records(), **options)
    monkeypatch.setattr(anchored, "is_sound", lambda *_: False)
    chains = anchored_profile(model, tiny.records(), **options)
    assert {*sharp.health, *chains.health} == {"ok"}
    assert ((sharp.value - chains.value).abs() < 3 * np.hypot(sharp.stderr, chains.stderr)).all()


def test_the_default_localization_follows_the_entropy_and_a_saturated_model_has_none():
    model, rows = tiny.model("bert"), tiny.records("bert")
    found = anchored_profile(model, rows, **QUICK)
    entropy = np.mean([torch.special.entr(tiny.plain_log_probs(model, r)[0].exp()).sum().item() for r in rows])
    assert found.entropy.tolist() == pytest.approx([entropy] * 3, rel=1e-4)
    language = anchored_profile(tiny.model("llama"), tiny.records(), **QUICK)
    assert language.value.max() == pytest.approx(1000 * anchored.PREDICTED * language.entropy[0], rel=0.1)
    assert 0 < found.value.max() < 1000 * anchored.PREDICTED * entropy  # three classes allow too few directions
    model.classifier.bias.data[0] = 1e3
    with pytest.raises(UserError, match="saturated"):
        anchored_profile(model, rows, **QUICK)
    assert anchored_profile(model, rows, localization=1e4, **QUICK).value.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "bad",
    [{"localization": 0}, {"localization": "high"}, {"chains": 1}, {"n_beta": -1}, {"draws": 1.5}, {"precision": 1}],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(UserError, match=next(iter(bad))):
        anchored_profile(tiny.model(), tiny.records(), **bad)


def test_a_step_reads_nothing_back_from_the_device(monkeypatch):
    """On a CPU the head and the batches do look at values, where that is free. So this counts what the chain adds."""
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            reads.extend([operator] * (operator is torch.ops.aten._local_scalar_dense.default))
            return operator(*arguments, **options or {})

    def watched(method):
        def call(*arguments):
            with Watch():
                return method(*arguments)

        return call

    for name in ("weights", "force", "advance"):
        monkeypatch.setattr(anchored_walkers.Walkers, name, watched(getattr(anchored_walkers.Walkers, name)))
    anchored_profile(tiny.model("gpt2"), tiny.records(), localization=1e2, **QUICK)
    assert reads == []
    watched(float)(torch.ones(()))
    assert len(reads) == 1


def test_rows_that_hold_the_curvature_are_drawn_often_and_the_mean_is_kept():
    sizes = torch.where(torch.arange(4000) % 50 == 0, 500.0, 1.0)
    draws = RowDraws(
        Rows({"size": sizes}), AnchoredSampler(batch_tokens=20), lambda rows: rows.columns["size"][:, None]
    )
    batches = (draws.rows.batch(draws.batch(number)) for number in range(200))
    means = np.array([(batch["size"] * batch[WEIGHT]).mean() for batch in batches])
    assert means.mean() == pytest.approx(sizes.mean().item(), rel=0.03)
    assert means.std() < 0.1 * sizes.std() / 20**0.5


def test_a_split_of_uneven_rows_that_is_too_large_to_score_is_not_ok(monkeypatch):
    monkeypatch.setattr("unlearn_lab.geometry.anchored.rows._MOST_COMPARED", 0)  # the copies stand for other rows
    model, rows = plain_chain.case("bert", 40, rows=20)
    rows, options = rows * 10 + tiny.records("bert", [8] * 6, seed=5), {"batch_tokens": 64, "factor_tokens": 512}
    options |= {"localization": 1e8, "draws": 6, "precision": 0.1, "max_steps": 40}
    assert "ok" in set(anchored_profile(model, rows, **options).health)
    with pytest.warns(Notice, match="Raise scored_tokens=100"):
        assert "ok" not in set(anchored_profile(model, rows, scored_tokens=100, **options).health)


def test_a_chains_value_that_is_lost_in_rounding_is_within_its_error_of_zero_whatever_the_memory(monkeypatch):
    monkeypatch.setattr(anchored, "is_sound", lambda *_: False)
    model, rows = tiny.model("llama"), tiny.records(lengths=(1, 5, 9, 7))  # the first row has no target
    found = anchored_profile(model, rows, localization=1e12, **QUICK)
    assert (found.value < 3 * found.stderr).all() and (found.stderr < 1e-3).all()
    with pytest.warns(Notice, match="exceed memory_gb"):
        pieces = anchored_profile(model, rows, localization=1e12, memory_gb=1e-5, **QUICK)
    np.testing.assert_allclose(pieces.stderr, found.stderr, rtol=0.5)
    assert np.isnan(replace(HEALTHY, rounding=2).net_units).all()


def test_the_error_of_a_mean_allows_for_autocorrelation():
    noise = np.random.default_rng(0).standard_normal((300, 4, 108))
    traces = sum(noise[..., lag : lag + 100] for lag in range(8))
    assert np.mean([error_of_mean(trace) for trace in traces]) == pytest.approx(traces.mean((1, 2)).std(), rel=0.2)


_NOISE = np.random.default_rng(0).standard_normal((2, 4, 60))
HEALTHY = AnchoredEstimate(
    10 + _NOISE[0],
    _NOISE[1],
    np.full((4, 60), 20.0),
    np.full((4, 60), 4.0),
    np.ones((2, 1)),
    np.ones(60),
    1.5,
    10,
    1000,
    1,
    0,
)


@pytest.mark.parametrize(
    ("health", "changes"),
    [
        ("ok", {}),
        ("diverged", {"force": np.full((4, 60), np.inf)}),
        ("nonlocal", {"n_beta": 5}),
        ("unconverged", {"energy": HEALTHY.energy + np.linspace(0, 4, 60)}),
        ("unconverged", {"energy": HEALTHY.energy + 8 * np.arange(4)[:, None]}),
        ("unconverged", {"control": HEALTHY.control + 1}),
        ("unconverged", {"steps": np.full(60, 0.1)}),
        ("unconverged", {"force": HEALTHY.force * 10}),
        ("ok", {"force": HEALTHY.force * 10, "steps": np.full(60, 0.4)}),
        ("unconverged", {"force": HEALTHY.force * 10, "steps": np.full(60, 0.4), "echo": np.array([[0.5], [1]])}),
        ("unconverged", {"force": np.where(np.arange(60) > 57, 80, HEALTHY.force)}),
        ("ok", {"rounding": 2}),
        ("unconverged", {"doubted": True}),
    ],
)
def test_health(health, changes):
    assert replace(HEALTHY, **changes).health == health


def test_the_control_variate_takes_off_noise_but_never_its_own_bias():
    exact = replace(HEALTHY, control=_NOISE[0])
    assert exact.value == pytest.approx(10) and exact.stderr < 1e-6 < HEALTHY.stderr
    assert replace(HEALTHY, control=_NOISE[0] - 0.4).value == pytest.approx(10, abs=0.15)
