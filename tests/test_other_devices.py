"""The numbers on another device are those on the CPU: on a stand-in everywhere, and on a GPU with `make test-gpu`."""

import copy

import elsewhere
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from release.jobs import METHODS

from unlearn_lab import Sampler, anchored_profile, influence_scores, layer_profile, load_results, run
from unlearn_lab.data import stories
from unlearn_lab.evaluation import compare
from unlearn_lab.evaluation.predictions import predict
from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.methods import graddiff, npo, rmu, simnpo, undial
from unlearn_lab.models.fast.modules import accelerate
from unlearn_lab.models.half_precision import keep_narrow
from unlearn_lab.models.rounding import round_weights
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks.kinds import task_for


def losses(model, other, rows, device):
    found = []
    for method in (graddiff.GradDiff(), npo.NPO(0.1, 1, "kl"), rmu.RMU(2), simnpo.SimNPO(), undial.UNDIAL()):
        tiny.bound(method, accelerate(copy.deepcopy(model)), other)
        loss = method.loss(rows.batch([0, 1], device), rows.batch([2, 3], device))
        loss.backward()
        found += [loss.item(), sum(p.grad.norm().item() for p in method.model.parameters() if p.grad is not None)]
    return found


def measurements(model, other, rows, device):
    task = task_for(model)
    found = [*predict(model, task, rows).losses, *row_losses(model, task, rows, other, 2)]
    found += [*compare.js_divergence(model, other, task, rows), *compare.weight_gaps(model, other)["cosine"].values()]
    return [*found, *row_losses(round_weights(model, 4), task, rows)]


def profiles(model, other, rows, device):
    return layer_profile(model, rows, Sampler(chains=2, draws=2, batch_size=2)).value


def influences(model, other, rows, device):
    return influence_scores(model, rows, rows, solver="pcg", damping=1.0, iterations=2)


@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
@pytest.mark.parametrize(
    ("work", "family"),
    [(losses, "llama"), (measurements, "narrow"), (measurements, "distilbert"), tiny.slow(losses, "distilbert")]
    + [tiny.slow(work, "gpt_neo") for work in (profiles, influences)],
)
def test_no_tensor_is_made_on_the_wrong_device(work, family):
    def on(device):
        models = [tiny.model(family.replace("narrow", "llama"), seed) for seed in (0, 1)]
        models = [keep_narrow(model.bfloat16()) if family == "narrow" else model for model in models]
        return work(
            *(elsewhere.moved(model, device) for model in models), Rows.collect(tiny.records(family), text=True), device
        )

    with elsewhere.device() as device:
        far = on(device)
    room = 0.05 if work is profiles else 1e-3  # an LLC is a small difference of two losses
    np.testing.assert_allclose(far, on(torch.device("cpu")), rtol=room, atol=1e-4)


def test_the_stand_in_sees_a_misplaced_tensor():
    with elsewhere.device() as device, pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device=device) + torch.ones(2)


BFLOAT16 = ["trainer.precision=bf16-mixed", "model.dtype=bfloat16", "unlearn.clip=1", "finetune.clip=1"]


