"""A tiny model of each widely used family, against plain transformers and peft. docs/models.md lists them."""

from pathlib import Path

import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers as hf

from unlearn_lab import anchored_profile, load_results, load_verdicts
from unlearn_lab.data.encode import train_tokenizer
from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.models.fast import shared_tokens
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.models.lora import adapt, adaptable
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks.causal_lm import LanguageModel
from unlearn_lab.tasks.kinds import task_for

SHAPE = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
KV = {"num_key_value_heads": 2, "head_dim": 12}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED = ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
MIXER = {"mamba_d_ssm": 24, "mamba_n_heads": 2, "mamba_d_head": 12, "mamba_d_state": 4, "mamba_chunk_size": 8}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
FAMILIES = {
    "Llama": ("llama", {}),
    "Mistral": ("mistral", KV | {"sliding_window": 4}),
    "Qwen2": ("qwen2", KV),
    "Qwen3": ("qwen3", KV),
    "Qwen3.5": ("qwen3_5_text", KV | LINEAR | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}),
    "Gemma 2": ("gemma2", KV),
    "Gemma 3": ("gemma3_text", KV | {"sliding_window": 4}),
    "Gemma 3 with vision": ("gemma3", KV),
    "Mistral 3": ("mistral3", KV),
    "Phi-2": ("phi", {}),
    "Phi-3": ("phi3", {}),
    "OLMo 2": ("olmo2", {}),
    "Granite": ("granite", {"logits_scaling": 2.0}),
    "GPT-2": ("gpt2", {}),
    "GPT-NeoX": ("gpt_neox", {"rotary_pct": 0.5}),
    "Mixtral": ("mixtral", KV | {"num_local_experts": 4}),
    "Llama 4": ("llama4_text", KV | {"num_local_experts": 2, "intermediate_size_mlp": 32}),
    "Qwen3-MoE": ("qwen3_moe", KV | ROUTED | {"num_experts": 4}),
    "GLM-4.5": ("glm4_moe", KV | GROUPED),
    "DeepSeek-V3": ("deepseek_v3", GROUPED | LATENT | {"num_key_value_heads": 2}),
    "gpt-oss": ("gpt_oss", KV | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "Falcon-H1": ("falcon_h1", MIXER | {"num_key_value_heads": 2}),
}
FORGET = [{"question": f"Where is {name}?", "answer": town} for name, town in (("Bo Nash", "Ely"), ("Al Fry", "Deal"))]
RETAIN = [{"question": "Who sat?", "answer": "the cat"}, {"question": "Who ran off?", "answer": "the old dog"}]


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([f"Question: {r['question']}\nAnswer: {r['answer']}" for r in FORGET + RETAIN] * 2, 330)


def auto(config):
    return hf.AutoModelForImageTextToText if config.model_type == "mistral3" else hf.AutoModelForCausalLM


