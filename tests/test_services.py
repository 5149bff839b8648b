"""W&B, SLURM, shared file systems and the Hub, against stand-ins that follow their documentation."""

import errno
import fcntl
import json
import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
import submitit
import tiny
import torch
from filelock import Timeout
from submitit.slurm.slurm import _make_sbatch_string

from unlearn_lab import run
from unlearn_lab.errors import UserError
from unlearn_lab.job.devices import devices_of, precision_of
from unlearn_lab.models import hub
from unlearn_lab.store import files
from unlearn_lab.sweep import slurm
from unlearn_lab.sweep.arguments import named_sweep, parse
from unlearn_lab.sweep.compose import _compose, hydra_session, jobs_of
from unlearn_lab.tracking import run as tracking
from unlearn_lab.tracking.workspace import PANELS

ON_SLURM = ["hydra/launcher=slurm", "hydra.launcher.gpus_per_node=1"]


def job_of(*overrides):
    return jobs_of(parse([*overrides]))[0]


@pytest.fixture
def wandb_calls(tmp_path, monkeypatch):
    """The options of each `wandb.init`, which starts nothing. `wandb login` has not been run."""
    import wandb

    calls, settings = [], wandb.Settings(mode="online")
    wandb.sdk.wandb_setup.singleton().settings  # noqa: B018 (W&B reads the environment once, and later tests are offline)

    def init(**options):
        calls.append(options)
        if options["mode"] != "offline" and os.environ.get("NO_NETWORK"):
            raise wandb.errors.CommError("Run initialization has timed out")
        return SimpleNamespace(id="a", offline=options["mode"] == "offline", project_url="")

    wandb.sdk.lib.wbauth.unauthenticate_session()  # W&B keeps a key that an earlier test gave it
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=settings))
    (job := job_of(f"output_dir={tmp_path}")).folder.mkdir(parents=True)
    return lambda: tracking.WandbRun(job).start("inputs") or calls


def test_a_run_is_online_with_the_entry_that_wandb_login_writes(wandb_calls, tmp_path):
    assert wandb_calls()[-1]["mode"] == "offline"
    (tmp_path / "netrc").write_text(f"machine api.wandb.ai\n  login user\n  password {'ab' * 20}\n")
    options = wandb_calls()[-1]
    assert (options["mode"], options["settings"]["finish_timeout"] > 0) == ("online", True)


def test_wandb_mode_is_obeyed_and_a_run_that_finds_no_server_is_kept_offline(wandb_calls, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("NO_NETWORK", "1")
    with pytest.warns(match="kept offline"):
        assert [call["mode"] for call in wandb_calls()] == ["online", "offline"]


def test_each_metric_has_one_axis_and_at_most_one_panel(tmp_path):
    run(
        [
            *tiny.DEMO,
            "logger=wandb",
            "retrain.repeats=1",
            "relearn.epochs=0",
            "verdict.tests=[]",
            f"output_dir={tmp_path}",
        ]
    )
    records = tiny.offline_run(next(tmp_path.glob("wandb/offline-run-*")))
    defined = [
        {key.replace("_", "").lower(): value for key, value in r["metric"].items()} for r in records if "metric" in r
    ]
    axes = {one["name"]: one.get("stepmetric") for one in defined}
    assert (axes["loss/forget"], axes["retrain_1/loss/forget"], len(axes)) == (
        "timeline",
        "retrain_1/epoch",
        len(defined),
    )
    patterns = [shown for panels in PANELS.values() for shown in panels.values() if isinstance(shown, str)]
    assert max(sum(bool(re.search(pattern, name)) for pattern in patterns) for name in axes) == 1


def test_the_batch_script_asks_to_be_requeued():
    with hydra_session():
        more = dict(_compose(["hydra/launcher=slurm"]).hydra.launcher.additional_parameters)
    assert "#SBATCH --requeue\n" in _make_sbatch_string("true", "logs", additional_parameters=more)


def test_gpus_are_asked_for_once():
    with pytest.raises(UserError, match="twice"):
        job_of(*ON_SLURM, "hydra.launcher.gres=gpu:2")
    for gres, count in (("gpu", 1), ("gpu:2", 2), ("gpu:a100", 1), ("gpu:a100:4", 4)):
        assert (
            job_of(*named_sweep(["tofu", ON_SLURM[0], f"hydra.launcher.gres={gres}", "method=ga"])[0]).launcher.gpus
            == count
        )
    with pytest.raises(UserError, match="only 1 GPUs"):
        job_of(*ON_SLURM, "trainer.devices=2")


def test_a_job_that_asked_for_a_gpu_does_not_run_without_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="SLURM was asked for a GPU, but PyTorch sees 0"):
        devices_of(job_of(*ON_SLURM), elsewhere=False, command="")


