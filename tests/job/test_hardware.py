"""What a job does about its device: which it takes, in which precision, and when its memory is too small."""

import json

import pandas as pd
import pytest
import tiny
import torch

from unlearn_lab import load_verdicts, run
from unlearn_lab.errors import Notice
from unlearn_lab.job.devices import devices_of, precision_of
from unlearn_lab.measure.metrics import Metrics
from unlearn_lab.models.base import move_together
from unlearn_lab.models.edits import sharing_copy
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.sweep.launch import ask_for_memory
from unlearn_lab.tasks.causal_lm import LanguageModel


def job_of(*overrides):
    return jobs_of(parse(overrides))[0]


def earlier_job(folder, device):
    (path := folder / f"store/unlearn/{'a' * 24}/entry.json").parent.mkdir(parents=True)
    path.write_text(json.dumps({"settings": {"device": device, "precision": "32-true"}}))


def test_a_gpu_trains_in_bfloat16_unless_that_would_void_stored_results(tmp_path):
    job, gpu = job_of(f"output_dir={tmp_path}"), torch.device("cuda", 0)
    assert [precision_of(job, one, True, "a") for one in (gpu, torch.device("cpu"))] == ["bf16-mixed", "32-true"]
    earlier_job(tmp_path, "cuda")
    with pytest.warns(Notice, match="trainer.precision=auto is faster"):
        assert precision_of(job, gpu, True, "b") == "32-true"
    assert precision_of(job_of(f"output_dir={tmp_path}", "trainer.precision=auto"), gpu, True, "b") == "bf16-mixed"


def test_auto_finds_apples_gpu_unless_that_would_void_stored_results(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert devices_of(job := job_of(f"output_dir={tmp_path}"), False, "a")[0].type == "mps"
    earlier_job(tmp_path, "cpu")
    with pytest.warns(Notice, match="trainer.device=mps is faster"):
        assert devices_of(job, False, "b")[0].type == "cpu"


@pytest.mark.parametrize(("more", "asks"), [([], True), (["hydra.launcher.mem_per_gpu=8G"], False)])
def test_slurm_is_asked_for_a_gpu_jobs_main_memory(more, asks):
    parsed = parse(["hydra/launcher=slurm", "hydra.launcher.gpus_per_node=1", *more])
    ask_for_memory(parsed, jobs_of(parsed)[0], 20)
    assert ("hydra.launcher.mem_gb=30" in parsed.overrides) == asks


def test_two_models_share_their_unchanged_weights_on_a_device():
    other = sharing_copy(one := sharing_copy(tiny.model("llama")))
    other.lm_head.weight.data = other.lm_head.weight.data + 1
    move_together([one, other], torch.device("meta"))
    pairs = zip(one.named_parameters(), other.parameters(), strict=True)
    assert [name for (name, a), b in pairs if a.untyped_storage() is not b.untyped_storage()] == ["lm_head.weight"]


def test_a_job_that_cannot_fit_is_refused_before_it_trains(tmp_path, capfd):
    assert tiny.command(*tiny.own_text(tmp_path), "trainer.memory_gb=0.5") == 2
    assert "does not fit in 0.5 GB" in capfd.readouterr().err and not any(tmp_path.glob("out/store/finetune/*"))


def test_a_failing_measurement_does_not_cost_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(Metrics, "epoch", lambda self, moment: [] if moment.stage is None else 1 / 0)
    assert tiny.command(*tiny.own_text(tmp_path), "verdict.tests=[]") == 1
    assert "ZeroDivisionError" in tiny.last_record(tmp_path / "out")["error"]
    assert any(tmp_path.glob("out/runs/*/*/rows.parquet")) and len(load_verdicts(tmp_path / "out")) == 1


@pytest.mark.slow
def test_work_that_runs_out_of_memory_is_done_in_smaller_batches(tmp_path, monkeypatch, capfd):
    def values(folder):
        small = [f"{phase}.batch_size=2" for phase in ("finetune", "unlearn")] + ["relearn.epochs=0"]
        attack = ["verdict.tests=[relearn]", "verdict.always=true", "verdict.steps=2", "verdict.batch_size=12"]
        run([*tiny.own_questions(folder), *small, *attack, "retrain.repeats=1", "data.extra_rows=0"])
        assert not any(folder.glob("out/store/recovery/*/*.safetensors"))
        return pd.read_parquet(next(folder.glob("out/runs/*/*/rows.parquet")))

    def before_head(task, model, batch):
        if batch["input_ids"].numel() > 300:
            raise torch.OutOfMemoryError
        return plain(task, model, batch)

    right, plain = values(tmp_path / "roomy"), LanguageModel.before_head
    monkeypatch.setattr(LanguageModel, "before_head", before_head)
    found, said = values(tmp_path / "tight"), "".join(capfd.readouterr())
    assert "predictions ran out of memory" in said and "test of unlearn ran out of memory, and is tried again" in said
    assert "relearn" in {*found.test} and [*found.value] == pytest.approx([*right.value], rel=1e-3)
