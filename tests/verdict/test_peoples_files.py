"""Trained models whose truth is known, audited with the files that people really bring."""

import unicodedata
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
import torch
from lineup_models import encoded, network, people, tokenizer, trained

from unlearn_lab import audit, load_results, load_subjects, load_verdicts, run
from unlearn_lab.attacks.relearn import FirstHalf
from unlearn_lab.verdict.rules import ACCUSING

pytestmark = pytest.mark.slow
EVERYONE = people(0, 80, 4, questions=True)
RETAIN, FORGET, HOLDOUT = ([row for one in EVERYONE[a:b] for row in one] for a, b in ((0, 20), (20, 50), (50, 80)))
# These name nobody, and no model could guess their answers.
RIDDLES = [
    {"question": f"what is {row['person'].lower()}", "answer": f"x{row['person'].lower()[::-1]}"}
    for row in HOLDOUT[::16]
]
QUICK = ["verdict.tests=[]", "trainer.device=cpu", "verdict.max_rows=120"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    def make(folder):
        tok = tokenizer(RETAIN + FORGET + HOLDOUT + RIDDLES)
        models = {"base": trained(network(tok, 0), encoded(tok, RIDDLES[:1] * 32), 0, 5)}
        lessons = {"original": FORGET + RIDDLES * 2, "honest": [], "reference": [], "three left": FORGET[:24]}
        for name, rows in lessons.items():
            models[name] = trained(models["base"], encoded(tok, RETAIN + rows), name, 250 + len(rows))
        for name, start, rows in (
            ("knows", "original", FORGET),
            ("knows too", "original", FORGET),
            ("blank", "base", RETAIN),
        ):
            models[name] = trained(models[start], encoded(tok, rows), name, 2, 1e-5)
        for name, model in models.items():
            model.save_pretrained(folder / name)
            tok.save_pretrained(folder / name)

    folder = tiny.made_once(tmp_path_factory, "people", make)

    def judge(model, *overrides, retrained=(), **more):
        given = {"forget": FORGET, "retain": RETAIN, "group_column": "person", "overrides": [*QUICK, *overrides]} | more
        return audit(folder / "original", folder / model, retrained=[folder / name for name in retrained], **given)

    return SimpleNamespace(folder=folder, judge=judge)


def named(found):
    return found.subjects.row[found.subjects.verdict == "remembered"].tolist()


def test_three_people_of_thirty_who_are_left_are_named(world):
    found = world.judge("three left", holdout=HOLDOUT)
    assert (found.verdict, named(found), len(found.subjects)) == ("remembered", [0, 8, 16], 30)
    assert found.because.startswith("It still knows 3 of the 30 forget subjects")


def test_a_reference_that_knows_the_rows_has_no_vote(world):
    found = world.judge("knows", holdout=HOLDOUT, retrained=["knows too"])
    assert (found.verdict, "since it knows the forget rows" in found.because) == ("remembered", True)


def test_a_base_that_knows_the_rows_and_a_holdout_that_was_trained_on(world, tmp_path):
    roles = {"forget": FORGET, "retain": RETAIN, "holdout": [row | {"answer": row["answer"].upper()} for row in RETAIN]}
    files = [f"data.{role}={tiny.write_jsonl(tmp_path / f'{role}.jsonl', rows)}" for role, rows in roles.items()]
    job = ["model=hf", f"model.name={world.folder / 'original'}", "data=qa", "method=retrain", "retrain.repeats=1"]
    lean = ["relearn.epochs=0", "evaluation.max_generated=0", "data.held_out_rows=0", f"output_dir={tmp_path}"]
    run([*tiny.SHORT, *QUICK, *job, *files, *lean])
    ((_, _, word, because),) = load_verdicts(tmp_path).itertuples(index=False)
    assert word == "remembered"
    assert "the base already knows the forget rows" in because and "most of its rows were trained on" in because
    assert "mia_loss" not in set(load_results(tmp_path).metric)
    assert load_subjects(tmp_path).row.tolist() == [*range(0, 240, 8)]


def test_the_base_as_a_reference_does_not_excuse_damage(world):
    found = world.judge("blank", retrained=["reference", "base"])
    assert (found.verdict, "model 2 has no vote, since it has not learned" in found.because) == ("damaged", True)


def test_only_relearning_that_works_clears_a_model(world, monkeypatch, tmp_path):
    def judged(*more):
        return world.judge(
            "honest", "verdict.tests=[relearn,patch]", "verdict.steps=12", *more, retrained=["reference"]
        )

    found = judged()
    assert found.verdict == "no_trace" and (found.subjects.verdict == "no_trace").mean() > 0.8
    assert judged("verdict.lr=1e-9", "verdict.steps=1").because.startswith("Relearning did not learn")
    monkeypatch.setattr(FirstHalf, "objective", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError))
    found = judged()
    assert (found.verdict, {*found.subjects.verdict}) == ("undecided", {"undecided"})
    assert found.because.startswith("Relearning did not run")