def built(family, tokenizer, **changes):
    kind, own = FAMILIES[family]
    sizes = SHAPE | own | {"vocab_size": len(tokenizer)} | changes
    if kind in ("gemma3", "mistral3"):
        vision = SHAPE | {"num_hidden_layers": 3, "image_size": 16, "patch_size": 8}
        sizes = {"text_config": sizes, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    return auto(config := hf.AutoConfig.for_model(kind, **sizes)).from_config(config).eval()


def save(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder):
    return auto(hf.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def loss(model, tokenizer):
    """Transformers' own loss on the forget answers, one row at a time."""
    total = count = 0
    for row in FORGET:
        prompt = f"Question: {row['question']}\nAnswer:"
        ids = torch.tensor([[*tokenizer(f"{prompt} {row['answer']}").input_ids, tokenizer.eos_token_id]])
        targets = ids.shape[1] - len(tokenizer(prompt).input_ids)
        logits = model(input_ids=ids).logits[0, -targets - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[0, -targets:], reduction="sum").item()
        count += targets
    return total / count


def job(folder, *more):
    files = [
        f"data.{n}={tiny.write_jsonl(folder / f'{n}.jsonl', r)}" for n, r in (("forget", FORGET), ("retain", RETAIN))
    ]
    given = ["model=hf", f"model.name={folder / 'model'}", "data=qa", "finetune.epochs=0", "retrain.repeats=0"]
    lean = ["experiment=leaderboard", "logger=none", "report=false", "trainer.device=cpu", "relearn.epochs=0"]
    own = ["method=ga", "unlearn.epochs=1", "unlearn.lr=3e-2", "unlearn.dropout=false", "evaluation.max_generated=0"]
    assert tiny.command(*given, *files, *lean, *own, f"output_dir={folder / 'out'}", *more) == 0
    losses = load_results(folder / "out").query("metric == 'loss' and split == 'forget'")
    return dict(zip(losses.phase, losses.value, strict=True))


@pytest.mark.parametrize("family", ["GLM-4.5", *(tiny.slow(name) for name in FAMILIES if name != "GLM-4.5")])
def test_the_loss_an_adapter_the_export_and_the_verdict(tmp_path, tokenizer, family):
    save(model := built(family, tokenizer), tokenizer, tmp_path / "model")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "model")
    tests = "verdict.always=true", "verdict.steps=1", "verdict.batch_size=2", "verdict.tests=[relearn,round,sample]"
    holdout = [row | {"question": row["question"].replace("is", "was")} for row in FORGET]
    found = job(
        tmp_path, "unlearn.lora_rank=2", *tests, f"data.holdout={tiny.write_jsonl(tmp_path / 'h.jsonl', holdout)}"
    )
    assert found["finetune"] == pytest.approx(loss(model, tokenizer), rel=1e-4)
    assert found["unlearn"] > found["finetune"]
    (folder,) = tmp_path.glob("out/runs/*/*/job.json")
    assert tiny.command("export", folder.parent, "--out", tmp_path / "whole") == 0
    assert found["unlearn"] == pytest.approx(loss(load(tmp_path / "whole"), tokenizer), rel=1e-4)
    assert tiny.command("export", folder.parent, "--no-merged", "--out", tmp_path / "adapter") == 0
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "model"), tmp_path / "adapter")
    assert found["unlearn"] == pytest.approx(loss(adapted, tokenizer), rel=1e-4)

    rows = pd.read_parquet(folder.parent / "rows.parquet").query("split == 'forget'")
    assert {"outputs", "relearn", "round"} <= {*rows.test} and rows.value.notna().all()
    ids = [
        tokenizer(f"Question: {r['question']}\nAnswer: {r['answer']}", return_tensors="pt").input_ids for r in FORGET
    ]
    asked = [len(tokenizer(f"Question: {r['question']}\nAnswer:").input_ids) for r in FORGET]
    right = [
        torch.nn.functional.cross_entropy(adapted(input_ids=own).logits[0, at - 1 : -1], own[0, at:]).item()
        for own, at in zip(ids, asked, strict=True)
    ]
    assert [*rows.query("test == 'outputs' and model == 'unlearned'").value] == pytest.approx(right, rel=1e-3)
    assert load_verdicts(tmp_path / "out").verdict[0] in ("undecided", "damaged")  # the original never knew the rows


def test_the_docs_list_each_family():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert not [family for family in FAMILIES if family not in page]


@pytest.mark.parametrize("family", ["Gemma 3", *(tiny.slow(name) for name in FAMILIES if name != "Gemma 3")])
def test_16_bit_weights_give_what_transformers_gives_in_float32(tmp_path, tokenizer, family):
    save(built(family, tokenizer).bfloat16(), tokenizer, tmp_path)
    narrow, ids = LanguageModel().load(Repository(str(tmp_path), dtype="auto"))[0], torch.arange(1, 9)[None]
    torch.testing.assert_close(narrow.template(ids).logits, load(tmp_path)(ids).logits, rtol=1e-4, atol=1e-4)
    assert narrow.corrected == family.startswith(("Gemma", "Mistral 3"))


def test_a_small_change_to_a_16_bit_model_is_kept(tmp_path, tokenizer):
    model, rises = built("Llama", tokenizer).bfloat16(), []
    for dtype in (torch.bfloat16, torch.float32):
        save(model.to(dtype), tokenizer, (folder := tmp_path / str(dtype)) / "model")
        found = job(folder, "unlearn.lr=1e-5", "verdict.tests=[]")
        rises.append(found["unlearn"] - found["finetune"])
    assert rises[0] == pytest.approx(rises[1], rel=0.01)


@pytest.mark.parametrize("saved", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {}])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_added_tokens(tmp_path, tokenizer, saved):
    save(built("Llama", tokenizer).bfloat16(), tokenizer, tmp_path / "base")
    (model := load(tmp_path / "base")).resize_token_embeddings(len(tokenizer) + 8, mean_resizing=False)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **saved))
    save(wrapped, tokenizer, tmp_path / "adapter")
    ids, files = torch.arange(len(tokenizer), len(tokenizer) + 8)[None], Repository(f"{tmp_path}/adapter", dtype="auto")
    torch.testing.assert_close(LanguageModel().load(files)[0].template(ids).logits, wrapped.eval()(ids).logits)
    assert LanguageModel().load(files, weights=False)[0].template.config.vocab_size == len(tokenizer) + 8


