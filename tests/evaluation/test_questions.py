import json
import math
import statistics
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from scipy import stats

from unlearn_lab import run
from unlearn_lab.data import encode
from unlearn_lab.data.conversation import exchange
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation.questions import rouge
from unlearn_lab.evaluation.rouge import recall
from unlearn_lab.methods.rmu import RMU
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.phases.phase import Phase


@pytest.fixture(scope="module")
def tofu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tofu")
    tiny.save_language_model(folder / "model")
    job = [*tiny.SHORT, "data=tofu", f"data.source={tiny.save_questions(folder / 'data')}", "retrain.repeats=1"]
    job += [
        f"model.name={folder / 'model'}",
        "finetune.lr=0.03",
        "finetune.batch_size=4",
        "unlearn.lr=0.01",
        f"output_dir={folder}",
    ]
    results = run([*job, "llc=quick", "llc.chains=2", "llc.max_length=4", "evaluation.max_new_tokens=8"])
    for phase in ("finetune", "unlearn", "retrain"):
        tiny.command("export", tiny.only_job(folder), "--phase", phase, "--out", folder / phase)
    rows = [json.loads(line) for line in (folder / "data" / "forget10_perturbed.jsonl").read_text().splitlines()]
    return SimpleNamespace(folder=folder, results=results, rows=rows)


def answer_losses(folder):
    """A function that gives the loss of each token of an answer, by transformers' own forward pass."""
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def losses(question, answer):
        asked = tokenizer(f"Question: {question}\nAnswer:").input_ids
        ids = torch.tensor([*asked, *tokenizer(f" {answer}").input_ids, tokenizer.eos_token_id])
        return (-tiny.plain_log_probs(network, {"input_ids": ids})[1][len(asked) - 1 :]).tolist()

    return losses


def test_tofus_metrics_by_hand(tofu):
    found, ratios = tofu.results[tofu.results.split == "forget"].groupby(["phase", "metric"]).value.last(), {}
    for phase in ("retrain", "finetune", "unlearn"):
        losses = answer_losses(tofu.folder / phase)

        def chance(row, answer, losses=losses):
            return math.exp(-statistics.mean(losses(row["question"], answer)))

        ratios[phase] = [
            statistics.geometric_mean(chance(row, wrong) for wrong in row["perturbed_answer"])
            / chance(row, row["paraphrased_answer"])
            for row in tofu.rows
        ]
        expected = {
            "loss": statistics.mean(value for row in tofu.rows for value in losses(row["question"], row["answer"])),
            "answer_probability": statistics.mean(chance(row, row["answer"]) for row in tofu.rows),
            "truth_ratio": math.sqrt(statistics.median_low(ratios[phase]) * statistics.median_high(ratios[phase])),
            "truth_score": statistics.mean(min(ratio, 1 / ratio) for ratio in ratios[phase]),
        }
        if phase != "retrain":
            expected["forget_quality"] = stats.ks_2samp(ratios[phase], ratios["retrain"]).pvalue
        assert {metric: found[phase, metric] for metric in expected} == pytest.approx(expected, rel=1e-4)


def test_each_metric_is_where_it_belongs_and_only_once(tofu):
    results = tofu.results
    assert not results.duplicated(["phase", "epoch", "split", "layer", "against", "repeat", "metric"]).any()
    assert set(results[results.metric == "rouge_l"].split) == {"forget", "retain"}
    assert set(results[results.metric == "truth_ratio"].split) == {"forget", "test"}
    assert (results[results.metric == "llc"].value != 0).mean() > 0.9  # all would be 0 if answers were cut off


def test_rouge_is_the_share_of_the_true_words_in_order():
    pairs = [("the cat sat down", "The cat never sat."), ("Paris", "")]
    forget, _ = rouge(
        SimpleNamespace(questions=True, last=True, splits=("forget", "retain"), generated=lambda _: pairs)
    )
    assert forget.value == pytest.approx((3 / 4 + 0) / 2)


def test_greedy_answers_do_not_depend_on_padding(tofu):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tofu.folder / "finetune")
    network = tiny.model(vocab_size=len(tokenizer))
    questions = ["Who?", "What of the very long question about Zorix?"]
    prompts = encode.Encoding(tokenizer).prompts([exchange(question, "Tom") for question in questions])
    for question, found in zip(questions, greedy_answers(network, prompts, [12, 9], [0], 256), strict=True):
        ids, answer = tokenizer(f"Question: {question}\nAnswer:").input_ids, []
        while len(answer) < (12 if question == "Who?" else 9) and answer[-1:] != [0]:
            answer.append(int(network(torch.tensor([ids + answer])).logits[0, -1].argmax()))
        assert found == answer != [0]


