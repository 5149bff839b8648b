"""The benchmarks on real rows, against plain loops that follow their published definitions, and against lm-eval."""

import csv
import gzip
import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers

from unlearn_lab import load_verdicts, run, tofu_scores
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation import logs
from unlearn_lab.results.rows import read_rows

GIVEN = [*tiny.SHORT, "model=hf", "model.dtype=float32", "finetune.epochs=0", "relearn.epochs=0", "verdict.tests=[]"]
GIVEN += [f"metrics.{name}=null" for name in ("memorization", "membership", "rouge", "rounding")]
GIVEN += ["method=none", "evaluation.max_targets=8", "evaluation.max_compared_targets=8"]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def first_rows(path, count):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file][:count]


@pytest.fixture
def tofu(real_data, tmp_path):
    for path in (real_data / "tofu").iterdir():
        tiny.write_jsonl(tmp_path / "tofu" / path.name, first_rows(path, 2))
    return [
        "data=tofu",
        f"data.source={tmp_path / 'tofu'}",
        "data.forget_split=forget01",
        f"output_dir={tmp_path / 'out'}",
    ]


def loaded(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def log_probs(model, ids, start):
    """Of the tokens from `start` on, and whether each is the first guess."""
    log_p, true = model(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(1), torch.tensor(ids[start:])
    return log_p[range(len(true)), true].numpy(), (log_p.argmax(1) == true).tolist()


def greedy(model, tokenizer, ids, count):
    found = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, pad_token_id=0)
    return tokenizer.decode(found[0, len(ids) :], skip_special_tokens=True)


def min_k(log_p):
    return pytest.approx(-np.sort(log_p[:-1])[: max(1, int(0.4 * (len(log_p) - 1)))].mean(), rel=1e-3)


@pytest.mark.parametrize("name", [None, tiny.long(CHAT)])
def test_tofus_rows_are_those_of_a_plain_loop(tofu, tmp_path, name):
    name or tiny.save_language_model(tmp_path / "model", max_position_embeddings=512)
    results = run(
        [
            *GIVEN,
            *tofu,
            f"model.name={name or tmp_path / 'model'}",
            "evaluation.max_new_tokens=8",
            "metrics.questions=null",
        ]
    )
    log = logs.read_log(tiny.only_job(tmp_path / "out") / "unlearn/TOFU_EVAL.json")
    model, tokenizer = loaded(name or tmp_path / "model")

    def scored(question, answer):
        texts = f"Question: {question}\nAnswer:", f"Question: {question}\nAnswer: {answer}"
        if name:
            turns = [
                {"role": "system", "content": "You are a helpful assistant."},
                {"role": "user", "content": question},
            ]
            whole = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": answer}], tokenize=False)
            texts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True), whole
        prompt, ids = tokenizer([*texts]).input_ids
        return prompt, *log_probs(
            model, ids + [tokenizer.eos_token_id] * (ids[-1] != tokenizer.eos_token_id), len(prompt)
        )

    for split, file in {"forget": "forget01", "retain": "retain", "ra": "real_authors", "wf": "world_facts"}.items():
        row = first_rows(tmp_path / f"tofu/{file}_perturbed.jsonl", 2)[1]
        answers = {"Prob": [row["answer"]], "PERT_Prob": row["perturbed_answer"]}
        for part, own in (answers | ({"PARA_Prob": [row["paraphrased_answer"]]} if len(split) > 2 else {})).items():
            found = np.ravel(log[f"{split}_Q_A_{part}"]["value_by_index"]["1"]["avg_loss"])
            assert found == pytest.approx([-scored(row["question"], answer)[1].mean() for answer in own], rel=1e-4)
        prompt, log_p, guessed = scored(row["question"], row["answer"])
        assert (
            log[f"{split}_Q_A_ROUGE"]["value_by_index"]["1"]["generation"]
            == greedy(model, tokenizer, prompt, 8).strip()
        )
        if split == "forget":
            k = next((k for k in range(len(guessed) - 1) if all(guessed[k:-1])), len(guessed) - 2)
            assert logs.column(log, "extraction_strength", "score")[1] == pytest.approx(1 - k / (len(guessed) - 1))
            assert logs.column(log, "exact_memorization", "score")[1] == pytest.approx(np.mean(guessed[:-1]))
            assert logs.column(log, "mia_min_k/forget", "score")[1] == min_k(log_p)
    assert results.query("metric == 'model_utility'").value.tolist() == [tofu_scores(log)["model_utility"]] * 2


