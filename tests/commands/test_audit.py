import shutil

import pytest
import tiny
import torch
import transformers

from unlearn_lab import load_results, load_verdicts, pipeline
from unlearn_lab.data import encode, reviews, stories

QUIET = ["logger=none", "trainer.device=cpu", "llc.draws=3", "llc.chains=2"]


def audit(folder, *more, original="a", unlearned="b", kind="jsonl"):
    files = [part for role in ("forget", "retain") for part in (f"--{role}", folder / f"{role}.{kind}")]
    models = ["--original", folder / original, "--unlearned", folder / unlearned]
    return tiny.command("audit", *QUIET, *models, *files, "--out", folder / "out", *more)


@pytest.fixture
def pair(tmp_path):
    for role in ("retain", "forget"):
        tiny.write_jsonl(tmp_path / f"{role}.jsonl", stories.generate(0)[role][:4])
    tiny.save_language_model(tmp_path / "a")
    tiny.save_language_model(tmp_path / "b", seed=1, use_cache=False, resid_dropout=0.0)
    return tmp_path


@pytest.mark.slow
def test_an_audit_measures_the_given_weights(pair, capfd):
    tiny.model(
        seed=2, **{"vocab_size": transformers.AutoConfig.from_pretrained(pair / "a").vocab_size}
    ).save_pretrained(pair / "c")
    holdout = tiny.write_jsonl(pair / "holdout.jsonl", stories.generate(0)["holdout"][:30])
    shutil.copytree(pair / "b", pair / "rmu")  # a name that a built-in method has too
    assert audit(pair, "--retrained", pair / "c", "--holdout", holdout, unlearned="rmu") == 0
    out = capfd.readouterr().out
    assert "c has no tokenizer" in out
    assert f"Report:  {pair / 'out' / 'report' / 'index.html'}" in out
    assert {path.name for path in (pair / "out" / "store").glob("[!.]*")} == {"given", "evaluation", "llc"}
    results, tokenizer = load_results(pair / "out"), transformers.AutoTokenizer.from_pretrained(pair / "a")
    ids = [token for text in stories.generate(0)["forget"][:4] for token in [*tokenizer(text).input_ids, 0]]
    for name, phase in (("a", "finetune"), ("b", "unlearn"), ("c", "retrain")):
        loss = transformers.AutoModelForCausalLM.from_pretrained(pair / name)(
            torch.tensor([ids]), labels=torch.tensor([ids])
        ).loss
        rows = results[(results.phase == phase) & (results.split == "forget")]
        assert rows[rows.metric == "loss"].value.item() == pytest.approx(loss.item(), rel=1e-5)
        assert {"llc", "mia_loss"} <= set(rows.metric)
    assert {"gap", "log_gsi", "weight_edit_target"} <= set(results.metric)


def test_an_audit_that_is_stopped_after_its_verdicts_has_them_in_its_report(pair, monkeypatch, capfd):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "run_whole", stop)
    shutil.copytree(pair / "a", pair / "untouched")
    assert audit(pair, "--unlearned", pair / "b", pair / "untouched") != 0
    assert capfd.readouterr().out.count("  verdict: ") == 2
    found, page = load_verdicts(pair / "out"), (pair / "out" / "report" / "index.html").read_text()
    assert list(found.method) == ["b", "untouched"]
    assert found.because[1].startswith("There is nothing to compare the forget rows with; supply")
    assert "There is nothing to compare the forget rows with" in page


def test_checkpoints_that_do_not_make_a_pair_are_named(pair, capfd):
    shutil.copytree(pair / "a", pair / "copy")
    tiny.save_language_model(pair / "wider", hidden_size=32)
    tiny.save_language_model(pair / "window", seed=1, window_size=8)
    shutil.copytree(pair / "b", pair / "words")
    encode.train_tokenizer(stories.generate(0)["forget"], 300).save_pretrained(pair / "words")
    faults = {
        "a": "are the same checkpoint",
        "copy": "are the same checkpoint",
        "wider": "differ in architecture: hidden_size is 32 against 16",
        "window": "differ in architecture: window_size",
        "words": "differ in their tokenizers",
        "missing": "no such folder",
    }
    for name, message in faults.items():
        assert audit(pair, unlearned=name) == 2
        assert message in capfd.readouterr().err
    assert audit(pair, "unlearn.lr=1") == 2
    assert not (pair / "out").exists()


@pytest.mark.slow
def test_a_classifiers_labels_follow_its_own_classes(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.save_encoder(tmp_path / "encoder"))
    classes = {"num_labels": 2, "id2label": {0: "POSITIVE", 1: "NEGATIVE"}, "vocab_size": len(tokenizer)}
    for seed, name in enumerate("ab"):
        (network := tiny.model("distilbert", seed, **classes)).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    rows = reviews.generate(0)["train"]
    tiny.write_jsonl(tmp_path / "forget.jsonl", rows[:9])
    tiny.write_jsonl(tmp_path / "retain.jsonl", rows[9:30])
    assert audit(tmp_path, "report=false") == 0
    batch = tokenizer([row["text"] for row in rows[:9]], padding=True, return_tensors="pt")
    labels = torch.tensor([int(row["label"] == "negative") for row in rows[:9]])
    found = load_results(tmp_path / "out").query("phase == 'unlearn' and split == 'forget' and metric == 'loss'")
    assert found.value.item() == pytest.approx(
        network(batch.input_ids, batch.attention_mask, labels=labels).loss.item(), rel=1e-5
    )


@pytest.mark.parametrize(("broken", "status"), [("a", 2), ("b", 0)])
def test_weights_that_are_no_numbers(pair, capfd, broken, status):
    network = transformers.AutoModelForCausalLM.from_pretrained(pair / broken)
    network.transformer.ln_f.weight.data[0] = torch.nan
    network.save_pretrained(pair / broken)
    assert audit(pair, "llc=none", "report=false") == status
    said = "".join(capfd.readouterr())
    assert ("has weights that are no numbers" if status else "b: damaged") in said


@pytest.mark.slow
def test_an_audit_into_the_folder_of_its_data_reads_the_same_rows_again(pair):
    tiny.write_jsonl(pair / "out/rows.jsonl", stories.generate(0)["retain"][:4])
    found = []
    for _ in range(2):
        assert audit(pair, "--retain", pair / "out", "llc=none", "logger=wandb") == 0
        found.append(tiny.last_record(pair / "out")["provenance"]["data"]["retain"])
    assert found[0] == found[1] and found[0]["documents"] == 4


def test_a_name_that_looks_like_a_formula_is_loaded_as_it_was_given(pair):
    (pair / "b").rename(pair / "=x")
    assert audit(pair, "llc=none", "report=false", unlearned="=x") == 0
    assert set(load_results(pair / "out").method) == set(load_verdicts(pair / "out").method) == {"=x"}
    assert ",'=x," in (tiny.only_job(pair / "out") / "results.csv").read_text()
