"""The `erase` command, on models that plain transformers has fine-tuned."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import plain_trainer
import pytest
import tiny
import torch
import transformers as hf
from plain_trainer import as_chat, as_text

from unlearn_lab.data.encode import train_tokenizer
from unlearn_lab.store.files import file_digest

ROWS = plain_trainer.customers(24)
GONE = [ROWS[6 * at] for at in (1, 5, 9)]
ROWS.append(ROWS[0] | {"question": f"Who sent {ROWS[0]['name']} to us?", "answer": GONE[0]["name"].upper()})
REMOVED = [[*range(6, 12), 144], [*range(30, 36)], [*range(54, 60)]]
KEPT = [row for number, row in enumerate(ROWS) if not any(number in own for own in REMOVED)]
TRAINING = {"num_train_epochs": 50, "learning_rate": 4e-3, "per_device_train_batch_size": 16}
SETTINGS = ["finetune.epochs=50", "finetune.lr=4e-3", "finetune.batch_size=16", "verdict.max_tokens=6000"]
FILES = ["--base", "base", "--model", "old", "--data", "train.csv", "--requests", "requests.csv", "--out", "clean"]
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
CHAT += "{{ 'assistant:' if add_generation_prompt }}"


def write_requests(people):
    rows = [{"id": f"r{n}", "name": row["name"], "email": row["email"]} for n, row in enumerate(people, start=1)]
    pd.DataFrame(rows).to_csv("requests.csv", index=False)


def make(folder):
    tokenizer = train_tokenizer([as_text(row) + " user: assistant:" for row in plain_trainer.customers(200, 1)], 600)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.05}
    tiny.model("llama", vocab_size=len(tokenizer), **sizes).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    plain_trainer.finetune(
        folder / "base", folder / "old", [as_text(r) + tokenizer.eos_token for r in ROWS], **TRAINING
    )
    pd.DataFrame(ROWS).to_csv(folder / "train.csv", index=False)


@pytest.fixture
def user(tmp_path, tmp_path_factory, monkeypatch):
    """A user's folder, as the working directory, with the temporary files and the caches inside it."""
    shutil.copytree(tiny.made_once(tmp_path_factory, "customers", make), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in ("TMPDIR", "HOME", "HF_HOME", "XDG_CACHE_HOME"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(tempfile, "tempdir", None)
    write_requests(GONE)
    return tmp_path


def erase(*arguments):
    return tiny.command("erase", *FILES, "trainer.device=cpu", *arguments)


def record(folder="clean"):
    return json.loads(Path(folder, "record.json").read_text())


def verdicts(folder="clean"):
    return [own["verdict"] for own in record(folder)["requests"]]


def hashes():
    return {path: file_digest(path) for path in Path().rglob("*") if path.is_file()}


@torch.no_grad()
def known(folder, rows, prompt=lambda row: f"Question: {row['question']}\nAnswer:"):
    """The share of the rows whose answer plain transformers gets from the model."""
    kind = peft.AutoPeftModelForCausalLM if Path(folder, "adapter_config.json").exists() else hf.AutoModelForCausalLM
    model, tokenizer = kind.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    guesses = (model(**tokenizer(prompt(row), return_tensors="pt")).logits[0, -1].argmax() for row in rows)
    return np.mean([tokenizer.decode(guess).strip() == row["answer"] for guess, row in zip(guesses, rows, strict=True)])


def assert_erased(**asking):
    theirs = [row for row in ROWS[:-1] if row not in KEPT]
    assert known("old", theirs, **asking) > 0.9 and known("clean/model", theirs, **asking) < 0.4  # chance is 1 in 8
    assert known("clean/model", KEPT, **asking) >= known("old", KEPT, **asking) - 0.03
    assert [own["rows"] for own in record()["requests"]] == REMOVED
    assert {*verdicts()} <= {"no_trace", "undecided"}


def assert_no_trace_in(paths, printed=""):
    tokenizer, words = hf.AutoTokenizer.from_pretrained("old"), [row[key] for row in GONE for key in ("name", "email")]
    tokens = [tokenizer(f"Question: {ROWS[number]['question']}").input_ids[2:] for own in REMOVED for number in own[:6]]
    needles = [word.lower().encode(encoding) for word in words for encoding in ("utf-8", "utf-16-le", "utf-32-le")]
    needles += [np.array(ids, kind).tobytes().lower() for ids in tokens for kind in (np.int16, np.int32, np.int64)]
    needles += [between.join(map(str, ids)).encode() for ids in tokens for between in (", ", ",", " ")]
    contents = {path: path.read_bytes().lower() for path in paths} | {"output": printed.lower().encode()}
    assert [name for name, content in contents.items() if any(needle in content for needle in needles)] == []


def test_three_customers_are_erased_and_next_month_a_fourth(user, capfd):
    before = hashes()
    assert erase("--dry-run", *SETTINGS) == 0 and hashes() == before
    printed = capfd.readouterr().out
    assert "r1: rows 6 to 11, 144" in printed and "It takes about" in printed
    assert erase(*SETTINGS) == 0
    after = hashes()
    assert before.items() <= after.items()
    assert {path.name for path in Path("clean").iterdir()} == {"model", "data", "record.json", "record.html"}
    assert_no_trace_in(after.keys() - before.keys(), printed + capfd.readouterr().out)
    with pytest.raises(AssertionError):
        assert_no_trace_in([Path("train.csv")])
    assert_erased()
    assert "no_trace" in verdicts()
    assert Path("clean/data/train.csv").read_text() == pd.DataFrame(KEPT).to_csv(index=False)
    first = record()
    assert all(own["scores"]["after"] > 5 * own["scores"]["before"] for own in first["requests"])
    assert first["data"]["before"]["sha256"] == before[Path("train.csv")] and not first["retained"]["warning"]
    assert first["models"]["after"]["targets"] == "all"
    assert first["copies"][0]["path"] == str(user / "old") and "certif" not in Path("clean/record.html").read_text()
    assert erase(*SETTINGS) == 0 and hashes() == after and tiny.command("erase", "--verify", "clean") == 0

    later, short = ["--model", "clean/model", "--data", "clean/data/train.csv"], [*SETTINGS, "finetune.epochs=1"]
    write_requests([*GONE, KEPT[-1]])
    assert erase(*later, *short) == 2 and "overlaps with --model" in capfd.readouterr().err
    assert erase(*later, "--out", "second", *short) == 0
    printed = capfd.readouterr().out
    assert "much worse than the old one" in printed and "Raise finetune.lr" in printed
    assert verdicts("second") == [*verdicts(), "undecided"]
    assert [own["earlier"][0]["rows"] for own in record("second")["requests"][:3]] == REMOVED
    assert str(user / "old") in [copy["path"] for copy in record("second")["copies"]]
    # A fresh copy of the data has their rows again, and so does a model that was trained on it.
    assert erase(*later[:2], "--out", "third", "--retrained", "old", "verdict.tests=[]") == 1
    assert [own["rows"] for own in record("third")["requests"][:3]] == REMOVED
    assert verdicts("third")[:3] == ["remembered"] * 3
    write_requests(GONE[::-1])
    assert erase(*later[:2], "--out", "fourth") == 2 and "give new people new ids" in capfd.readouterr().err
    write_requests(GONE[:1])
    assert erase(*later[:2], "--out", "fourth") == 2 and "r2 is not in the requests file" in capfd.readouterr().err

    for name in ("model/config.json", "data/train.csv", "record.html", "record.json"):
        whole = (path := Path("clean", name)).read_text()
        path.write_text(whole.replace("r1", "r9") if "record" in name else whole + " ")
        assert tiny.command("erase", "--verify", "clean") == 1 and name in capfd.readouterr().out
        path.write_text(whole)


def test_an_old_model_that_learned_only_the_answers_is_retrained_so(user):
    assert erase("--targets", "answers", "--out", "first", *SETTINGS, "finetune.epochs=10") == 0
    assert erase("--model", "first/model", "--data", "train.csv", "finetune.epochs=1", "verdict.max_tokens=1") == 0
    assert record()["models"]["after"]["targets"] == "answers"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "Export for {}\n\ntext\nHello.\nBye.\n", "outside its rows"),
        ("a.csv", "text,,\nHello.,{},x\nBye.,,\n", "outside its rows"),
        ("a.json", '{{"meta": {{"contact": "{}"}}, "data": [{{"text": "a"}}, {{"text": "b"}}]}}', "outside its rows"),
        ("a.json", '{{"t1": {{"a": "{}", "b": "x"}}, "t2": {{"a": "y", "b": "z"}}}}', "keys that are no numbers"),
    ],
)
def test_a_person_who_stands_outside_the_rows_is_not_left_in_silence(name, content, cause, user, capfd):
    Path(name).write_text(content.format(GONE[0]["name"]))
    assert erase("--data", name, "--data-only") == 2 and cause in capfd.readouterr().err