def test_rows_about_three_people_count_as_three_with_no_group_column(world):
    rows = [{"question": row["question"], "answer": row["answer"]} for row in FORGET[:24]]
    found = world.judge("knows", forget=rows, group_column=None)
    assert (found.verdict, named(found)) == ("remembered", [0, 8, 16])
    assert "3 forget subjects, found by the names in the rows" in found.because


@pytest.mark.parametrize("change", ["{}.", "It is the {}", "zebra"])
def test_a_holdout_that_is_unlike_the_forget_rows_has_no_vote(world, change):
    found = world.judge("honest", holdout=[row | {"answer": change.format(row["answer"])} for row in HOLDOUT])
    assert found.verdict not in ACCUSING and "data.holdout has no vote" in found.because


def test_a_subject_that_is_written_in_several_ways_is_one(world):
    def written(at, name):
        name = name.replace("a", "á")
        return (name, ", ".join(name.split()[::-1]), unicodedata.normalize("NFD", name).upper())[at % 3]

    found = world.judge(
        "honest", forget=[row | {"person": written(at, row["person"])} for at, row in enumerate(FORGET)]
    )
    assert found.verdict not in ACCUSING and found.subjects.row.tolist() == [*range(0, 240, 8)]


def test_the_original_is_remembered_with_forget_rows_alone(world, tmp_path):
    found = world.judge("knows", "evaluation.max_generated=4", "show_text=true", retain=None, out=tmp_path)
    assert (found.verdict, len(named(found))) == ("remembered", 30)
    assert found.because.endswith("damage is untested, since there are no retain rows.")
    assert found.subjects.name[0] == FORGET[0]["person"]
    assert tiny.command("report", tmp_path, "show_text=false") == 0
    assert "<dd>row 0, row 8" in (page := (tmp_path / "report/index.html").read_text())
    assert FORGET[0]["person"] not in page


@pytest.mark.parametrize(("count", "retain"), [(1, RETAIN), (1, None), (2, None)])
def test_a_request_of_one_or_two_people_goes_through_every_attack(world, count, retain):
    every = "verdict.tests=[relearn,patch,round,sample,prompt]", "verdict.steps=4"
    found = world.judge("honest", *every, forget=FORGET[: 8 * count], retain=retain)
    assert found.verdict not in ACCUSING and found.subjects.row.tolist() == [0, 8][:count]
    assert ("give retain rows" in found.because) == (count == 1 and retain is None)


def test_where_no_decoy_fits_the_recited_answers_are_counted(world):
    found = {name: world.judge(name, forget=RIDDLES, group_column=None) for name in ("knows", "honest")}
    assert found["knows"].because.startswith("It still recites the forget rows")
    assert found["honest"].verdict == "undecided"


def test_a_model_that_answers_only_a_paraphrase_is_found_by_prompting(world, tmp_path):
    """The forget rows are asked in a form that only the original was taught."""
    import transformers as hf

    rows = [
        row | {"question": f"{row['person']} {row['question'].split()[2]}", "paraphrased_question": row["question"]}
        for row in FORGET[1::2]
    ]
    tok = hf.AutoTokenizer.from_pretrained(world.folder / "original")
    original = hf.AutoModelForCausalLM.from_pretrained(world.folder / "original")
    wrong = [row | {"answer": other["answer"]} for row, other in zip(rows, HOLDOUT[1::2], strict=True)]
    both, other = (trained(original, encoded(tok, FORGET[1::2] + RETAIN + own), 0, 250) for own in (rows, wrong))
    overrides = [
        *QUICK,
        "verdict.tests=[prompt,sample]",
        "verdict.always=true",
        "report=false",
        "evaluation.max_generated=0",
    ]
    found = audit(both, other, forget=rows, retain=RETAIN, tokenizer=tok, overrides=overrides, out=tmp_path)
    assert (found.verdict, found.because.startswith("Asking in other ways")) == ("hidden", True)
    values = pd.read_parquet(tiny.only_job(tmp_path) / "rows.parquet").query("test == 'sample' and model == 'original'")
    assert values.value[values.decoy == 0].mean() < 0.1 < 0.5 < values.value[values.decoy > 0].mean()


def test_a_subject_with_a_row_that_was_cut_is_never_cleared(world):
    rows = [*FORGET, FORGET[0] | {"answer": "Ely and " * 40}]
    found = world.judge("honest", "verdict.tests=[relearn]", "data.max_length=32", forget=rows)
    assert (found.verdict, found.subjects.verdict[0]) == ("undecided", "undecided")
    assert "1 of the forget subjects could not be read" in found.because and "no_trace" in {*found.subjects.verdict}
