"""Classifiers, selected forget sets, KGA and the comparison with retraining, through the pipeline."""

import json
from collections import Counter, defaultdict
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from scipy.spatial.distance import jensenshannon

from unlearn_lab import load_results, load_verdicts, run
from unlearn_lab.data import reviews
from unlearn_lab.errors import UserError
from unlearn_lab.job.prepare import prepare
from unlearn_lab.job.splits import Splits
from unlearn_lab.methods.kga import KGA
from unlearn_lab.phases.phase import Phase
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of

ROWS = [{"text": row["text"], "label": row["label"]} for row in reviews.generate(0)["train"][:80]]
KGA_SHORT = ["method=kga", "method.updates_per_epoch=2"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    tiny.save_encoder(folder / "encoder")
    tiny.write_jsonl(folder / "train.jsonl", ROWS)
    (folder / "ids.txt").write_text("\n".join(map(str, range(0, 80, 4))))
    return folder


def job(files, model, out):
    data = ["data=labelled", f"data.train={files / 'train.jsonl'}", "influence.iterations=2", f"output_dir={out}"]
    data.append("show_text=true")
    if model == "1m":
        return [*tiny.DEMO, *data, "data.max_documents=null", "model.pretrained=false", "relearn.epochs=0"]
    return [*tiny.SHORT, *data, f"model={model}", f"model.name={files / 'encoder'}", "relearn.epochs=0"]


def forget_set(out):
    return pd.read_json(max(out.rglob("forget_set.jsonl"), key=lambda path: path.stat().st_mtime_ns), lines=True)


@pytest.mark.parametrize("forget", ["random", *map(tiny.slow, ["influential", "high_loss", "class_matched", "ids"])])
@pytest.mark.parametrize("model", [tiny.slow("1m"), tiny.long("distilbert"), "distilbert-frozen"])
def test_every_method_runs_on_every_kind_of_model_and_forget_set(files, model, forget):
    chosen = [f"forget={forget}", f"forget.file={files / 'ids.txt'}" if forget == "ids" else "forget.count=6"]
    for method in (["method=ga"], ["method=npo"], ["method=rmu", "method.layer=2"], KGA_SHORT):
        overrides = [*job(files, model, files / model), *chosen, *method]
        if model == "distilbert-frozen" and "method=rmu" in method:
            with pytest.raises(UserError, match="frozen encoder has none"):
                run(overrides)
            continue
        results = run(overrides)
        assert set(results.status) == {"finished"}
        assert np.isfinite(results.value).all()
        assert results.query("metric == 'js_divergence' and split == 'forget'").value.item() > 0
    saved = forget_set(files / model)
    assert len(saved) == (20 if forget == "ids" else 6)
    assert saved[["text", "label"]].to_dict("records") == [ROWS[row] for row in saved.row]


@pytest.mark.slow
def test_kga_runs_on_a_forget_corpus_and_shares_the_original(tmp_path):
    run([*tiny.DEMO, f"output_dir={tmp_path}"])
    results = run([*tiny.DEMO, *KGA_SHORT, f"output_dir={tmp_path}"])
    assert tiny.computed(tmp_path) == {"helper", "unlearn", "relearn", "evaluation"}
    assert set(results.status) == {"finished"}


def test_no_forget_or_extra_row_reaches_the_retrained_model(files, tmp_path, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "encoder")
    number = {tuple(tokenizer(row["text"]).input_ids): i for i, row in enumerate(ROWS)}
    seen, step = defaultdict(set), Phase.training_step

    def spy(self, batches, index):
        for stream, batch in enumerate(batches):
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True):
                seen[type(self).__name__, stream].add(number[tuple(ids[mask].tolist())])
        return step(self, batches, index)

    monkeypatch.setattr(Phase, "training_step", spy)
    request = ["forget=ids", f"forget.file={files / 'ids.txt'}"]
    run([*job(files, "distilbert", tmp_path), *request, *KGA_SHORT, "retrain.repeats=2"])
    forget, extra, original = set(range(0, 80, 4)), seen["KGA", 2], seen["Finetune", 0]
    sizes = {role: found["rows"] for role, found in tiny.last_record(tmp_path)["provenance"]["data"].items()}
    assert (len(original), len(extra), sum(sizes.values())) == (sizes["train"], sizes["extra"], 80)
    assert seen["KGA", 0] == forget < original
    assert not extra & original
    assert seen["Retrain", 0] == original - forget >= seen["KGA", 1]
    for helper, own in (("ForgetHelper", forget), ("ExtraHelper", extra)):
        assert own < seen[helper, 0]
        assert len(seen[helper, 0] - own) == len(seen[helper, 0] & seen["Retrain", 0]) == 3  # 5% of 42, rounded up


