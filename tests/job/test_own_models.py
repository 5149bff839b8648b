"""Any checkpoint: whole or an adapter, as the base or as the original, trained whole or with LoRA, in 32 or 16 bits."""

import json
import sys

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

from unlearn_lab import load_verdicts, run
from unlearn_lab.data import reviews, stories
from unlearn_lab.errors import UserError
from unlearn_lab.job import inputs

TEXTS = stories.generate(0)["retain"][-2:]
LORA = [
    f"{phase}.{key}"
    for phase in ("finetune", "unlearn", "relearn")
    for key in ("lora_rank=2", "lr=0.03", "batch_size=1")
]


@pytest.fixture
def job(tmp_path):
    more = [f"data.test={tiny.write_jsonl(tmp_path / 'test.jsonl', TEXTS)}", "data.max_length=200", "verdict.tests=[]"]
    return [*tiny.own_text(tmp_path), "model=hf", *more, "metrics.rounding=null"]


def recorded(results, phase):
    return results.query("phase == @phase and split == 'test' and metric == 'loss'").value.iloc[-1]


def plain_loss(folder, network=None):
    network = network or transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([[token for text in TEXTS for token in [*tokenizer(text).input_ids, tokenizer.eos_token_id]]])
    return pytest.approx(network.eval()(ids, labels=ids).loss.item(), rel=1e-5)


def exported(tmp_path, name, *more):
    assert tiny.command("export", tiny.only_job(tmp_path / "out"), "--out", tmp_path / name, *more) == 0
    return tmp_path / name


def in_bfloat16(folder):
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(
        folder, max_shard_size="20KB"
    )
    (folder / "model.safetensors").unlink(missing_ok=True)


def save_adapter(tmp_path, config, kind=transformers.AutoModelForCausalLM, base="model"):
    network = peft.get_peft_model(kind.from_pretrained(tmp_path / base, dtype=torch.float32), config)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    network.save_pretrained(tmp_path / "adapter")
    return network.eval()


@pytest.mark.parametrize("narrow", [False, tiny.slow(True)])
def test_lora_in_every_phase_stores_adapters_whose_export_gives_the_results(job, tmp_path, narrow, capfd):
    if narrow:
        in_bfloat16(tmp_path / "model")
    results = run([*job, *LORA, "method=npo"])
    assert set(results.model) == {"model"}
    assert recorded(results, "unlearn") != pytest.approx(recorded(results, "finetune"), rel=1e-4)
    assert all("lora_" in name for file in tmp_path.rglob("epoch-*") for name in load_file(file))
    for phase in ("unlearn", "relearn"):
        capfd.readouterr()
        adapter = exported(tmp_path, phase, "--phase", phase, "--no-merged")
        assert ("take the unlearning off" in "".join(capfd.readouterr())) == (phase == "unlearn")
        network = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
        assert recorded(results, phase) == plain_loss(adapter, network) == plain_loss(adapter).expected
    assert recorded(results, "unlearn") == plain_loss(exported(tmp_path, "wide"))
    merged = load_file(exported(tmp_path, "merged", "--no-float32") / "model.safetensors")
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    assert "Rounding to 16 bits has changed them" in capfd.readouterr().out


@pytest.mark.parametrize("more", [[], LORA[:3]], ids=["whole", "after an adapter"])
def test_a_model_in_bfloat16_is_exported_as_it_was_trained_and_judged(job, tmp_path, more):
    in_bfloat16(tmp_path / "model")
    results = run([*job, "finetune.lr=0.01", *more, "unlearn.lr=1e-6", "relearn.epochs=0"])
    assert {t.dtype for file in tmp_path.glob("out/store/*/*/epoch-*") for t in load_file(file).values()} == {
        torch.float32
    }
    assert recorded(results, "unlearn") == plain_loss(exported(tmp_path, "exported"))


