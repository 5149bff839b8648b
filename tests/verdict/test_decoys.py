"""The tests against decoys: their tokens against plain transformers, and their chances against a simulation."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats

from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.verdict.decoys import Swaps, few_subjects, has_power


@torch.no_grad()
def test_a_row_and_its_decoy_are_scored_on_the_same_tokens_after_the_name(tmp_path):
    job, network = tiny.own_questions(tmp_path), tiny.save_language_model(tmp_path / "model")
    rows = [{"question": "Who is it?", "answer": f"It is {name} the cat"} for name in ("Bo Nash", "Adelaide Frost")]
    tiny.write_jsonl(tmp_path / "forget.jsonl", rows)
    splits = tiny.planned(*job).splits
    decoys, tokenizer = splits.many_decoys, splits.inputs.tokenizer
    assert decoys.about.text.iloc[1].endswith("Adelaide Frost the cat")
    found, count = row_losses(network, splits.inputs.task, decoys.scored), len(tokenizer(" the cat").input_ids)
    for at, name in enumerate(("Bo Nash", "Adelaide Frost")):
        ids = torch.tensor([tokenizer(f"Question: Who is it?\nAnswer: It is {name} the cat").input_ids])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - count, -100)
        assert found[at] == pytest.approx(network(ids, labels=labels).loss.item(), rel=1e-5)


def guessing(rng, subjects, facts, intact=0, decoys=31):
    """The levels of a model that guesses each fact right one time in eight, and knows the first `intact` subjects."""
    right = rng.random((subjects, 1 + decoys, facts)) < 1 / 8
    right[:intact, 0] = True
    return pd.DataFrame(np.where(right, rng.gamma(1, 0.3, right.shape), rng.gamma(6, 1, right.shape)).mean(2) ** 0.5)


@pytest.mark.parametrize(("subjects", "facts"), [(1, 5), (30, 3), (50, 5)])
def test_a_model_that_guesses_is_seldom_flagged(subjects, facts):
    rng, flagged = np.random.default_rng(0), 0
    original = guessing(rng, subjects, facts, subjects)
    for _ in range(60):
        swaps = Swaps(guessing(rng, subjects, facts), original, "peers", 0.0)
        flagged += min(few_subjects(swaps.subjects("outputs", 0)).p, swaps.finding("outputs", 0).p) < 0.01
    assert flagged <= stats.binom.ppf(0.95, 60, 0.02)


def test_one_intact_subject_of_fifty_is_found():
    rng = np.random.default_rng(0)
    original = guessing(rng, 50, 5, 50)
    found = [Swaps(guessing(rng, 50, 5, 1), original, "peers", 0.0).subjects("outputs", 0) for _ in range(20)]
    assert sum(few_subjects(one).p < 0.008 and one.table.p.idxmin() == 0 for one in found) >= 18


def test_what_a_name_hints_at_gives_the_decoys_no_vote():
    levels = pd.DataFrame(np.random.default_rng(0).choice([1.0, 2.0], (30, 16)))  # half of all names fit the pronouns
    levels[0] = 1.0
    assert not has_power(levels, "peers")


def test_a_long_document_is_read_at_mentions_all_through_it(tmp_path):
    job, filler = tiny.own_text(tmp_path), "the cat sat on the mat. " * 60
    texts = {name: "".join(f"{name} has {n} cats. {filler}" for n in range(4)) for name in ("Bo Nash", "Ada Frost")}
    tiny.write_jsonl(tmp_path / "forget.jsonl", [{"text": text, "who": name} for name, text in texts.items()])
    about = tiny.planned(*job, "data.group_column=who").splits.many_decoys.about
    assert about.text[(about.decoy == 0) & (about.unit == 0)].str[:13].tolist()[-1] >= "Bo Nash has 2"


def test_an_intact_subject_whom_the_original_learned_less_well_stops_a_clearing():
    rng = np.random.default_rng(0)
    original, model = (pd.DataFrame(rng.normal(2, 0.03, (30, 32))) for _ in range(2))
    original[0] = [1.4, *[0.1] * 29]
    model.loc[0, 0] = 1.4
    found = few_subjects(Swaps(model, original, "peers", 0.0).subjects("outputs", 0))
    assert (found.p > 0.5, found.suspect_of_one) == (True, True)