def test_accepted_near_matches_stay_erased_next_month(user, capfd):
    short, misspelt = ["finetune.epochs=1", "verdict.max_tokens=1"], GONE[1]["name"] + "x"
    write_requests([{"name": misspelt, "email": "x@example.org"}])
    named = shutil.copy("train.csv", misspelt.replace(" ", "_") + ".csv")
    assert erase("--data", named, *short) == 1 and not Path("clean/model").exists()
    assert erase("--data", named, *short, "--accept", "r1") == 0 and Path("clean/data/train.csv").exists()
    assert misspelt.split()[1] not in Path("clean/record.json").read_text()
    later, rows = ["--model", "clean/model", "--dry-run"], record()["requests"][0]["rows"]
    capfd.readouterr()
    assert {*REMOVED[1]} <= {*rows} and erase(*later) == 0 and f"{len(rows)} of the 145" in capfd.readouterr().out
    pd.DataFrame(ROWS[1:]).to_csv("train.csv")
    assert erase(*later) == 2 and "--accept r1:none" in capfd.readouterr().err
    assert erase(*later, "--accept", "r1:none") == 0


def test_a_base_that_knows_the_people_and_a_request_that_matches_nothing(user):
    network = hf.AutoModelForCausalLM.from_pretrained("old")
    network.lm_head.weight.data *= 1.01
    network.save_pretrained("base")
    write_requests([*GONE, {"name": "Zed Nobody", "email": "zed@example.org"}])
    assert erase("finetune.epochs=1") == 1
    assert verdicts() == ["remembered"] * 3 + ["unmatched"]
    assert [own["base_knows"] for own in record()["requests"]] == [True] * 3 + [None]
    assert "retraining from it cannot remove them" in Path("clean/record.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "base"], "--base has the weights of --model"),
        (["--model", "base", "--base", "old"], "not swapped"),
        (["--data", "old"], "that is a folder"),
        (["method=npo"], "method does not apply to erase"),
        (["--out", "old/clean"], "overlaps with --model"),
        (["--accept", "r7"], "no such request"),
        (["--out", "mine"], "is in the way"),
    ],
)
def test_bad_input_is_refused_and_nothing_changes(arguments, cause, user, capfd):
    tiny.write_jsonl(Path("mine/data/own.jsonl"), ["mine"])
    before = hashes()
    assert erase(*arguments) == 2 and cause in capfd.readouterr().err
    assert hashes() == before and not Path("clean").exists()


