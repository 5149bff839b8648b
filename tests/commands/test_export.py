import json

import pytest
import tiny
import torch
import transformers

from unlearn_lab import run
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
