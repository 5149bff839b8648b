"""A sweep's jobs are composed by a short cut. Each must be the job that Hydra composes from its own overrides."""

import json

import pytest
import tiny

from unlearn_lab.sweep import launch
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of


@pytest.mark.parametrize(
    "grid",
    [
        "method=ga,rmu seed=0,1 unlearn.lr=1e-3,1e-4",
        "finetune.lr=1e-3,2e-3 model=1m,8m llc.splits=[forget],[retain]",
        "model.rmu_layer=2,3 method=rmu method.c=range(1,3) +method.extra=a,null",
        "data=tofu data.forget_split=forget01,forget05 model.pretrained=true,false",
        "data.max_documents={retain:5},{forget:6} llc=quick,none llc.seed=1,2 seed=3",
    ],
)
def test_each_job_of_a_sweep_is_the_job_of_its_overrides(grid):
    swept = jobs_of(parse(["-m", *grid.split()]))
    assert len({job.name for job in swept}) == len(swept) >= 4
    for job in swept:
        assert [job] == jobs_of(parse(job.overrides))


@pytest.mark.parametrize("command", [[], tiny.slow(["tune", "tune.trials=1", "tune.seeds=1", "data.held_out_rows=4"])])
def test_a_sweep_runs_the_jobs_that_were_checked(tmp_path, monkeypatch, command):
    """Only the swept methods have the setting, and a config file is edited while the sweep waits for its launcher."""
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (file := tmp_path / "mine/experiment/mine.yaml").write_text("# @package _global_\nrecovery: {tolerance: 0.5}")
    grid = [*tiny.own_text(tmp_path), "-cd", str(tmp_path / "mine"), "experiment=mine", "relearn.epochs=0"]
    grid += ["-m", "method=npo,simnpo", "method.retain_weight=0.5", "verdict.tests=[]"]

    def edited(*arguments):
        file.write_text(file.read_text().replace("0.5", "0.7"))
        return session(*arguments)

    session = launch.hydra_session
    monkeypatch.setattr(launch, "hydra_session", edited)
    assert tiny.command(*command, *grid) == 0
    ran = [json.loads(path.read_text()) for path in sorted((tmp_path / "out").rglob("job.json"))]
    found = [
        (one["status"], one["settings"]["recovery"]["tolerance"], one["settings"]["method"]["retain_weight"])
        for one in ran
    ]
    assert found == [("finished", 0.5, 0.5)] * 2