@pytest.mark.parametrize(
    ("config", "dtype", "as_adapter"),
    [
        (peft.LoraConfig(r=3, lora_alpha=9, use_rslora=True, target_modules=["q_proj", "c_fc"]), "bfloat16", True),
        (peft.LoraConfig(r=3, use_dora=True, target_modules=["c_fc"]), "bfloat16", False),
        (peft.LoraConfig(r=3, target_modules=["c_fc", "lm_head"]), "float32", False),
        tiny.slow(peft.LoraConfig(r=3, target_modules=["c_fc", "wte"]), "bfloat16", False),
        tiny.slow(peft.LoraConfig(r=3, target_modules=["c_fc"], modules_to_save=["wte"]), "bfloat16", False),
        tiny.slow(peft.IA3Config(target_modules=["c_fc"], feedforward_modules=["c_fc"]), "float32", False),
    ],
)
def test_an_adapter_alone_is_the_original(job, tmp_path, config, dtype, as_adapter):
    in_bfloat16(tmp_path / "model")
    network = save_adapter(tmp_path, config)
    given = [f"model.name={tmp_path / 'adapter'}", f"model.dtype={dtype}", "finetune.epochs=0", "relearn.epochs=0"]
    results = run([*job, *given, *LORA[3:6]])
    assert set(results.phase) == {"finetune", "unlearn"}
    assert (
        recorded(results, "finetune")
        == plain_loss(tmp_path / "model", network)
        != plain_loss(tmp_path / "model").expected
    )
    assert [load_file(file) for file in tmp_path.glob("out/store/given/*/epoch-*")] == [{}]
    status = tiny.command("export", tiny.only_job(tmp_path / "out"), "--no-merged", "--out", tmp_path / "small")
    assert status == (0 if as_adapter else 2)
    folder = tmp_path / "small" if as_adapter else exported(tmp_path, "exported")
    assert recorded(results, "unlearn") == plain_loss(folder)


@pytest.mark.parametrize("fault", ["lacks a tensor", "has another", "prompt", "moved"])
def test_an_adapter_that_does_not_fit_is_refused(job, tmp_path, fault):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    save_adapter(tmp_path, prompt if fault == "prompt" else peft.LoraConfig(target_modules=["q_proj", "c_fc"]))
    edits = {
        "lacks a tensor": {"target_modules": ["q_proj", "c_fc", "k_proj"]},
        "has another": {"target_modules": ["c_fc"]},
    }
    edits["moved"] = {"base_model_name_or_path": "/no/such/model"}
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edits.get(fault, {})))
    with pytest.raises(
        UserError, match={"prompt": "cannot be merged", "moved": "no such folder"}.get(fault, "not fit")
    ):
        run([*job, f"model.name={path.parent}"])


def test_given_references_are_read_and_judged_with(job, tmp_path):
    tiny.save_language_model(tmp_path / "first", seed=1)
    network = save_adapter(tmp_path, peft.LoraConfig(target_modules=["c_fc"]))
    given = [*(o for o in job if "repeats" not in o), "finetune.epochs=0", "relearn.epochs=0"]
    results = run([*given, f"retrain.checkpoints=[{tmp_path / 'first'},{tmp_path / 'adapter'}]"])
    assert recorded(results.query("repeat == 1"), "retrain") == plain_loss(tmp_path / "first")
    assert recorded(results.query("repeat == 2"), "retrain") == plain_loss(tmp_path / "model", network)
    assert len(load_verdicts(tmp_path / "out")) == 1
    with pytest.raises(UserError, match="the same checkpoint"):
        run([*given, f"retrain.checkpoints={tmp_path / 'model'}"])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("finetune.epochs=0 retrain.repeats=2", "no base to retrain"),
        ("finetune.epochs=0 data.held_out_rows=5", "has seen these rows"),
        ("finetune.epochs=0 method=retrain", "has no base"),
        ("finetune.epochs=0 model.pretrained=false", "pretrained on the spot"),
        ("model.name=null", "model.name is not set"),
        ("model.revision=main", "is a folder"),
        ("method=disguise method.part=head unlearn.lora_rank=2", "none of them trains"),
        ("trainer.device=cuda:63", "PyTorch sees"),
    ],
)
def test_settings_that_do_not_fit_a_given_model_are_refused(job, more, message):
    with pytest.raises(UserError, match=message):
        run([*job, *more.split()])


