"""Jobs that log to a stand-in for W&B's server, through the real client."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import tiny
from wandb_server import ENTITY, KEY, Server

from unlearn_lab import load_results, load_verdicts

pytestmark = pytest.mark.slow
JOB = [*tiny.DEMO, *tiny.ANCHORED, "llc=anchored", "llc.paper=false", "llc.splits=[forget]", "logger=wandb"]
JOB += [
    "model.shape.layers=2",
    "retrain.repeats=1",
    "unlearn.epochs=2",
    "verdict.tests=[]",
    "anchored.localization=1e7",
]
GATED, LLC = [*JOB, "+metrics.gate=gate.wait"], "llc_anchored/forget/layer_2"
POINTS = ["base 0", "finetune 1", "unlearn 2", "unlearn 3", "relearn 4"]
GATE = """import os, time
def wait(evidence):
    while evidence.phase == "unlearn" and not os.path.exists("open"):
        time.sleep(0.02)
    return []
"""


@pytest.fixture
def server():
    with Server() as found:
        yield found
        found.shutdown()
    assert found.unknown == []


@pytest.fixture
def start(server, tmp_path):
    own = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY, "WANDB_CONFIG_DIR": str(tmp_path / "config")}
    own |= {"WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    for kind in ("FILE_STREAM", "GRAPHQL", "FILE_TRANSFER"):
        own |= {f"WANDB_X_{kind}_RETRY_WAIT_{end}_SECONDS": "0.1" for end in ("MIN", "MAX")}
    own |= {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_SERVICE", *own)}

    def started(*arguments, **more):
        command = [sys.executable, "-m", "unlearn_lab", *arguments]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        return subprocess.Popen(command, cwd=tmp_path, env=own | more, **options)

    return started


def ended(process):
    printed, _ = process.communicate(timeout=200)
    assert process.returncode == 0, printed
    return " ".join(printed.split())


def points(run, metric="loss/forget"):
    return [f"{point['phase']} {point['timeline']}" for point in run.history if metric in point]


def is_whole(run):
    """Whether the run has ended, with each value of each curve once."""
    values = Counter(
        (key, one.get("timeline")) for one in run.history for key in one if "/" in key and "epoch" not in key
    )
    return (run.exit_code, points(run), points(run, LLC), max(values.values())) == (0, POINTS, POINTS, 1)


@pytest.fixture
def paused(server, start, tmp_path):
    """A job that waits in its first epoch of unlearning until the file `open` exists, once the server has the rest."""
    (tmp_path / "gate.py").write_text(GATE)
    process = start(*GATED, WANDB_FINISH_TIMEOUT="2")
    while not any(points(run, LLC) == POINTS[:2] for run in [*server.runs.values()]):
        assert process.poll() is None
        time.sleep(0.02)
    return process


def test_each_job_is_a_run_with_its_history_tables_and_figures_although_the_server_says_429(server, start, tmp_path):
    turns = itertools.count()
    server.refusal = lambda path: 429 if next(turns) % 12 == 3 else None
    assert f"{server.url}/{ENTITY}/unlearn_lab" in ended(start("-m", *JOB, "method=ga,npo"))
    results, verdicts = load_results(tmp_path), load_verdicts(tmp_path).set_index("job").verdict
    assert sorted(run.facts["displayName"] for run in server.runs.values()) == [*verdicts.index]
    for name, run in server.runs.items():
        own = results[
            (results.job == run.facts["displayName"]) & (results.split == "forget") & (results.phase != "retrain")
        ]
        assert is_whole(run) and run.summary["verdict"] == verdicts[run.facts["displayName"]]
        for logged, rows in {
            "loss/forget": "metric == 'loss'",
            LLC: "metric == 'llc_anchored' and layer == '2'",
        }.items():
            assert [point[logged] for point in run.history if logged in point] == pytest.approx(
                [*own.query(rows).value]
            )
        shown = {key: server.uploads[f"{name}/{value['path']}"] for key, value in run.history[-1].items() if "/" in key}
        assert json.loads(shown["tables/verdict"])["data"][0][1].startswith(run.summary["verdict"])
        assert {content[1:4] for key, content in shown.items() if key.startswith("figures/")} == {b"PNG"}
        assert {"tables/evidence", "figures/loss", "figures/anchored_heat_map"} <= shown.keys()
    assert len(server.committed) == 10


def test_a_killed_and_resumed_job_leaves_one_run_with_each_point_once(server, start, paused, tmp_path):
    os.killpg(paused.pid, signal.SIGKILL)
    paused.communicate()
    (tmp_path / "open").touch()
    assert "unlearn goes on from epoch 2" in ended(start(*GATED))
    (run,) = server.runs.values()
    assert is_whole(run) and run.summary["status"] == "finished"


def test_a_server_that_goes_away_costs_no_result_and_a_rerun_sends_the_rest(server, start, paused, tmp_path):
    server.refusal = lambda path: 0
    (tmp_path / "open").touch()
    assert "running its command again sends what the run lacks" in ended(paused)
    (run,) = server.runs.values()
    assert points(run) == POINTS[:2] and {*load_results(tmp_path).status} == {"finished"}
    server.refusal = lambda path: None
    ended(start(*GATED))
    assert len(server.runs) == 1 and is_whole(run)


def test_the_saved_workspace_leads_with_the_verdicts_then_the_llcs_then_retraining(server, start):
    assert f"Workspace: {server.url}/{ENTITY}/mine" in ended(
        start("workspace", "--entity", ENTITY, "--project", "mine")
    )
    (view,) = server.views
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [one["name"] for one in sections[:3]] == ["Verdicts", "Anchored LLC", "Unlearned against retrained"]
    assert "tables/verdict" in json.dumps(sections[0]) and "layer_" in json.dumps(sections[1]["panels"][0])