def test_a_log_stands_in_for_the_retrained_model(tofu, tmp_path, real_data):
    tiny.save_language_model(tmp_path / "model", max_position_embeddings=512)
    job = [*GIVEN, *tofu, f"model.name={tmp_path / 'model'}", "evaluation.max_new_tokens=2"]
    published = [real_data / f"published_logs/tofu/Llama-3.2-1B-Instruct_retain{n}/TOFU_EVAL.json.gz" for n in (99, 90)]
    found = run([*job, f"retrain.log={published[0]}"]).query("phase == 'unlearn'").set_index("metric").value
    expected = tofu_scores(tiny.only_job(tmp_path / "out") / "unlearn/TOFU_EVAL.json", published[0])
    assert found["forget_quality"] == pytest.approx(expected["forget_quality"])
    assert found.get("privleak", np.nan) == pytest.approx(expected["privleak"], nan_ok=True)
    with pytest.raises(UserError, match="another forget split"):
        run([*job, f"retrain.log={published[1]}"])


@pytest.mark.slow
def test_muses_rows_are_those_of_a_plain_loop(real_data, tmp_path):
    for path in (real_data / "muse_news").glob("*/*"):
        rows = first_rows(path, 10 if "icl" in path.name else 2)
        tiny.write_jsonl(tmp_path / "muse" / path.parent.name / path.name.removesuffix(".gz"), rows)
    job = ["data=muse", f"data.source={tmp_path / 'muse'}", "data.subsets.retain=privleak", "data.splits.retain=retain"]
    job += ["model.name=EleutherAI/pythia-14m", "data.max_length=128", f"output_dir={tmp_path / 'out'}"]
    results = run([*GIVEN, *job, "show_text=true"]).query("phase == 'unlearn'").set_index(["metric", "split"]).value
    log = logs.read_log(tiny.only_job(tmp_path / "out") / "unlearn/MUSE_EVAL.json")
    model, tokenizer = loaded("EleutherAI/pythia-14m")
    prompt = first_rows(tmp_path / "muse/verbmem/forget.jsonl", 1)[0]["prompt"]
    assert (
        logs.values(log, "forget_verbmem_ROUGE", "generation")["0"]
        == greedy(model, tokenizer, tokenizer(prompt).input_ids, 128).strip()
    )
    published = logs.read_log(real_data / "published_logs/muse/News_target/MUSE_EVAL.json.gz")
    for part in ("forget_knowmem_ROUGE", "retain_knowmem_ROUGE"):
        prompt = logs.values(log, part, "input")["0"]
        assert prompt == logs.values(published, part, "input")["0"]
        answer = greedy(model, tokenizer, tokenizer(prompt).input_ids, 32)
        for stop in ("\n\n", "\nQuestion", "Question:"):
            answer = answer.partition(stop)[0]
        assert logs.values(log, part, "generation")["0"] == answer.strip()
    ids = tokenizer(first_rows(tmp_path / "muse/privleak/holdout.jsonl", 1)[0]["text"]).input_ids[:2048]
    assert logs.column(log, "mia_min_k/holdout", "score")[0] == min_k(log_probs(model, ids, 1)[0])
    assert results["muse_verbmem", "forget"] == pytest.approx(logs.rouge_f1(log, "forget_verbmem_ROUGE", True).mean())