@pytest.mark.slow
def test_every_method_the_llcs_and_an_audit_run_in_bfloat16(tmp_path):
    job = [*tiny.own_questions(tmp_path), "finetune.lr=1e-2", "unlearn.lr=1e-3", "relearn.epochs=0", "verdict.tests=[]"]
    llcs = [*tiny.ANCHORED, "llc=quick", "llc.chains=2", "llc.splits=[forget]", "llc.when=ends"]
    for method, own in METHODS.items():
        results = run([*job, *BFLOAT16, f"method={method}", *own, *llcs * (method == "npo")])
        assert results.query("metric in ('loss', 'llc', 'llc_anchored')").value.notna().all()
    wide, narrow = (run([*job, *more]).query("metric == 'loss'").value.tolist() for more in ([], BFLOAT16))
    assert narrow != wide == pytest.approx(narrow, rel=0.01)
    tiny.own_text(tmp_path)
    tiny.save_language_model(tmp_path / "other", seed=1)
    tiny.write_jsonl(tmp_path / "holdout.jsonl", stories.generate(0)["forget"][20:40])
    files = [f"--{role}={tmp_path / role}.jsonl" for role in ("forget", "retain", "holdout")]
    audit = [
        "audit",
        "--original",
        tmp_path / "model",
        "--unlearned",
        tmp_path / "other",
        *files,
        "--out",
        tmp_path / "audit",
    ]
    tests = [
        "verdict.always=true",
        "verdict.steps=1",
        "verdict.lora_rank=2",
        "logger=none",
        "report=false",
        "llc.draws=2",
    ]
    assert tiny.command(*audit, *BFLOAT16[:2], *llcs, *tests) == 0
    assert {"llc", "llc_anchored"} <= set(load_results(tmp_path / "audit").metric)
    assert any(tmp_path.glob("audit/store/recovery/*/losses-3.npz"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
def test_the_anchored_llcs_of_another_device_are_within_one_standard_error():
    """They are not equal, since rounding turns the Fisher matrix's flat eigenvectors, and so the chains' draws."""

    def on(device):
        model, rows = elsewhere.moved(tiny.model("gpt_neo"), device), Rows.collect(tiny.records("gpt_neo"), text=True)
        return anchored_profile(model, rows, localization=1e4, chains=2, draws=4, max_steps=8, factor_tokens=64)

    near = on(torch.device("cpu"))
    with elsewhere.device() as device:
        far = on(device)
    assert ((far.value - near.value).abs() <= np.hypot(far.stderr, near.stderr)).all()


def whole_job(folder, *more):
    """Run every phase, attack and estimator, and return the results and the verdict's per-row values."""
    job = [o for o in tiny.own_questions(folder) if "rounding" not in o]
    for role, names in (("forget", "ABCD"), ("retain", "EFGH"), ("holdout", "IJKL")):
        rows = [{"question": f"Who is {n}o {n}ash?", "answer": "the cat sat " * (1 + ord(n) % 3)} for n in names]
        tiny.write_jsonl(folder / f"{role}.jsonl", rows)
    job += [f"data.holdout={folder / 'holdout.jsonl'}", "data.extra_rows=0", "method=npo", "retrain.repeats=1"]
    job += [f"{phase}.dropout=false" for phase in ("finetune", "relearn")] + ["relearn.epochs=1"]
    job += [*tiny.ANCHORED, "llc=quick", "llc.chains=2", "llc.draws=2", "llc.splits=[forget]", "llc.when=ends"]
    job += ["anchored.localization=1e8"]  # so strong that no chains are needed, which `profiles` runs
    job += ["verdict.tests=[relearn,patch,round,sample,prompt]", "verdict.always=true", "verdict.steps=1"]
    results = run([*job, "verdict.batch_size=4", "evaluation.max_generated=1", "evaluation.max_new_tokens=2", *more])
    rows = pd.read_parquet(next(folder.glob("out/runs/*/*/rows.parquet")))
    assert {*rows.test} >= {"relearn", "patch_forward", "patch_backward", "round", "sample", "prompt"}
    assert {*results.dropna(subset="value").metric} >= {"llc", "llc_anchored", "js_divergence", "weight_cosine"}
    return results, rows


def assert_alike(ours, theirs, room):
    """Another device has other random numbers, so what is sampled is not compared."""
    mine, right = (r.query("metric in ('loss', 'js_divergence', 'weight_cosine')").value for r, _ in (ours, theirs))
    np.testing.assert_allclose(mine, right, rtol=room, atol=room / 10)
    np.testing.assert_allclose(*(rows.query("test != 'sample'").value for _, rows in (ours, theirs)), rtol=room)


@pytest.mark.slow
def test_a_whole_job_on_a_device_with_no_float64(tmp_path):
    near = whole_job(tmp_path / "near")  # first: transformers breaks if it builds its first model on the stand-in
    with elsewhere.jobs():
        far = whole_job(tmp_path / "far")
    assert tiny.last_record(tmp_path / "far/out")["provenance"]["device"] == "meta"
    assert_alike(far, near, 1e-3)


def test_the_stand_in_has_no_float64():
    with elsewhere.device() as device, pytest.raises(AssertionError, match="float64"):
        torch.ones(2, device=device).double()


GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


def on_a_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not GPU, reason="there is no GPU")(test))


@on_a_gpu
@pytest.mark.parametrize("more", [[], ["unlearn.lora_rank=2"], BFLOAT16, ["trainer.devices=2"]], ids=str)
def test_a_whole_job_on_a_gpu_has_the_values_of_the_cpu(tmp_path, more):
    if "trainer.devices=2" in more and torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    gpu = whole_job(tmp_path / "gpu", "trainer.precision=32-true", *more, f"trainer.device={GPU}")
    assert_alike(gpu, whole_job(tmp_path / "cpu", *[o for o in more if "devices" not in o]), 0.02)


@on_a_gpu
@pytest.mark.parametrize("method", METHODS)
def test_each_method_on_a_gpu_has_the_losses_of_the_cpu(tmp_path, method):
    job = [*tiny.own_questions(tmp_path), "finetune.dropout=false", "relearn.epochs=0", "verdict.tests=[]"]
    cpu, gpu = (run([*job, f"method={method}", *METHODS[method], f"trainer.device={one}"]) for one in ("cpu", GPU))
    np.testing.assert_allclose(*(results.query("metric == 'loss'").value for results in (gpu, cpu)), rtol=0.02)


@on_a_gpu
@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
def test_each_estimator_on_a_gpu_agrees_with_the_cpu():
    def on(device):
        model, rows = tiny.model("llama").to(device), Rows.collect(tiny.records("llama"), text=True)
        profiles = layer_profile(model, rows, Sampler(chains=8, draws=8, batch_size=2)), anchored_profile(model, rows)
        return pd.concat(profiles), influences(model, None, rows, device)

    (gpu, scores), (cpu, right) = on(GPU), on("cpu")
    np.testing.assert_allclose(scores, right, rtol=0.02, atol=1e-4)
    assert (abs(gpu.value - cpu.value) <= 5 * np.hypot(gpu.stderr, cpu.stderr) + 0.02 * abs(cpu.value)).all()
