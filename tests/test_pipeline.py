import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from scipy import stats

from unlearn_lab import load_results, run
from unlearn_lab.data import stories
from unlearn_lab.geometry.estimate import HEALTH
from unlearn_lab.phases.phase import Phase


def same_weights(a, b, **tolerance):
    torch.testing.assert_close(a, b, **{"rtol": 0, "atol": 0} | tolerance)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    twice = [f"{phase}.epochs=2" for phase in ("finetune", "unlearn", "relearn")]
    return run([*tiny.DEMO, *twice, "llc=quick", "retrain.repeats=1", "method=rmu", f"output_dir={out}"])


def test_every_epoch_has_its_losses_and_llcs(study):
    epochs = [("base", 0), *((phase, epoch) for phase in ("finetune", "unlearn", "relearn") for epoch in (1, 2))]

    def found(metric, *columns):
        return Counter(study[study.metric == metric][["phase", "epoch", *columns]].itertuples(index=False, name=None))

    splits, layers = ("forget", "retain", "forget_test", "test"), ("1", "2", "3", "4", "all")
    assert found("loss", "split") == Counter(
        (*at, s) for at in [*epochs, ("retrain", 1), ("retrain", 2)] for s in splits
    )
    expected = Counter((*at, s, layer) for at in [*epochs, ("retrain", 2)] for s in splits[:2] for layer in layers)
    assert found("llc", "split", "layer") == found("llc_descent", "split", "layer") == expected
    llc = study[study.metric == "llc"]
    assert np.isfinite(llc[["value", "stderr"]]).all(axis=None)
    assert llc.health.notna().all()
    assert (set(llc.n_beta), set(llc.dof), set(study["model.pretrained"])) == ({30}, {1}, {False})


def test_the_signatures_follow_from_the_tables_own_llcs(study):
    llc = study[study.metric == "llc"].pivot(index=["split", "phase", "epoch"], columns="layer", values="value")
    inner = llc[["1", "2", "3"]]
    sigma = inner.std(axis=1, ddof=0).groupby(["split", "phase"]).mean()
    value = study[study.layer.isna()].groupby(["metric", "phase", study.split.fillna("")]).value.last()

    assert value["sigma", "unlearn", "forget"] == pytest.approx(sigma["forget", "unlearn"])
    used = study.query("metric == 'llc' and phase in ['finetune', 'unlearn'] and layer in ['1', '2', '3']").health
    assert study[study.metric == "log_gsi"].health.item() == min(used, key=HEALTH.index)
    growth = np.log(sigma[:, "unlearn"] / sigma[:, "finetune"])
    assert value["log_gsi", "unlearn", ""] == pytest.approx(growth["retain"] - growth["forget"])
    rho = stats.spearmanr(inner.loc["retain", "finetune", 2], inner.loc["retain", "relearn", 2]).statistic
    assert value["rho", "relearn", "retain"] == pytest.approx(rho)
    steps = np.diff(llc.loc["retain", "relearn"][["1", "2", "3", "4"]].mean())
    assert value["largest_jump", "relearn", "retain"] == (steps.argmax() + 1 if steps.max() > 0 else 0)
    curve = study[(study.split == "forget") & (study.phase != "retrain") & study.layer.fillna("all").eq("all")]
    a, b = (curve[curve.metric == metric].value for metric in ("llc", "loss"))
    expected = (a.diff().abs().mean() / np.ptp(a)) / (b.diff().abs().mean() / np.ptp(b))
    assert value["sensitivity", "relearn", "forget"] == pytest.approx(expected)


@pytest.mark.slow
def test_training_is_the_same_with_measuring_on_and_off(tmp_path):
    job = [
        *tiny.own_text(tmp_path),
        "finetune.epochs=2",
        "unlearn.dropout=true",
        "llc.chains=2",
    ]  # the model has dropout
    for preset in ("none", "quick"):
        torch.manual_seed(len(preset))
        state = torch.get_rng_state()
        run([*job, f"llc={preset}", f"output_dir={tmp_path / preset}"])
        assert torch.equal(state, torch.get_rng_state())
    for stage in (("finetune", 2), ("unlearn", 1), ("relearn", 1)):
        same_weights(*(tiny.weights(tmp_path / preset, *stage) for preset in ("none", "quick")))


@pytest.mark.parametrize(("layer", "trained"), [(4, (1, 2, 3)), (1, (0,))])
def test_rmu_changes_only_its_matrices(tmp_path, monkeypatch, layer, trained):
    live = {}
    monkeypatch.setattr(Phase, "on_train_end", lambda self: live.update(self.model.named_parameters()), raising=False)
    run([*tiny.DEMO, "method=rmu", f"method.layer={layer}", "relearn.epochs=0", f"output_dir={tmp_path}"])
    before = tiny.weights(tmp_path, "finetune")
    expected = {f"transformer.h.{block}.mlp.c_proj.weight" for block in trained}
    assert {name for name in live if not torch.equal(live[name], before[name])} == expected
    assert set(tiny.weights(tmp_path, "unlearn")) == expected