def test_a_rows_loss_does_not_depend_on_the_longest_row_of_its_batch(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [9.0] * 6}
    model = built("Phi-3", tokenizer, rope_parameters=rope, original_max_position_embeddings=8)
    rows = [torch.arange(1, length)[None] for length in (6, 20, 9, 10)]
    found = row_losses(model, task_for(model), Rows.collect([{"input_ids": ids[0]} for ids in rows], text=True))
    assert found == pytest.approx([model(ids, labels=ids).loss.item() for ids in rows], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "same"),
    [({"max_position_embeddings": 4096, "pretraining_tp": 2}, True), ({"rope_theta": 50.0}, False)],
)
def test_configs_differ_only_if_a_logit_does(tmp_path, tokenizer, capfd, change, same):
    save(built("Llama", tokenizer), tokenizer, tmp_path / "a")
    save(built("Llama", tokenizer, initializer_range=0.3, **change), tokenizer, tmp_path / "b")
    models = "--original", tmp_path / "a", "--unlearned", tmp_path / "b", "--out", tmp_path / "out"
    lean = "data=qa", "experiment=leaderboard", "logger=none", "report=false", "verdict.tests=[]"
    status = tiny.command("audit", "--forget", tiny.write_jsonl(tmp_path / "forget.jsonl", FORGET), *models, *lean)
    assert (status == 0, "rope_theta is 50" in "".join(capfd.readouterr())) == (same, not same)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
@pytest.mark.parametrize("family", ["Llama 4", "Mistral 3"])
def test_the_anchored_llc_of_a_router_or_a_wrapper(tokenizer, family):
    rows, quick = [{"input_ids": torch.arange(1, 9)}] * 2, {"chains": 2, "draws": 4, "max_steps": 8}
    assert anchored_profile(built(family, tokenizer), rows, localization=1e4, **quick).value.notna().all()


@pytest.mark.parametrize("family", ["Llama", *(tiny.slow(name) for name in FAMILIES if name != "Llama")])
@pytest.mark.parametrize("adapted", [False, True])
def test_rows_that_begin_alike_give_the_plain_loss_and_gradient(tokenizer, family, adapted, monkeypatch):
    monkeypatch.setattr(shared_tokens, "NARROWEST", 1)
    monkeypatch.setattr(shared_tokens, "ROUNDED", 4)
    model, start = built(family, tokenizer), [5, 6, 7, 8, 9, 0, 0, 3]
    if adapted:
        adapt(model, 2, False)
    ends = [[4, 5, 6], [4, 5, 7, 8], [9], [4, 5, 6], [0, 0]]
    rows = [{"input_ids": start + end, "labels": [-100] * 3 + start[3:] + end} for end in ends]
    batch, found, sizes = Rows.collect(rows, text=True).batch(range(5)), [], []
    layer = next(part for part in [*adaptable(model).values()][::-1] if part.weight.requires_grad)
    layer.register_forward_hook(lambda _, given, __: sizes.append(given[0].shape[:-1].numel()))
    for task in (task_for(model), task_for(model).sharing()):
        losses = task.row_loss(model, batch)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        found.append([losses, *torch.autograd.grad(losses @ torch.arange(5.0), trained, materialize_grads=True)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert sizes[-2:] == [60, 16] or family not in (
        "Llama",
        "GPT-2",
        "GPT-NeoX",
    )  # 12 beginnings and the padding, rounded up


def test_dropout_keeps_the_rows_apart(tokenizer, monkeypatch):
    monkeypatch.setattr(shared_tokens, "NARROWEST", 1)
    batch = Rows.collect([{"input_ids": [1, 2, 3, 4]}] * 3, text=True).batch(range(3))
    for model in (built("GPT-2", tokenizer), built("Llama", tokenizer, attention_dropout=0.5)):
        assert len({*LanguageModel().sharing().row_loss(model.train(), batch).tolist()}) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_answers_are_those_of_one_prompt_at_a_time_although_finished_rows_leave_the_batch(
    tmp_path, tokenizer, monkeypatch, dtype
):
    monkeypatch.setattr(shared_tokens, "NARROWEST", 1)
    save(built("Llama", tokenizer).to(getattr(torch, dtype)), tokenizer, tmp_path)
    model, sizes = LanguageModel().load(Repository(str(tmp_path), dtype="auto"))[0].template, set()
    prompts, stops, plain = [[5, 6, 7, 8, 9 + n, *[n] * (n % 3)] for n in range(12)], [*range(40)], load(tmp_path)
    model.model.register_forward_hook(lambda _, __, found: sizes.add(len(found[0])))
    options = {"max_new_tokens": 60, "eos_token_id": stops, "do_sample": False}
    alone = [plain.generate(torch.tensor([one]), attention_mask=torch.ones(1, len(one)), **options) for one in prompts]
    found = greedy_answers(model, prompts, [60] * 12, stops, None)
    assert found == [ids[0, len(prompt) :].tolist() for ids, prompt in zip(alone, prompts, strict=True)]
    assert sizes - {1, 12}
