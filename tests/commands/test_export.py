import json
import signal

import pytest
import tiny
import torch
import transformers
from huggingface_hub import ModelCard

from unlearn_lab import load_verdicts, run
from unlearn_lab.data import reviews, stories


def recorded(results, phase, epoch):
    return results.query("phase == @phase and epoch == @epoch and split == 'test' and metric == 'loss'").value.item()


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.slow
def test_an_exported_language_model_gives_its_recorded_loss(tmp_path, pretrained):
    texts = stories.generate(0)["retain"][-2:]
    job = [*tiny.own_text(tmp_path), f"data.test={tiny.write_jsonl(tmp_path / 'test.jsonl', texts)}"]
    job += ["data.max_length=200", "method=rmu", "unlearn.epochs=2", "unlearn.lr=0.1", f"model.pretrained={pretrained}"]
    results = run([*job, "retrain.repeats=1"])
    (tmp_path / "out").rename(tmp_path / "moved")
    (tmp_path / "retain.jsonl").unlink()
    for phase, epoch, more in (("unlearn", 2, []), ("unlearn", 1, ["--epoch", 1]), ("base", 0, []), ("retrain", 1, [])):
        out = tmp_path / f"{phase}{epoch}"
        assert tiny.command("export", tiny.only_job(tmp_path / "moved"), "--phase", phase, *more, "--out", out) == 0
        network = transformers.AutoModelForCausalLM.from_pretrained(out)
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        ids = torch.tensor(
            [[token for text in texts for token in [*tokenizer(text).input_ids, tokenizer.eos_token_id]]]
        )
        assert network(ids, labels=ids).loss.item() == pytest.approx(recorded(results, phase, epoch), rel=1e-5)


def test_a_frozen_classifier_is_exported_whole(tmp_path, capfd):
    encoder, out = tiny.save_encoder(tmp_path / "encoder"), tmp_path / "exported"
    job = ["model=distilbert-frozen", f"model.name={encoder}", "data.max_documents=40", "finetune.lr=0.01"]
    results = run([*tiny.SHORT, *job, f"output_dir={tmp_path}"])
    export = ["export", tiny.only_job(tmp_path), "--out"]
    assert tiny.command(*export, out) == 0
    network = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    rows = reviews.generate(0)["test"][:40]
    batch = transformers.AutoTokenizer.from_pretrained(out)(
        [row["text"] for row in rows], padding=True, return_tensors="pt"
    )
    labels = torch.tensor([network.config.label2id[row["label"]] for row in rows])
    loss = network(batch.input_ids, batch.attention_mask, labels=labels).loss.item()
    assert loss == pytest.approx(recorded(results, "unlearn", 1), rel=1e-5)

    other = tmp_path / "other"
    tiny.model(
        "distilbert", 1, vocab_size=json.loads((encoder / "config.json").read_text())["vocab_size"]
    ).base_model.save_pretrained(encoder)
    for more, message in (([out], "is not empty"), ([other, "--epoch", 7], "it has: base/0"), ([other], "--base")):
        assert tiny.command(*export, *more) == 2
        assert message in capfd.readouterr().err
    assert not other.exists()


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """The folder of a job that unlearns with an adapter on 16-bit weights, and its results."""
    folder, lora = tmp_path_factory.mktemp("adapted"), ["finetune.lora_rank=2", "unlearn.lora_rank=2"]
    test = tiny.write_jsonl(folder / "test.jsonl", stories.generate(0)["retain"][-1:])
    job = [*tiny.own_text(folder), *lora, "model.dtype=bfloat16", f"data.test={test}", "data.max_length=200"]
    results = run([*job, "finetune.lr=1e-2", "relearn.epochs=0", "verdict.tests=[]"])
    return tiny.only_job(folder / "out"), results


def test_the_default_export_is_the_model_that_was_judged_with_its_verdict(adapted, tmp_path, capfd):
    job, results = adapted
    assert tiny.command("export", job, "--out", tmp_path) == 0
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = torch.tensor([[*tokenizer(stories.generate(0)["retain"][-1]).input_ids, tokenizer.eos_token_id]])
    assert network(ids, labels=ids).loss.item() == pytest.approx(recorded(results, "unlearn", 1), rel=1e-6)
    verdict = f"Verdict: {load_verdicts(job).verdict.item()}. "
    assert verdict in capfd.readouterr().out
    assert verdict in ModelCard.load(tmp_path / "README.md").text
    assert not [path for path in tmp_path.iterdir() if path.name.startswith((".unlearn_lab-", "adapter"))]
    tiny.write_jsonl(tmp_path / "rows.jsonl", ["The only row."])
    assert tiny.read(tmp_path).text.to_dict() == {0: "The only row."}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--no-float32"], "no verdict. Rounding to 16 bits"),
        (["--no-merged"], "can take the unlearning off"),
        (["--phase", "finetune", "--merged", "--float32"], "no verdict, since"),
    ],
)
def test_other_weights_are_not_passed_off_as_the_judged_ones(adapted, tmp_path, flags, said):
    assert tiny.command("export", adapted[0], *flags, "--out", tmp_path) == 0
    assert said in (tmp_path / "README.md").read_text()
    assert str(adapted[0].parents[3]) not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_export_does_not_block_the_next(adapted, tmp_path, monkeypatch, exists):
    out = tmp_path if exists else tmp_path / "exported"
    with monkeypatch.context() as patch:
        patch.setattr("unlearn_lab.commands.export.model_card", lambda *_: signal.raise_signal(signal.SIGINT))
        patch.setattr("shutil.rmtree", lambda *_, **__: None)  # a killed process removes nothing
        assert tiny.command("export", adapted[0], "--out", out) == 130
    assert not (out / "model.safetensors").exists()
    assert tiny.command("export", adapted[0], "--out", out) == 0
    assert list(tmp_path.rglob("model.safetensors")) == [out / "model.safetensors"]


def test_an_export_below_a_file_is_refused(adapted, tmp_path, capfd):
    (tmp_path / "file.csv").touch()
    assert tiny.command("export", adapted[0], "--out", tmp_path / "file.csv/x") == 2
    assert "Cannot write the export" in capfd.readouterr().err


def test_weights_that_another_job_has_trained_again_are_not_exported(tmp_path, monkeypatch, capfd):
    job = [*tiny.own_text(tmp_path), "relearn.epochs=0", "verdict.tests=[]"]
    run([*job, "sweep=first"])
    monkeypatch.setattr("unlearn_lab.methods.ga.GradientAscent.loss", lambda s, f, r: s.task.mean_loss(s.model, f))
    run([*job, "sweep=second", "recompute=unlearn"])
    assert tiny.command("export", tiny.only_job(tmp_path / "out/runs/first"), "--out", tmp_path / "exported") == 2
    assert "trained again since this job measured it" in capfd.readouterr().err