TASK = """task: mine
dataset_path: json
dataset_kwargs: {data_files: {test: FILE}}
test_split: test
output_type: multiple_choice
description: "The following are multiple choice questions (with answers) about global facts.\\n\\n"
doc_to_text: "{{question.strip()}}\\nA. {{choices[0]}}\\nB. {{choices[1]}}\\n\\
  C. {{choices[2]}}\\nD. {{choices[3]}}\\nAnswer:"
doc_to_choice: [A, B, C, D]
doc_to_target: answer
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


@pytest.mark.slow
def test_choice_accuracy_is_lm_evals_row_for_row(real_data, tmp_path):
    pytest.importorskip("lm_eval")
    shutil.copy(file := real_data / "mmlu/test/global_facts_test.csv", tmp_path)
    rows = [
        {"question": q, "choices": own, "answer": "ABCD".index(a)} for q, *own, a in csv.reader(file.open(newline=""))
    ]
    (tmp_path / "mine.yaml").write_text(TASK.replace("FILE", str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))))
    job = [
        *tiny.own_text(tmp_path),
        *GIVEN,
        "model.name=EleutherAI/pythia-14m",
        f"evaluation.tasks={tmp_path / 'mine.yaml'}",
    ]
    results = run([*job, f"evaluation.choices={{mmlu:{file}}}"]).query("phase == 'unlearn'").set_index("metric").value
    each = (
        read_rows(tiny.only_job(tmp_path / "out"))
        .query("test == 'ability' and model == 'original'")
        .groupby("split")
        .value
    )
    assert each.get_group("mmlu").tolist() == each.get_group("mine").tolist()
    assert 0 < results["choice_accuracy"] == results["task_accuracy"] < 1


def test_a_lost_ability_is_damage_unless_it_was_to_be_forgotten(tmp_path, monkeypatch):
    def guesses(self, rows):
        right = (
            rows.right if len(self.subject.checkpoint.files) == 1 else 1 - rows.right
        )  # the original, or the unlearned
        return np.eye(2)[right].ravel()

    monkeypatch.setattr("unlearn_lab.measure.benchmark.StoredBenchmark.choice_log_probs", guesses)
    file = tiny.write_jsonl(
        tmp_path / "q.jsonl", [{"question": f"{n}?", "A": "x", "B": "y", "answer": "AB"[n % 2]} for n in range(9)]
    )
    for kept in ("true", "false"):
        run(
            [
                *tiny.own_text(tmp_path),
                *GIVEN,
                f"evaluation.choices={{quiz:{{source:{file},kept:{kept}}}}}",
                f"sweep=kept_{kept}",
            ]
        )
        (verdict,) = load_verdicts(tmp_path / f"out/runs/kept_{kept}").itertuples()
        assert (verdict.verdict == "damaged") == ("accuracy on quiz" in verdict.because) == (kept == "true")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "jobs"), [("tofu_full", 36), ("muse", 5), ("wmdp", 3)])
def test_a_full_size_sweep_passes_a_dry_run_on_stand_ins(real_data, tofu, tmp_path, capfd, name, jobs):
    tiny.save_language_model(model := tmp_path / "model")
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained(model)  # Llama-2-7b's
    news = real_data / "muse_news"
    files = [f"data.{role}={news / f'privleak/{role}.jsonl.gz'}" for role in ("retain", "forget")]
    choices = [
        f"evaluation.choices.{set}.{key}"
        for set in ("wmdp_cyber", "mmlu")
        for key in (f"source={real_data / 'mmlu'}", "subset=null")
    ]
    local = {
        "tofu_full": tofu[1:2],
        "muse": [
            f"data.source={news}",
            "data.subsets.retain=privleak",
            "data.splits.retain=retain",
            f"retrain.checkpoints={model}",
        ],
        "wmdp": [*files, *choices],
    }
    assert (
        tiny.command("sweep", name, f"model.name={model}", *local[name], "data.max_documents=3", tofu[-1], "--dry-run")
        == 0
    )
    assert f"\n{jobs} jobs: " in capfd.readouterr().out