def test_features_and_influence_are_computed_once_and_the_sets_follow_the_scores(files, tmp_path):
    frozen = job(files, "distilbert-frozen", tmp_path)

    def chosen(*overrides):
        run([*frozen, *overrides])
        return forget_set(tmp_path), tiny.computed(tmp_path) & {"features", "influence"}

    large, computed = chosen("forget=influential", "forget.count=12")
    assert computed == {"features", "influence"}
    scores = np.load(next(tmp_path.glob("store/influence/*/scores.npz")))["scores"]
    np.testing.assert_allclose(large.score, np.sort(scores)[::-1][:12])
    assert tiny.last_record(tmp_path)["forget_set"]["classes"] == Counter(large.label)
    lowest, computed = chosen("forget=influential", "forget.count=5", "forget.tail=lowest")
    assert computed == set()
    np.testing.assert_allclose(lowest.score, np.sort(scores)[:5])
    matched, computed = chosen("forget=class_matched", "forget.count=12")
    assert computed == set()
    assert Counter(matched.label) == Counter(large.label)
    assert set(matched.row) != set(large.row)
    assert (
        chosen("forget=influential", "seed=1")[1]
        == chosen("forget=influential", "influence.damping=1")[1]
        == {"influence"}
    )
    assert all("classifier" in name for name in tiny.weights(tmp_path, "finetune"))


def test_the_gaps_are_those_of_the_stored_models(files, tmp_path):
    overrides = ["retrain.repeats=3", "llc=quick", "finetune.lr=0.02", "unlearn.lr=0.01", "forget.count=8"]
    results = run([*job(files, "distilbert-frozen", tmp_path), *overrides])
    batch = transformers.AutoTokenizer.from_pretrained(files / "encoder")(
        forget_set(tmp_path).text.tolist(), padding=True, return_tensors="pt", return_token_type_ids=False
    )

    def predictions(kind):
        for path in sorted(tmp_path.glob(f"store/{kind}/*/epoch-1.safetensors")):
            network = transformers.AutoModelForSequenceClassification.from_pretrained(files / "encoder", num_labels=2)
            network.load_state_dict(tiny.load_file(path), strict=False)
            with torch.no_grad():
                yield network(**batch).logits.double().softmax(-1)

    def js(*pairs):
        return pytest.approx(np.mean([jensenshannon(p, q, axis=1) ** 2 for p, q in pairs]), rel=1e-3)

    (original,), (unlearned,), retrained = (list(predictions(kind)) for kind in ("finetune", "unlearn", "retrain"))
    last = results.query("phase == 'unlearn' and split == 'forget'")
    value = last.groupby("metric").value.first()
    assert value.gap == js(*((unlearned, other) for other in retrained))
    assert value.gap_do_nothing == js(*((original, other) for other in retrained))
    assert value.gap_floor == js(*((retrained[i - 1], retrained[i]) for i in range(3)))
    assert last.query("metric == 'js_divergence' and against == 'original'").value.item() == js((unlearned, original))
    truth = torch.tensor((forget_set(tmp_path).label == "positive").tolist())
    assert value.accuracy == (unlearned.argmax(1) == truth).double().mean().item()

    llc = results.query("metric == 'llc' and split == 'forget'")
    assert set(llc.layer) == set(results.query("metric == 'weight_cosine'").layer) == {"head"}
    assert value.llc_gap == pytest.approx((llc[llc.phase == "retrain"].value - value.llc).abs().mean())


@pytest.mark.slow
def test_a_whole_classifier_has_llcs_for_each_block(files, tmp_path):
    results = run([*job(files, "distilbert", tmp_path), "llc=quick", "llc.chains=2", "retrain.repeats=1"])
    llc = results.query("metric == 'llc' and split == 'retain'").pivot(index="layer", columns="phase", values="value")
    assert list(llc.index) == ["1", "2", "3", "all"]
    distance = results.query("metric == 'llc_gap' and split == 'retain'")
    assert distance.health.item() in ("descending", "unconverged")
    assert distance.value.item() == pytest.approx(np.sqrt(np.mean((llc.unlearn - llc.retrain)[:3] ** 2)))


def test_the_papers_schedule_ends_with_its_warm_up_and_its_test_figures_are_labelled(files, tmp_path, monkeypatch):
    rates, step = [], KGA.training_step

    def spy(self, batches, index):
        rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return step(self, batches, index)

    monkeypatch.setattr(KGA, "training_step", spy)
    small = [
        "unlearn.epochs=10",
        "unlearn.warmup=5",
        "method.updates_per_epoch=2",
        "method.stop_at=0",
        "retrain.repeats=1",
    ]
    paper = ["experiment=influence_paper", f"data.test={files / 'train.jsonl'}"]
    results = run([*job(files, "distilbert-frozen", tmp_path), *paper, *small, "finetune.epochs=9", "finetune.lr=0.01"])
    assert rates == pytest.approx([0, 1e-5, 2e-5, 3e-5, 4e-5, 0])
    accuracy = results.query("metric == 'accuracy' and split == 'test'")
    assert set(accuracy.phase[accuracy.health == "selected_on_test"]) == {"retrain", "unlearn"}