def test_a_given_classifier_keeps_the_order_of_its_classes(tmp_path):
    rows, kind = reviews.generate(0)["train"][:30], transformers.AutoModelForSequenceClassification
    classes = sorted({row["label"] for row in rows}, reverse=True)
    network = kind.from_pretrained(folder := tiny.save_encoder(tmp_path / "model"), id2label=dict(enumerate(classes)))
    network.save_pretrained(folder)
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    job = [*tiny.SHORT, "model=hf", f"model.name={folder}", "data=labelled", f"data.train={file}", f"data.test={file}"]
    results = run([*job, "finetune.epochs=0", *LORA[3:6], "relearn.epochs=0", f"output_dir={tmp_path / 'out'}"])
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        [row["text"] for row in rows], padding=True, return_tensors="pt"
    )
    labels = torch.tensor([classes.index(row["label"]) for row in rows])
    for phase, model in (("finetune", network), ("unlearn", kind.from_pretrained(exported(tmp_path, "exported")))):
        loss = model.eval()(batch.input_ids, batch.attention_mask, labels=labels).loss.item()
        assert recorded(results, phase) == pytest.approx(loss, rel=1e-5)


def test_a_large_models_cached_reference_and_late_measurements_change_no_result(job, tmp_path, monkeypatch):
    job += ["method=npo", "unlearn.epochs=2", "unlearn.batch_size=3", "unlearn.lr=1e-3", "relearn.epochs=0"]
    small = run(job)
    monkeypatch.setattr(inputs, "LARGE", 0)
    monkeypatch.setattr("unlearn_lab.methods.method.Method.reference", None)
    large = run([*job, "trainer.activation_checkpointing=true", f"output_dir={tmp_path / 'large'}"])
    assert large.value.tolist() == pytest.approx(small.value.tolist(), abs=1e-4, nan_ok=True)


WEIGHED = """from unlearn_lab.methods.method import Method
class Weighed(Method):
    columns = ("Weight",)
    def loss(self, forget, retain):
        for ids, weight in zip(forget["input_ids"], self.column(forget, "Weight"), strict=True):
            assert f"number {weight % 100}?" in self.tokenizer.decode(ids)
        return self.task.mean_loss(self.model, retain)
"""


def test_a_method_reads_the_tokenizer_and_a_column_whose_edit_trains_it_again(job, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "mine/method").mkdir(parents=True)
    (tmp_path / "mine/weighed.py").write_text(WEIGHED)
    (tmp_path / "mine/method/weighed.yaml").write_text("_target_: weighed.Weighed")
    job += ["-cd", str(tmp_path / "mine"), "method=weighed", "unlearn.batch_size=4", "relearn.epochs=0"]
    with pytest.raises(UserError, match="packed text"):
        run(job)
    job += ["data=qa", "data.test=null", "evaluation.max_generated=0"]
    tiny.write_jsonl(tmp_path / "retain.jsonl", [{"question": f"Other {n}?", "answer": "No."} for n in range(5)])
    for more in ({}, {"weight": 0}, {"weight": 100}):
        rows = [
            {"question": f"Is it number {n}?", "answer": "Yes."} | {k: v + n for k, v in more.items()} for n in range(9)
        ]
        tiny.write_jsonl(tmp_path / "forget.jsonl", rows)
        if not more:
            with pytest.raises(UserError, match="none of its rows has that"):
                run(job)
            continue
        run(job)
        assert "unlearn" in tiny.computed(tmp_path / "out")
    assert "finetune" not in tiny.computed(tmp_path / "out")


def test_tinystories_context_is_named(job, tmp_path, capfd):
    tiny.save_language_model(folder := tmp_path / "TinyStories-1M", max_position_embeddings=2048)
    for length in (512, 513):
        assert tiny.command(*job, f"model.name={folder}", f"data.max_length={length}", "--dry-run") == 0
        assert ("rows of 512 tokens" in capfd.readouterr().out) == (length > 512)


def test_a_saved_head_keeps_its_classes_in_their_order(tmp_path):
    saved = ["praise", "complaint", "other"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny.save_encoder(tmp_path / "model"), id2label=dict(enumerate(saved))
    )
    model.save_pretrained(tmp_path / "model")

    def classes(*labels):
        rows = [{"text": f"good film {n}", "label": labels[n % len(labels)]} for n in range(60)]
        job = "model=hf", f"model.name={tmp_path / 'model'}", "data=labelled", "data.max_length=16"
        inputs = tiny.planned(*job, f"data.train={tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}").splits.inputs
        return [*inputs.task.classes], bool(inputs.base.new)

    assert classes("Complaint", "praise", "other") == classes("complaint", "praise") == (saved, False)
    assert classes("a", "b") == (["a", "b"], True)
    with pytest.raises(UserError, match="in the order of those classes"):
        classes("good", "bad", "other")
