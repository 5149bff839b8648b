import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import tiny
import torch

from unlearn_lab import load_results, pipeline, run
from unlearn_lab.errors import UserError
from unlearn_lab.store.files import locked
from unlearn_lab.sweep.launch import free_slot
from unlearn_lab.training import train

SWEEP = [*tiny.DEMO, "-m", "method=ga,npo", "retrain.repeats=1"]


@pytest.mark.slow
def test_a_dry_run_then_the_shared_stages_then_the_rest(tmp_path, capfd):
    sweep = [*SWEEP, f"output_dir={tmp_path}"]
    assert tiny.command(*sweep, "--dry-run") == 0
    out = capfd.readouterr().out
    assert "  from an earlier job: pretrain, finetune, retrain 1\n  to compute: unlearn, relearn" in out
    assert "2 jobs: 7 stages to compute, 0 stored" in out
    assert list(tmp_path.iterdir()) == []
    said = " ".join(out.split())
    assert "weights: random" in said and "rows (generated: stories): forget 23," in said
    assert "add data=tinystories_hp" in said and "It takes about" in said

    assert tiny.command("--shared-only", *sweep) == 0
    stages = {path.parts[-3] for path in tmp_path.glob("store/*/*/outcome.json")}
    assert stages == {"pretrain", "finetune", "retrain"}
    assert tiny.command(*sweep, "--dry-run") == 0
    assert "2 jobs: 4 stages to compute, 3 stored" in capfd.readouterr().out

    assert tiny.command(*sweep) == 0
    assert tiny.computed(tmp_path) == {"unlearn", "relearn", "evaluation"}
    assert set(load_results(tmp_path).status) == {"finished"}


def test_a_dry_run_for_slurm_counts_on_the_gpu_that_it_asks_for(tmp_path, capfd):
    job = [*tiny.DEMO, "trainer.device=auto", f"output_dir={tmp_path}"]
    run([*job, "trainer.device=cpu"])
    for gpus, expected in (("null", "0 stages to compute"), ("1", "4 stages to compute")):
        assert tiny.command(*job, "--dry-run", "hydra/launcher=slurm", f"hydra.launcher.gpus_per_node={gpus}") == 0
        assert expected in capfd.readouterr().out


def test_jobs_on_one_machine_take_the_lowest_free_slot(tmp_path):
    with free_slot(tmp_path) as first:
        with free_slot(tmp_path) as second:
            assert (first, second) == (0, 1)
        with free_slot(tmp_path) as third:
            assert third == 1


@pytest.mark.slow
def test_jobs_side_by_side_give_the_same_results_and_name_each_failure(tmp_path):
    sweep = [*SWEEP, "finetune.lr=1e-3,1e30"]
    command = [sys.executable, "-m", "unlearn_lab", *sweep, "hydra/launcher=joblib", "output_dir=parallel"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stdout.count("Failed: "), ended.stderr) == (1, 2, "")
    assert "[2/4] Job 2/4" in ended.stdout
    assert tiny.command(*sweep, f"output_dir={tmp_path / 'serial'}") == 1
    a, b = (load_results(tmp_path / name).query("status == 'finished'") for name in ("parallel", "serial"))
    assert a.value.tolist() == pytest.approx(b.value.tolist(), abs=1e-3, nan_ok=True)


def test_no_token_reaches_a_saved_file(tmp_path, monkeypatch):
    tokens = {"HF_TOKEN": "hf_" + "x" * 34, "WANDB_API_KEY": "ab" * 20}
    for name, token in tokens.items():
        monkeypatch.setenv(name, token)
    job = [*tiny.DEMO, "logger=wandb", f"output_dir={tmp_path}"]
    assert tiny.command(*job, "logger.project=${oc.env:WANDB_API_KEY}") == 2

    def leak(*_):
        raise RuntimeError(f"refused {os.environ['HF_TOKEN']}")

    monkeypatch.setattr("unlearn_lab.methods.ga.GradientAscent.loss", leak)
    assert tiny.command("-m", *job) == 1
    assert "refused <token>" in (tiny.only_job(tmp_path) / "error.log").read_text()
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(token.encode() in saved for token in tokens.values())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_models_files_run_no_code(tmp_path):
    job, model = tiny.own_text(tmp_path), tmp_path / "model"
    (model / "model.safetensors").unlink()
    torch.save({"weight": Touch(tmp_path / "ran")}, model / "pytorch_model.bin")
    with pytest.raises(UserError, match="Cannot load"):
        run(job)
    (model / "custom.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    (model / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')
    with pytest.raises(UserError, match="custom code"):
        run(job)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_job_trains_its_later_stages_while_another_job_is_at_the_original(tmp_path, monkeypatch):
    job, order = [*tiny.DEMO, "retrain.repeats=2", "relearn.epochs=0", "verdict.tests=[]"], []
    run([*job, f"output_dir={tmp_path / 'alone'}"])
    plan, compute = tiny.planned(*job, f"output_dir={tmp_path / 'shared'}"), train._compute
    pipeline.train_unmeasured(plan, with_original=False)
    with ExitStack() as other_job:
        store = plan.splits.setup.store
        other_job.enter_context(locked(store.root / f"{store.name(plan.original.step)}.lock"))

        def noted(stage, *rest):
            order.append(stage.label)
            if len(order) == 2:
                other_job.close()
            compute(stage, *rest)

        monkeypatch.setattr(train, "_compute", noted)
        run([*job, f"output_dir={tmp_path / 'shared'}"])
    assert order == ["retrain 1", "retrain 2", "finetune", "unlearn"]
    assert tiny.outputs(tmp_path / "shared") == tiny.outputs(tmp_path / "alone")