def test_a_gpu_that_emulates_bfloat16_trains_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert (
        precision_of(job_of("trainer.precision=auto"), torch.device("cuda"), elsewhere=False, command="") == "32-true"
    )


def test_a_job_has_ended_only_in_a_state_that_slurm_calls_final(tmp_path, monkeypatch):
    (squeue := tmp_path / "squeue").write_text(f"#!/bin/sh\ncat {tmp_path / 'listed'}\n")
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    living = ["PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "STOPPED"]
    with slurm.watching_the_queue():
        job = submitit.SlurmJob(tmp_path, "7_1")
        assert not job.done(force_check=True)  # the controller does not answer
        for state in [*living, "PREEMPTED", "CANCELLED", "OUT_OF_MEMORY", "RUNNING"]:
            (tmp_path / "listed").write_text(f"7_0 COMPLETED\n7_1 {state}\n")
            assert (job.done(force_check=True), job.state) == (state not in living, state)
        (tmp_path / "listed").write_text("")
        assert job.done(force_check=True)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_lock_excludes_others_and_does_not_outlive_a_killed_job(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.3)
    with files.locked(path := tmp_path / "a.lock"):
        assert files.is_locked(path)
        with pytest.raises(Timeout), files.locked(path):
            pass
    assert not any(tmp_path.iterdir())
    dies = f"import filelock, os\nwith filelock.SoftFileLease('{path}.lease', lease_duration=0.3): os._exit(0)"
    subprocess.run([sys.executable, "-c", dies], check=True)
    (left,) = tmp_path.iterdir()
    left.write_text(left.read_text().replace(socket.gethostname(), "another-node"))
    with files.locked(path, "a job that was killed"):
        pass


@pytest.fixture
def no_network(monkeypatch):
    """The Hub's address is a port of ours on which nothing listens. Waiting to try again fails the test."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.file_download, "get_hf_file_metadata", pytest.fail)
        yield
    hub._answers.cache_clear()


def test_a_cached_model_loads_without_the_hub_at_the_revision_that_is_recorded(
    tmp_path, monkeypatch, no_network, capfd
):
    job, cache = tiny.own_text(tmp_path), tmp_path / "cache/models--someone--small"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    (cache / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate({"main": "a" * 40, "older": "b" * 40}.items()):
        tiny.save_language_model(cache / "snapshots" / commit, seed)
        (cache / "refs" / branch).write_text(commit)
    job += ["model=hf", "model.name=someone/small", "model.revision=older", "relearn.epochs=0", "verdict.tests=[]"]
    assert set(run(job).model) == {"small"}
    assert "cannot be reached" in capfd.readouterr().out
    assert tiny.last_record(tmp_path / "out")["provenance"]["commits"] == {"someone/small": "b" * 40}
    (cache / "refs/older").write_text("a" * 40)
    assert tiny.command("export", tiny.only_job(tmp_path / "out"), "--out", tmp_path / "exported") == 0
    with pytest.raises(UserError, match="at the revision newer"):
        run([*job, "model.revision=newer"])


def test_a_data_sets_revision_is_asked_for_and_its_commit_recorded(tmp_path, monkeypatch, no_network):
    job, asked = tiny.own_text(tmp_path), []
    rows = datasets.Dataset.from_list(
        [json.loads(line) for line in (tmp_path / "forget.jsonl").read_text().splitlines()]
    )
    rows.save_to_disk(folder := tmp_path / "someone___rows/default/0.0.0" / ("c" * 40))  # as the cache names it

    def load_dataset(*_, revision, **__):
        asked.append((revision, datasets.config.HF_HUB_OFFLINE))
        return datasets.load_from_disk(folder)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    job += ["data.forget=someone/rows", "relearn.epochs=0", "verdict.tests=[]"]
    run([*job, "data.revision={forget:v2}"])
    assert (asked, tiny.last_record(tmp_path / "out")["provenance"]["commits"]) == (
        [("v2", True)],
        {"data.forget": "c" * 40},
    )
    with pytest.raises(UserError, match="the cache has only"):
        run([*job, f"data.revision={'d' * 40}"])