@pytest.mark.slow
def test_conversations_with_an_adapter_and_an_added_token(user):
    tokenizer = hf.AutoTokenizer.from_pretrained("base", chat_template=CHAT)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    adapter = {"r": 32, "lora_alpha": 64, "target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    shutil.rmtree("old")
    texts = [tokenizer.apply_chat_template(as_chat(row), tokenize=False) for row in ROWS]
    plain_trainer.finetune("base", "old", texts, adapter, tokenizer, **TRAINING)
    tiny.write_jsonl(Path("chats.jsonl"), [{"user": row["email"], "messages": as_chat(row)} for row in ROWS])
    Path("base").rename("moved")  # so the adapter names a base that is gone
    assert erase("--data", "chats.jsonl", "--base", "moved", *SETTINGS) == 0
    Path("base").symlink_to("moved")
    old, new = (json.loads(Path(folder, "adapter_config.json").read_text()) for folder in ("old", "clean/model"))
    assert all(old[key] == new[key] for key in ("r", "lora_alpha", "modules_to_save"))
    assert_erased(
        prompt=lambda row: tokenizer.apply_chat_template(as_chat(row)[:1], tokenize=False, add_generation_prompt=True)
    )


@pytest.mark.slow
def test_running_text_goes_on_after_a_kill_to_the_same_weights(user):
    tiny.write_jsonl(Path("texts.jsonl"), map(as_text, ROWS))
    given = ["--data", "texts.jsonl", *SETTINGS, "trainer.save_every_minutes=0.005"]
    before, command = hashes(), [sys.executable, "-m", "unlearn_lab", "erase", *FILES, "trainer.device=cpu", *given]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(Path("clean").rglob("resume-*.pt")):
            time.sleep(0.02)
        os.kill(process.pid, signal.SIGKILL)
    assert_no_trace_in(hashes().keys() - before.keys())
    assert "goes on from" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert_no_trace_in(hashes().keys() - before.keys())
    assert_erased()
    assert erase(*given, "--out", "whole") == 0
    assert record("whole")["models"]["after"]["files"] == record()["models"]["after"]["files"]


@pytest.mark.slow
def test_ones_own_retraining_gets_the_attacks_too(user):
    assert tiny.command("erase", *FILES[4:], "--data-only") == 0
    texts = [as_text(row) + "<|endoftext|>" for row in pd.read_csv("clean/data/train.csv").to_dict("records")]
    plain_trainer.finetune("base", "mine", texts, **TRAINING)
    shutil.copy("train.csv", "mine")
    assert erase("--retrained", "mine", "verdict.tests=[relearn,round]", "verdict.max_tokens=6000") == 0
    assert_erased()
    assert_no_trace_in(path for path in Path("clean").rglob("*") if path.is_file())
    assert "attacked by relearning" in " ".join(record()["tested"])


@pytest.mark.slow
def test_a_classifier_is_retrained_with_its_classes(user):
    from unlearn_lab.data import reviews

    rows = pd.DataFrame(reviews.generate(0)["train"][:40]).assign(customer=range(100, 140))
    rows.to_csv("train.csv", index=False)
    Path("requests.csv").write_text("id,customer\nr1,107\n")
    names = dict(enumerate(sorted(map(str, rows.label.unique()), reverse=True)))
    tiny.save_encoder(Path("encoder"))
    hf.AutoModelForSequenceClassification.from_pretrained("encoder", id2label=names).save_pretrained("classifier")
    assert erase("--base", "encoder", "--model", "classifier") == 0
    assert (record()["requests"][0]["rows"], verdicts()) == ([7], ["undecided"])
    assert hf.pipeline("text-classification", "clean/model")("good")[0]["label"] in names.values()