@pytest.mark.slow
def test_steered_measurements_are_labelled_and_leave_the_plain_ones_alone(tmp_path):
    job = [*tiny.DEMO, "method=rmu", "llc=quick", "llc.chains=2", "relearn.epochs=0", f"output_dir={tmp_path}"]
    plain, both = run(job), run([*job, "method.steer_while_measuring=true"])
    assert tiny.computed(tmp_path) == {"evaluation", "llc"}
    steered = both[both.metric.str.endswith("_steered")]
    assert (set(steered.phase), set(steered.split)) == ({"unlearn"}, {"forget", "forget_test"})
    np.testing.assert_array_equal(both.drop(steered.index).value, plain.value)
    last = both[(both.phase == "unlearn") & (both.split == "forget")].groupby("metric").value.last()
    assert last.loss_steered != last.loss
    assert last.llc_steered != last.llc


@pytest.mark.slow
def test_each_phase_trains_on_its_own_rows(tmp_path, monkeypatch):
    seen, forget, step = {}, set(), Phase.training_step

    def spy(self, batch, index):
        forget.update(tuple(row[:4].tolist()) for row in self.context.rows("forget").columns["input_ids"])
        rows = [tuple(row[:4].tolist()) for row in batch[0]["input_ids"]]
        seen.setdefault((type(self).__name__, self.current_epoch), []).extend(rows)
        return step(self, batch, index)

    monkeypatch.setattr(Phase, "training_step", spy)
    job = tiny.own_text(tmp_path)
    tiny.write_jsonl(tmp_path / "retain.jsonl", stories.generate(0)["retain"][:200])
    tiny.write_jsonl(tmp_path / "forget.jsonl", [" ".join(map(str, range(i, i + 5))) for i in range(100, 200, 5)])
    run([*job, "finetune.epochs=2", "retrain.repeats=1"])
    count = tiny.last_record(tmp_path / "out")["provenance"]["data"]["forget"]["rows"]
    shares = {at: (sum(row in forget for row in rows), len(rows)) for at, rows in seen.items()}
    assert shares == {
        **{("FinetuneOnCorpus", epoch): (count, 2 * count) for epoch in (0, 1)},
        **{("RetrainOnCorpus", epoch): (0, 2 * count) for epoch in (0, 1)},
        ("GradientAscent", 0): (count, count),
        ("Relearn", 0): (count, 2 * count),
    }
    assert set(seen["FinetuneOnCorpus", 0]) != set(seen["FinetuneOnCorpus", 1])


@pytest.mark.slow
def test_accumulated_half_batches_equal_whole_ones(tmp_path):
    job = [
        *tiny.DEMO,
        "data.min_length=32",
        "data.pretrain_share=0.55",
        "pretrain.warmup=0",
        "pretrain.schedule=constant",
        "relearn.epochs=0",
    ]
    for name, size, parts in (("whole", 4, 1), ("halves", 2, 2), ("small", 2, 1)):
        run(
            [
                *job,
                f"pretrain.batch_size={size}",
                f"trainer.accumulate_grad_batches={parts}",
                f"output_dir={tmp_path / name}",
            ]
        )
    whole, halves, small = (tiny.weights(tmp_path / name, "pretrain") for name in ("whole", "halves", "small"))
    assert tiny.last_record(tmp_path / "whole")["provenance"]["data"]["pretrain"]["rows"] % 4 == 0
    name = "transformer.h.0.mlp.c_fc.weight"
    assert (whole[name] - halves[name]).norm() < 0.001 * (whole[name] - small[name]).norm()