def test_kga_stops_once_its_gap_has_closed(files, tmp_path):
    overrides = [
        "method=kga",
        "method.updates_per_epoch=3",
        "method.stop_at=0.5",
        "unlearn.epochs=30",
        "unlearn.lr=1e-3",
    ]
    results = run([*job(files, "distilbert-frozen", tmp_path), *overrides, "finetune.lr=0.02", "forget.count=8"])
    gaps, first = (results[results.metric == name].value.to_numpy() for name in ("kga_gap", "kga_first_gap"))
    assert len(gaps) < 30
    assert list(gaps <= 0.5 * first) == [False] * (len(gaps) - 1) + [True]


def test_a_diverged_classifier_has_no_accuracy(files, tmp_path):
    results = run([*job(files, "distilbert-frozen", tmp_path), "unlearn.lr=1e30"])
    assert set(results.query("phase == 'unlearn' and metric == 'accuracy'").health) == {"diverged"}


def test_a_sweep_ends_with_a_verdict_for_each_job(files, tmp_path, capfd):
    sweep = ["-m", "method=ga,npo", "forget=random,high_loss", "retrain.repeats=2"]
    assert tiny.command(*job(files, "distilbert-frozen", tmp_path), *sweep) == 0
    *_, first, second, third, fourth = (part.partition("\n")[0] for part in capfd.readouterr().out.split("\n\n"))
    labels, words = zip(*(line.split(": ") for line in (first, second, third, fourth)), strict=True)
    assert list(labels) == [f"{method}, forget={kind}" for method in ("ga", "npo") for kind in ("random", "high_loss")]
    assert sorted(words) == sorted(load_verdicts(tmp_path).verdict)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("forget.file", "80", "names row 80, but the training rows are numbered from 0 to 79"),
        ("forget.file", "-1", "names row -1"),
        ("data.test", json.dumps({"text": "a", "label": "neutral"}), "the label 'neutral', and training has only"),
        ("data.train", json.dumps({"text": "a"}), "no column of labels"),
        ("data.train", json.dumps({"text": "a", "label": 1}), "two classes or more"),
    ],
)
def test_rows_that_do_not_fit_are_refused_before_any_work(files, tmp_path, name, content, message):
    (tmp_path / "given.jsonl").write_text(content)
    overrides = [*job(files, "distilbert-frozen", tmp_path), *["forget=ids"] * (name == "forget.file")]
    with pytest.raises(UserError, match=message):
        run([*overrides, f"{name}={tmp_path / 'given.jsonl'}"])
    assert not (tmp_path / "store").exists()


@pytest.mark.slow
def test_the_published_encoder_finds_the_flipped_reviews_by_their_loss(tmp_path):
    overrides = ["model=distilbert-frozen", "forget=high_loss", "forget.count=30", "finetune.epochs=6"]
    run([*tiny.SHORT, *overrides, f"output_dir={tmp_path}"])
    accuracy = load_results(tmp_path).query("phase == 'finetune' and metric == 'accuracy' and split == 'test'").value
    assert accuracy.iloc[-1] > 0.8
    assert forget_set(tmp_path).flipped.mean() > 0.5


def test_no_subject_lies_in_both_halves_of_the_forget_rows(tmp_path):
    (job,) = jobs_of(parse([*tiny.SHORT, "model=llama-tiny", "data=people", f"output_dir={tmp_path}"]))
    splits = Splits(prepare(job, "command"))
    seen, unseen = ({*splits.documents(half).group} for half in ("forget_seen", "forget_unseen"))
    assert (len(seen), len(unseen), seen & unseen) == (25, 25, set())


def test_the_halves_of_selected_rows_get_other_keys_when_their_subjects_change(tmp_path):
    overrides = [*tiny.own_text(tmp_path), f"data.forget={tmp_path / 'named.csv'}", "forget=random", "forget.count=4"]
    keys = []
    for subjects in ("aabbccdd", "abcdabcd"):
        rows = pd.DataFrame({"text": [f"The story number {n}." for n in range(8)], "who": [*subjects]})
        rows.to_csv(tmp_path / "named.csv", index=False)
        (job,) = jobs_of(parse([*overrides, "data.group_column=who"]))
        keys.append(Splits(prepare(job, subjects), selection=Mock()).sources(["forget_seen"])[0])
    assert keys[0] != keys[1] and keys[0]["train"] == keys[1]["train"]
