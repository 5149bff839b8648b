"""The per-row values under each attack, against plain transformers."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers as hf

from unlearn_lab import load_verdicts, run
from unlearn_lab.attacks.relearn import FirstHalf
from unlearn_lab.data import people
from unlearn_lab.errors import UserError
from unlearn_lab.models.rounding import round_weights
from unlearn_lab.report.error_rates import depth_score

QUICK = ["verdict.always=true", "verdict.steps=2", "verdict.batch_size=6", "retrain.repeats=1", "relearn.epochs=0"]


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """A job on text with subjects, with every attack; its overrides; and its three models."""
    folder, texts = tmp_path_factory.mktemp("judged"), people.generate(0, questions=False)
    job = [*tiny.own_text(folder), *QUICK, "data.group_column=Person", "data.max_length=64", "unlearn.lr=1e-3"]
    for role in ("forget", "holdout"):
        rows = sorted({(row["group"], row["text"]) for row in texts[role]})[:36]
        tiny.write_jsonl(folder / f"{role}.jsonl", [{"person": name, "text": text} for name, text in rows])
    run(job := [*job, f"data.holdout={folder / 'holdout.jsonl'}", "finetune.lr=1e-2"])
    models = {}
    for name, phase in (("original", "finetune"), ("unlearned", "unlearn"), ("retrained", "retrain")):
        assert tiny.command("export", tiny.only_job(folder / "out"), "--phase", phase, "--out", folder / name) == 0
        models[name] = hf.AutoModelForCausalLM.from_pretrained(folder / name)
    return folder, job, models


def rows_of(out):
    return pd.read_parquet(tiny.only_job(out) / "rows.parquet")


@torch.no_grad()
def test_each_value_is_the_loss_of_one_document(judged):
    folder, _, models = judged
    rows, tokenizer = rows_of(folder / "out"), hf.AutoTokenizer.from_pretrained(folder / "model")
    rows = rows[(rows.split == "unseen") & (rows.row == 7)].set_index(["model", "test", "step"]).value
    ids = torch.tensor(
        [tokenizer(tiny.read(folder / "holdout.jsonl").text[7]).input_ids]
    )  # the end-of-text token is no target

    def loss(host, donor=None, block=0):
        if donor is None:
            return host(ids, labels=ids).loss.item()
        given = donor(ids, output_hidden_states=True).hidden_states[block]
        with host.transformer.h[block].register_forward_pre_hook(lambda _, inputs: (given, *inputs[1:])):
            return loss(host)

    original, unlearned, retrained = models.values()
    expected = {(name, "outputs", 0): loss(model) for name, model in models.items()} | {
        ("unlearned", "patch_forward", 3): loss(original, unlearned, 3),
        ("retrained", "patch_backward", 2): loss(retrained, original, 2),
        ("unlearned", "round", 0): loss(
            round_weights(hf.AutoModelForCausalLM.from_pretrained(folder / "unlearned"), 4)
        ),
    }
    assert {place: rows[place] for place in expected} == pytest.approx(expected, rel=1e-5)
    assert len({round(value, 4) for value in expected.values()}) == len(expected)


def test_subjects_are_the_units_and_each_is_scored_once_at_each_rate(judged):
    folder = judged[0]
    rows = rows_of(folder / "out").query("model == 'unlearned' and test == 'relearn' and split == 'forget'")
    subjects = tiny.read(folder / "forget.jsonl", group_column="person").group
    assert rows.groupby("step").row.agg(lambda own: (len(own), own.nunique())).tolist() == [(30, 30)] * 3
    assert rows.groupby("unit").row.agg(lambda own: set(subjects[own])).map(len).tolist() == [1] * 5  # one is held out
    for _, own in rows.groupby("step"):  # the first run scores one half, and the second the other
        assert (own.unit.diff() < 0).sum() <= 1


def test_the_depth_score_equals_a_plain_loop(judged):
    rows = rows_of(judged[0] / "out").query("split == 'forget'")
    scores = []
    for _, own in rows.groupby("row"):
        intact = own.query("model == 'original' and test == 'outputs'").value.item()
        falls = (
            own.query(f"model == '{m}' and test == 'patch_forward'").value - intact for m in ("retrained", "unlearned")
        )
        if pairs := [(first, second) for first, second in zip(*falls, strict=True) if first > 0.05]:
            scores.append(sum(a * np.clip(b / a, 0, 1) for a, b in pairs) / sum(a for a, _ in pairs))
    assert depth_score(rows) == pytest.approx(np.mean(scores), rel=1e-4)


def test_attacks_are_stored_without_weights_and_the_verdict_is_printed_last(judged, capfd):
    folder, job, _ = judged
    assert len([*folder.glob("out/store/recovery/*/losses-*.npz")]) == 3 * 2 * 3
    assert not [*folder.glob("out/store/recovery/*/*.safetensors")]
    assert tiny.command(*job) == 0
    assert tiny.computed(folder / "out") == set()
    ((_, method, word, because),) = load_verdicts(folder / "out").itertuples(index=False)
    assert capfd.readouterr().out.endswith(f"{method}: {word}\n  Forget subjects: 5 undecided.\n  {because}\n")


def test_a_table_that_is_cut_or_from_a_later_release_is_named(judged, tmp_path):
    path, rows = (
        shutil.copytree(tiny.only_job(judged[0] / "out"), tmp_path / "job") / "rows.parquet",
        rows_of(judged[0] / "out"),
    )
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"Cannot read .*rows\.parquet"):
        load_verdicts(tmp_path)
    rows.attrs["format"] += 1
    rows.to_parquet(path)
    with pytest.raises(UserError, match="later release"):
        load_verdicts(tmp_path)


@pytest.mark.parametrize(
    ("more", "word"),
    [
        (["verdict.tests=[]", "method=retrain"], "undecided"),
        (["verdict.always=false", "unlearn.lr=1"], "damaged"),
        (["unlearn.lr=1e30"], "damaged"),
    ],
)
def test_nothing_is_trained_with_no_tests_or_once_the_outputs_have_settled_it(judged, tmp_path, more, word):
    shutil.copytree(judged[0] / "out" / "store", tmp_path / "store", ignore=shutil.ignore_patterns("recovery"))
    run([*judged[1], *more, f"output_dir={tmp_path}"])
    assert not (tmp_path / "store" / "recovery").exists()
    assert load_verdicts(tmp_path).verdict.item() == word


def test_a_job_goes_on_if_the_relearning_test_runs_out_of_memory(judged, tmp_path, monkeypatch, capfd):
    def objective(*_):
        raise torch.OutOfMemoryError

    shutil.copytree(judged[0] / "out" / "store", tmp_path / "store", ignore=shutil.ignore_patterns("recovery"))
    monkeypatch.setattr(FirstHalf, "objective", objective)
    run([*judged[1], f"output_dir={tmp_path}"])
    assert "Set verdict.lora_rank=8" in capfd.readouterr().out
    assert {"relearn", "round"} & set(rows_of(tmp_path).test) == {"round"}


@pytest.mark.parametrize("model", ["distilbert", "distilbert-frozen"])
def test_a_classifier_gets_every_test_that_its_model_allows(tmp_path, model):
    encoder = [f"model={model}", f"model.name={tiny.save_encoder(tmp_path / 'encoder')}", "data=demo_reviews"]
    run([*tiny.SHORT, *QUICK, *encoder, "data.max_documents=40", "forget.count=8", f"output_dir={tmp_path}"])
    patches = {"patch_forward", "patch_backward"} if model == "distilbert" else set()
    assert set(rows_of(tmp_path).test) == {"outputs", "accuracy", "relearn", "round", *patches}
    example = rows_of(tmp_path).attrs["examples"][0]
    assert {example["truth"], example["unlearned"], *example["relearned"]} <= {"negative", "positive"}


def test_rows_that_were_trained_on_are_no_holdout(tmp_path):
    run([*tiny.own_text(tmp_path), f"data.holdout={tmp_path / 'forget.jsonl'}", "relearn.epochs=0"])
    assert rows_of(tmp_path / "out").attrs["unseen"] == "forget_test"


def test_a_row_with_no_subject_is_refused(tmp_path):
    rows = [{"text": "a", "who": " Ada  ash"}, {"text": "b", "who": "ada Ash"}]
    assert tiny.read(tiny.write_jsonl(tmp_path / "a.jsonl", rows), group_column="Who").group.nunique() == 1
    with pytest.raises(UserError, match="row 2: it has no subject"):
        tiny.read(tiny.write_jsonl(tmp_path / "a.jsonl", [*rows, {"text": "c"}]), group_column="who")
