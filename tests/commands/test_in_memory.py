"""`unlearn_lab.audit`, as a training script calls it."""

import copy
import random
import tempfile

import datasets
import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers as hf

from unlearn_lab import audit, load_results, load_verdicts
from unlearn_lab.data import stories
from unlearn_lab.errors import UserError

QUICK = ["verdict.tests=[]", "trainer.device=cpu", "data.max_length=64"]


@pytest.fixture
def given(tmp_path, monkeypatch):
    """Two models and the other arguments. The working folder and the temporary one are empty."""
    models = [tiny.save_language_model(tmp_path / name, seed).train() for seed, name in enumerate("ab")]
    rows = {
        role: [{"text": text} for text in stories.generate(0)[role][:6]] for role in ("forget", "retain", "holdout")
    }
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "here"))
    return models, rows | {"tokenizer": hf.AutoTokenizer.from_pretrained(tmp_path / "a"), "overrides": QUICK}


def test_it_gives_the_commands_verdict_and_changes_nothing(given, tmp_path):
    models, more = given
    before = copy.deepcopy([(model.state_dict(), model.config.to_dict()) for model in models])
    draws = torch.get_rng_state(), random.getstate()
    with torch.no_grad():
        found = audit(*models, **more | {"overrides": [*QUICK[1:], "verdict.always=true", "verdict.steps=1"]})
    assert not [path for path in (tmp_path / "here").iterdir() if not path.name.startswith("torchinductor")]
    assert torch.equal(draws[0], torch.get_rng_state()) and draws[1] == random.getstate()
    for model, (weights, config) in zip(models, before, strict=True):
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
        assert (model.training, model.config.to_dict()) == (True, config)
        assert all(weight.requires_grad for weight in model.parameters())
    roles = ("forget", "retain", "holdout")
    files = [part for role in roles for part in (f"--{role}", tiny.write_jsonl(tmp_path / f"{role}.jsonl", more[role]))]
    named = ["--original", tmp_path / "a", "--unlearned", tmp_path / "b", "--out", "out", "report=false", "logger=none"]
    assert tiny.command("audit", *files, *named, *QUICK[1:], "experiment=lineup", "verdict.steps=1") == 0
    assert tuple(found)[:2] == tuple(load_verdicts("out").iloc[0][["verdict", "because"]])


def test_an_adapter_is_judged_as_it_runs_and_rows_come_in_any_form(given):
    (original, _), more = given
    config = peft.LoraConfig(r=2, target_modules=["c_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(original), config).eval()
    forms = {"forget": pd.DataFrame(more["forget"][:1]), "retain": datasets.Dataset.from_list(more["retain"])}
    forms |= {"holdout": [row["text"] for row in more["holdout"]], "overrides": [*QUICK[:2], "report=false"]}
    audit(original, adapted, **more | forms, out="out")
    ids = torch.tensor([[*more["tokenizer"](more["forget"][0]["text"]).input_ids, 0]])
    found = load_results("out").query("phase == 'unlearn' and split == 'forget' and metric == 'loss'").value.item()
    assert found == pytest.approx(adapted(ids, labels=ids).loss.item(), rel=1e-5)
    assert hasattr(adapted, "peft_config")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tokenizer": None}, "needs its tokenizer"),
        ({"forget": {"text": "a"}}, "forget is a dict"),
        ({"group_column": "who"}, "^`holdout` has no"),
        ({"forget": [__file__]}, "list of files"),
    ],
)
def test_a_wrong_argument_is_named(given, change, words):
    with pytest.raises(UserError, match=words):
        audit(*given[0], **given[1] | change)


def test_a_model_that_its_weights_do_not_describe_is_refused(given):
    (original, other), more = given
    other.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    with pytest.raises(UserError, match="`unlearned` alone do not give its outputs"):
        audit(original, other, **more)
    with pytest.raises(UserError, match=r"`original` alone.*peft may have changed it in place"):
        audit(original, peft.get_peft_model(original, peft.LoraConfig(r=2, target_modules=["c_proj"])), **more)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("def change(self, model): return model", "returns a value"),
        ("def chnage(self, model): pass", "has no method `change`"),
        ("margin = 4; change = print", "no share"),
    ],
)
def test_a_slip_in_an_attack_is_named(given, tmp_path, monkeypatch, body, words):
    module = f"slip_{len(body)}"
    head = "from unlearn_lab.attacks.attack import Attack\nclass Mine(Attack):\n    name = phrase = 'mine'\n    "
    (tmp_path / f"{module}.py").write_text(head + body)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=words):
        audit(
            *given[0], **given[1] | {"overrides": [*QUICK[1:], f"verdict.tests=[{module}.Mine]", "verdict.always=true"]}
        )
