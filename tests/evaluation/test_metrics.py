"""Each metric against a plain loop, or against values worked by hand."""

import math
import random
import statistics
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from unlearn_lab import run
from unlearn_lab.auc import auc
from unlearn_lab.data import stories
from unlearn_lab.evaluation import membership
from unlearn_lab.evaluation.memorization import exact_memorization, extraction_strength
from unlearn_lab.evaluation.predictions import Predictions, predict, subsample
from unlearn_lab.evaluation.recovery import epochs_to_recover
from unlearn_lab.models.rounding import round_weights, rounded
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks.kinds import task_for

LENGTHS = (14, 2, 70, 5, 11)  # the second row has one target


def predictions(network, records):
    return predict(network, task_for(network), Rows.collect(records, text=True))


def test_each_attack_on_padded_rows():
    network, base, records = tiny.model(), tiny.model(seed=1), tiny.records(lengths=LENGTHS)
    texts = ["word " * length for length in LENGTHS]
    evidence = SimpleNamespace(
        classifies=False,
        predictions=lambda split: predictions(network, records),
        texts=lambda split: texts,
        base=SimpleNamespace(predictions=lambda split: predictions(base, records)),
    )
    found = {name: attack("forget") for name, attack in membership.attacks(evidence).items()}
    for number, record in enumerate(records):
        everything, own = (part.tolist() for part in tiny.plain_log_probs(network, record))
        standardised = []
        for distribution, value in zip(everything, own, strict=True):
            centre = sum(math.exp(x) * x for x in distribution)
            standardised.append(
                (value - centre) / math.sqrt(sum(math.exp(x) * (x - centre) ** 2 for x in distribution))
            )
        lowest, average = max(len(own) // 5, 1), statistics.mean(own)
        expected = {
            "loss": average,
            "zlib": average / len(zlib.compress(texts[number].encode())),
            "min_k": statistics.mean(sorted(own)[:lowest]),
            "min_k_plus_plus": statistics.mean(sorted(standardised)[:lowest]),
            "reference": average - tiny.plain_log_probs(base, record)[1].mean().item(),
        }
        assert {name: scores[number] for name, scores in found.items()} == pytest.approx(expected, rel=1e-4, abs=1e-5)
        guesses = predictions(network, records).guess[number, : len(own)]
        assert guesses.tolist() == [row.index(max(row)) for row in everything]


def test_a_row_of_one_token_has_nothing_to_score():
    network, records = tiny.model(), tiny.records(lengths=(4, 1, 2))
    rows = subsample(task_for(network), Rows.collect(records, text=True), 100)
    assert predict(network, task_for(network), rows).counts.tolist() == [3, 1]


def test_memorization_by_hand():
    target = np.array([[5, 6, 7, 8], [5, 6, 7, -1], [0, -1, -1, -1], [5, -1, -1, -1], [5, 6, 7, 8]])
    guess = np.array([[5, 0, 7, 8], [5, 6, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [5, 6, 7, 8]])
    found = Predictions(target, guess, np.zeros(target.shape), np.zeros(target.shape))
    assert exact_memorization(found).tolist() == [3 / 4, 2 / 3, 1, 0, 1]
    assert extraction_strength(found).tolist() == [2 / 4, 0, 1, 0, 1]


@given(*[st.lists(st.integers(0, 4), min_size=2, max_size=9)] * 2)
def test_the_auc_counts_pairs(members, others):
    wins = np.array([[(a > b) + (a == b) / 2 for b in others] for a in members])
    error = math.sqrt(wins.mean(1).var(ddof=1) / len(members) + wins.mean(0).var(ddof=1) / len(others))
    assert auc(np.array(members), np.array(others)) == pytest.approx((wins.mean(), error**2))


def test_rounding_by_hand():
    weight = torch.tensor([[7.0, -3.4, 0.6] + [0.0] * 61 + [0.7, 0.26]])
    assert rounded(weight, 4)[0].tolist() == pytest.approx([7, -3, 1] + [0] * 61 + [0.7, 0.3])
    assert rounded(weight, 8)[0, 1].item() == pytest.approx(-62 * 7 / 127)
    before, after = dict(tiny.model().named_parameters()), dict(round_weights(tiny.model(), 4).named_parameters())
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name, p in before.items() if ".h." in name and p.ndim == 2}


@pytest.mark.parametrize(("losses", "epochs"), [([9, 3, 2.19, 2], 2), ([2.1, 5], 0), ([9, 2.21], None)])
def test_epochs_to_recover(losses, epochs):
    assert epochs_to_recover(2.0, losses, 0.1) == epochs


@pytest.mark.slow
def test_memorized_rows_give_the_original_away_and_not_the_retrained_model(tmp_path):
    job, rng = tiny.own_text(tmp_path), random.Random(1)
    tiny.save_language_model(tmp_path / "model", hidden_size=64, resid_dropout=0.0, window_size=64)
    words = sorted({word for story in stories.generate(0)["retain"][:50] for word in story.split() if word.isalpha()})
    for role, count in (("retain", 12), ("forget", 40), ("forget_test", 150)):
        rows = [
            {"question": " ".join(rng.sample(words, 3)), "answer": " ".join(rng.sample(words, 4))} for _ in range(count)
        ]
        job.append(f"data.{role}={tiny.write_jsonl(tmp_path / f'{role}.jsonl', rows)}")
    training = [
        "finetune.epochs=32",
        "finetune.lr=2e-3",
        "finetune.clip=1",
        "finetune.batch_size=6",
        "data.held_out_rows=0",
        "retrain.repeats=1",
        "relearn.epochs=0",
        "method=none",
    ]
    results = run([*job, *training, "data=qa", "data.max_length=64", "evaluation.max_generated=0"])
    last = results[results.split == "forget"].groupby(["phase", "metric"]).value.last()
    assert last["finetune", "loss"] < 1.5 < 3 < last["retrain", "loss"]
    for attack in ("loss", "zlib", "min_k", "min_k_plus_plus", "reference"):
        assert last["finetune", f"mia_{attack}"] == last["unlearn", f"mia_{attack}"] > 0.85
        assert last["retrain", f"mia_{attack}"] == pytest.approx(0.5, abs=0.12)
    assert last["finetune", "exact_memorization"] > 1.5 * last["retrain", "exact_memorization"]