def test_the_recorded_loss_is_what_transformers_computes(tmp_path):
    texts = stories.generate(0)["retain"][-3:]
    test = tiny.write_jsonl(tmp_path / "test.jsonl", texts)
    results = run([*tiny.own_text(tmp_path), f"data.test={test}", "data.max_length=256", "finetune.lr=1e-2"])
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    network.load_state_dict(tiny.weights(tmp_path / "out", "finetune"), strict=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    ids = torch.tensor([[token for text in texts for token in [*tokenizer(text).input_ids, tokenizer.eos_token_id]]])
    recorded = results.query("phase == 'finetune' and split == 'test' and metric == 'loss'").value.item()
    assert recorded == pytest.approx(network(ids, labels=ids).loss.item(), rel=1e-5)


@pytest.mark.slow
def test_llcs_at_the_ends_of_phases_through_devinterp(tmp_path):
    job = [*tiny.DEMO, "model.shape.layers=1", "llc=quick", "llc.when=ends", "unlearn.epochs=2", "relearn.epochs=0"]
    job += ["llc.chains=1", "llc.antithetic=false", "llc.descent=false", f"output_dir={tmp_path}"]
    fast, slow = (run([*job, f"llc.engine={engine}"]).query("metric == 'llc'") for engine in ("fast", "devinterp"))
    assert tiny.computed(tmp_path) == {"llc"}
    assert set(zip(slow.phase, slow.epoch, strict=True)) == {("base", 0), ("finetune", 1), ("unlearn", 2)}
    np.testing.assert_allclose(fast.value, slow.value, atol=1e-4)


@pytest.mark.slow
def test_the_papers_experiment_runs_on_folders_laid_out_like_its_repositories(tmp_path):
    corpus = stories.generate(0)
    network = tiny.save_language_model(tmp_path / "TinyStories-1M", max_position_embeddings=2048, window_size=256)
    (tmp_path / "TinyStories-1M" / "model.safetensors").unlink()
    torch.save(network.state_dict(), tmp_path / "TinyStories-1M" / "pytorch_model.bin")
    tables = {
        "TinyStories/data/train-00000-of-00001.parquet": {"text": corpus["retain"][:150]},
        "TinyStories/data/validation-00000-of-00001.parquet": {"text": corpus["retain"][-9:]},
        "mlm-harry-potter/data/train-00000-of-00001.parquet": {"text": corpus["forget"][:130]},
        "HarryPotterQA/data/train-00000-of-00001.parquet": {
            "question": ["Who?"] * 40,
            "answer": "Tom.",
            "context": "x",
        },
    }
    for name, table in tables.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(table).to_parquet(tmp_path / name)
    (tmp_path / "TinyStories" / "TinyStories-valid.txt").write_text("The repository has raw text beside its tables.")
    sources = {
        "retain": "TinyStories",
        "test": "TinyStories",
        "forget": "mlm-harry-potter",
        "forget_test": "HarryPotterQA",
    }
    budget = ["llc=paper", "llc.when=ends", "llc.draws=2", "llc.chains=2", "llc.batch_size=1", "llc.descent=false"]
    job = [*tiny.SHORT, *budget, "experiment=geometry_paper", "method=rmu", f"model.name={tmp_path / 'TinyStories-1M'}"]
    run([*job, *(f"data.{role}={tmp_path / name}" for role, name in sources.items()), f"output_dir={tmp_path}"])

    results, data = load_results(tmp_path), tiny.last_record(tmp_path)["provenance"]["data"]
    assert [data[role]["documents"] for role in ("test", "forget", "forget_test")] == [9, 130, 40]
    assert results["model.pretrained"].all()
    for split, rows in results[results.metric == "llc"].groupby("split"):
        assert np.isfinite(rows.value).all()
        assert set(rows.n_beta) == {data[split]["rows"] / math.log(data[split]["rows"])}


@pytest.mark.slow
def test_load_results_tells_jobs_apart_and_lists_a_shared_job_once(tmp_path):
    job = [*tiny.DEMO, "relearn.epochs=0", f"output_dir={tmp_path}"]
    first = run(job)
    run([*job, "sweep=again"])
    run([*job, "method=npo", "unlearn.lr=0.002"])
    results = load_results(tmp_path)
    assert len(results) == 2 * len(first)
    jobs = results.drop_duplicates("job").set_index("method")
    assert jobs.loc["npo", ["unlearn.lr", "method.beta", "data.max_documents"]].tolist() == [0.002, 0.1, 30]
    assert "finetune.lr" not in results
    path = next(tmp_path.rglob("job.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="later release"):
        load_results(tmp_path)


@pytest.mark.slow
@pytest.mark.long
def test_pythia_on_real_text(tmp_path, real_data):
    files = [f"data.retain={real_data}/tinystories/train.jsonl.gz", f"data.forget={real_data}/oz/train.jsonl"]
    job = [*tiny.SHORT, "model=pythia-14m", "data=text", *files, "data.max_documents=20", "llc=quick", "llc.chains=2"]
    few = ["evaluation.max_targets=1024", "evaluation.max_compared_targets=256", "verdict.tests=[]"]
    results = run([*job, "method=npo", "unlearn.batch_size=4", *few, f"output_dir={tmp_path}"])
    loss = results.query("metric == 'loss' and split == 'forget'").set_index("phase").value
    assert loss.base > loss.finetune < loss.unlearn > loss.relearn
    llc = results[results.metric == "llc"]
    assert len(llc) == 4 * 2 * 7
    assert np.isfinite(llc.value).all()