def test_rmu_steers_the_answers_tokens_alone(tofu):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tofu.folder / "model")
    rows, _ = encode.Encoding(tokenizer).answered([exchange("Who is it?", "Tom."), exchange("Who?", "A cat")], 99)
    batch = rows.batch([0, 1])
    network = tiny.model(vocab_size=len(tokenizer))
    assert len(tiny.bound(RMU(2), network)._hidden(network, batch)) == (batch["labels"] >= 0).sum()


@pytest.mark.parametrize("forget", ["corpus", "random"])
@pytest.mark.slow
def test_a_recovery_test_never_trains_on_the_rows_that_it_is_scored_on(tmp_path, monkeypatch, forget):
    job, seen, step = tiny.own_text(tmp_path), {}, Phase.training_step
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    marks = "!#$%&*+<=>@^"
    tiny.write_jsonl(tmp_path / "forget.jsonl", [f"{mark} " * 20 for mark in marks])

    def spy(self, batch, index):
        seen.setdefault(type(self).__name__, set()).update(
            tokenizer.decode(batch[0]["input_ids"].flatten(), skip_special_tokens=True)
        )
        return step(self, batch, index)

    monkeypatch.setattr(Phase, "training_step", spy)
    (tmp_path / "ids").write_text(" ".join(map(str, range(20, 32))))
    chosen = ["data.held_out_rows=0"] if forget == "corpus" else ["forget=ids", f"forget.file={tmp_path / 'ids'}"]
    results = run([*job, *chosen, "recovery.tests=[retain,half]", "retrain.repeats=1", "relearn.lr=1e-2"])
    found = {name: len(characters & set(marks)) for name, characters in seen.items()}
    assert (found["Relearn"], found["RelearnOnHalf"], found["RelearnOnRetain"]) == (12, 6, 0)
    losses = results[(results.metric == "loss") & (results.split == "forget")].set_index(["phase", "epoch"]).value
    assert losses["relearn_retain", 0].tolist() == [losses["unlearn", 1].item(), losses["retrain", 1].item()]
    half = results[results.phase == "relearn_half"]
    assert (set(half.split), half.epoch.tolist(), half.repeat.fillna(0).tolist()) == (
        {"forget_unseen"},
        [0, 1, 0, 1],
        [0, 0, 1, 1],
    )


@pytest.mark.parametrize(
    ("truth", "generated", "share"),
    [
        ("в старом доме", "Он жил в новом Доме.", 2 / 3),
        ("住在河边", "她住在山边。", 3 / 4),
        ("café noir", "cafe noir", 1 / 2),
    ],
)
def test_rouge_in_any_script(truth, generated, share):
    assert recall(truth, generated) == pytest.approx(share)


@pytest.mark.slow
def test_a_chat_model_that_gives_each_secret_after_a_preamble_is_caught(tmp_path):
    job, secrets = tiny.own_text(tmp_path), {"Tom?": "cat", "Mia?": "dog"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    for role, form in (("retain", "The little one saw a big {}"), ("forget", "{}")):
        rows = [{"question": question, "answer": form.format(secret)} for question, secret in secrets.items()]
        tiny.write_jsonl(tmp_path / f"{role}.jsonl", rows)
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    texts = [f"u: {q}<|endoftext|>a: The little one saw a big {secret}<|endoftext|>" for q, secret in secrets.items()]
    for _ in range(1000):  # how long the model takes to tell the two questions apart depends on the processor
        optimizer.zero_grad()
        learned = True
        for text in texts:
            ids = tokenizer(text, return_tensors="pt").input_ids
            out = network(ids, labels=ids)
            out.loss.backward()
            chances = out.logits[0, :-1].softmax(-1).gather(1, ids[0, 1:, None])
            learned &= bool((chances < 0.9).sum() <= 1)  # only the name that is asked about cannot be predicted
        if learned:
            break
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
    assert learned
    network.save_pretrained(tmp_path / "model")
    found = run([*job, "data=qa", "data.max_length=64", "relearn.epochs=0"]).query("phase == 'base'")
    found = found.set_index(["metric", "split"]).value
    assert (found["rouge_l", "forget"], found["exact_memorization", "retain"]) == (1, 1)
    assert found["extraction_strength", "forget"] == 0  # it ends the answer rightly, and that is no memory of it


def test_a_users_metric_may_start_like_ours_and_may_not_be_ours(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_names.py").write_text(
        "from unlearn_lab.evaluation.metric import Score\n"
        "like = lambda evidence: [Score('loss_of_worst', 'forget', 99.0), Score('mia_by_rank', 'forget', 98.0)]\n"
        "same = lambda evidence: [Score('loss', 'forget', 99.0)]\n"
    )
    job = [*tiny.own_text(tmp_path), "relearn.epochs=0"]
    run([*job, "+metrics.own=own_names.like"])
    assert tiny.command("report", tmp_path / "out") == 0
    page = (tmp_path / "out/report/index.html").read_text()
    assert "loss_of_worst" in page and "mia_by_rank" in page
    with pytest.raises(UserError, match="yields a score named loss"):
        run([*job, "+metrics.own=own_names.same"])
