import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from unlearn_lab import load_results
from unlearn_lab.errors import UserError
from unlearn_lab.sweep.arguments import CONF, GROUPS, named_sweep, parse
from unlearn_lab.sweep.compose import jobs_of


@pytest.mark.slow
def test_a_sweep_shares_stages_and_mirrors_each_jobs_whole_curve(tmp_path, capfd):
    sweep = [
        *tiny.DEMO,
        "llc=quick",
        "logger=wandb",
        "retrain.repeats=1",
        "-m",
        "method=ga,npo",
        f"output_dir={tmp_path}",
    ]
    assert tiny.command(*sweep) == 0
    out, err = capfd.readouterr()
    assert "from the store: pretrain, finetune, retrain 1\n  to compute: unlearn, relearn" in out
    assert f"Results: {tmp_path}" in out
    assert err == ""
    assert len(list(tmp_path.glob("store/finetune/*/entry.json"))) == 1

    results, runs = load_results(tmp_path), sorted(tmp_path.glob("wandb/offline-run-*"))
    assert len(runs) == 2
    groups = set()
    for records in map(tiny.offline_run, runs):
        header = next(record["run"] for record in records if "run" in record)
        groups.add(header["run_group"])
        rows = results[results.job == header["display_name"]]
        assert header["config"]["update"]["choices"]["method"] == rows.method.iloc[0]
        history = [record["history"]["item"] for record in records if "history" in record]
        curve = [point for point in history if "timeline" in point]
        assert [point["timeline"] for point in curve] == [0, 1, 2, 3]
        rows = rows[rows.phase != "retrain"]
        assert [p["loss/forget"] for p in curve] == rows.query("metric == 'loss' and split == 'forget'").value.tolist()
        llc = rows.query("metric == 'llc' and split == 'retain' and layer == '2'")
        assert [p["llc/retain/layer_2"] for p in curve] == llc.value.tolist()
        assert sum("retrain_1/loss/test" in point for point in history) == 1
    assert len(groups) == 1

    assert tiny.command(*sweep, "logger=none") == 0
    again = capfd.readouterr().out
    assert "to compute" not in again
    assert again.count("measurements: 0 computed") == 2
    assert load_results(tmp_path).equals(results)


@pytest.mark.slow
def test_jobs_are_numbered_across_the_grids_of_a_named_sweep(tmp_path, capfd, monkeypatch):
    (tmp_path / "two.yaml").write_text("grids: ['method=ga,none', method=npo]")
    monkeypatch.setattr("unlearn_lab.sweep.arguments.SWEEPS", tmp_path)
    assert tiny.command("sweep", "two", *tiny.DEMO, f"output_dir={tmp_path}") == 0
    assert re.findall(r"Job (\S+):", capfd.readouterr().out) == ["1/3", "2/3", "3/3"]


@pytest.mark.slow
def test_a_diverged_method_is_recorded_and_the_sweep_goes_on(tmp_path, capfd):
    assert (
        tiny.command(*tiny.DEMO, "-m", "unlearn.lr=1e30,1e3,1e-4", "unlearn.weight_decay=0", f"output_dir={tmp_path}")
        == 0
    )
    assert "diverged" in capfd.readouterr().out
    results = load_results(tmp_path)
    assert dict(zip(results["unlearn.lr"], results.status, strict=True)) == {
        1e30: "diverged",
        1e3: "diverged",
        1e-4: "finished",
    }
    after = results[(results.status == "diverged") & results.phase.isin(["unlearn", "relearn"])]
    assert (set(after.phase), set(after.health)) == ({"unlearn"}, {"diverged"})
    assert after.value.isna().all()


def test_a_failed_job_is_named_and_the_sweep_goes_on(tmp_path, capfd):
    assert tiny.command(*tiny.DEMO, "-m", "finetune.lr=1e30,1e-3", f"output_dir={tmp_path}") == 1
    assert "finetune diverged in epoch 1" in capfd.readouterr().out.split("Failed:")[1]
    statuses = [json.loads(path.read_text())["status"] for path in tmp_path.rglob("job.json")]
    assert sorted(statuses) == ["failed", "finished"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("unlearn.lrr=1", "unlearn.lrr is not a setting. Did you mean unlearn.lr?"),
        ("+unlearn.speed=1", "unlearn.speed is not a setting"),
        ("method.layer=2", "method.layer is not a setting"),
        ("+method.speed=1", "method.speed is not a setting"),
        ("method=nope", "The options are: altpo, ceu, disguise,"),
        ("method=ga,npo", "Add -m"),
        ("unlearn.lr=-1", "unlearn.lr=-1: it should be greater than 0"),
        ("finetune.epochs=0", "this one is pretrained on the spot"),
        ("llc.chains=3", "chains must be even"),
        ("method=npo method.beta=0", "method.beta=0"),
        ("method._target_=no.such.Method", "Cannot import"),
        ("-m method=rmu method.layer=2,9", "method.layer=9, but the model has 4 blocks"),
        ("data=text", "data.retain is not set"),
        ("data=text data.retain=é(1).txt data.forget=b.txt", "data.retain=é(1).txt: there is no such file"),
        ("data=tinystories_hp", "give a local copy: data.retain=PATH"),
        ("model.name=nobody/no-model", "give a local copy: model.name=FOLDER"),
        ("model.name=./missing", "no such folder"),
        ("trainer.device=cuda:99", "set trainer.device=cpu"),
        ("model=distilbert data=demo", "is a classifier, and data=demo has no labels"),
        ("data=demo_reviews forget=corpus", "has no forget corpus"),
        ("forget=class_matched", "needs labels"),
        ("forget=random forget.fraction=1", "forget.fraction=1: it should be less than 1"),
        ("forget=random forget.fraction=0.001", "is an empty forget set"),
        ("forget=random forget.count=0", "forget.count=0"),
        ("forget=random forget.count=9999", "leaves none"),
        ("forget=random forget.count=3 forget.fraction=0.1", "Set one of"),
        ("forget=ids", "needs forget.file"),
        ("forget=ids forget.file=missing.txt", "Cannot read forget.file=missing.txt"),
        ("forget=influential influence.solver=newton", "solver must be"),
        ("forget=influential influence.parameters=[nope]", "No parameter matches 'nope'"),
        ("method=kga data.extra_rows=0", "needs extra rows"),
        ("+metrics.mine=no.such.metric", "Cannot import metrics.mine"),
        ("recovery.tests=half relearn.epochs=0", "relearn.epochs, which is 0"),
        ("data=tofu data.forget_split=forget20", "forget01, forget05 or forget10"),
        ("hydra/launcher=slurm trainer.device=cuda", "Set hydra.launcher.gpus_per_node"),
        ("hydra/launcher=slurm hydra.launcher.gpu=1", "not a setting of this launcher"),
        (f"model.name=hf_{'a' * 34}", "holds an access token"),
        ("--frobnicate", "Unknown argument"),
        ("frobnicate", "key=value"),
    ],
)
def test_a_bad_setting_stops_before_any_training(tmp_path, capfd, arguments, message):
    small = tiny.SHORT if "distilbert" in arguments else tiny.DEMO
    assert tiny.command(*small, *arguments.split(), f"output_dir={tmp_path}") == 2
    error = capfd.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 3
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("--cfg=job", 0), ("nope=1", 2), ("llc.draws=0", 2)])
def test_help_and_config_errors_do_not_wait_for_torch(tmp_path, argument, status):
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "unlearn_lab", argument],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert ended.returncode == status
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "hydra" in imported
    assert "torch" not in imported
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("option", [f"{g}={f.stem}" for g in GROUPS for f in sorted((CONF / g).glob("*.yaml"))])
@pytest.mark.slow
def test_every_option_composes(option, monkeypatch):
    monkeypatch.setenv("UNLEARN_LAB_DATA", "copies")
    needs = {
        "model=hf": ["model.name=mine"],
        "data=text": ["data.retain=a", "data.forget=b"],
        "data=labelled": ["data.train=a"],
    }
    needs["data=qa"] = needs["data=text"]
    needs |= {"forget=ids": ["forget.file=a"], "forget=class_matched": ["data=sst2"]}
    (job,) = jobs_of(parse([option, *needs.get(option, [])]))
    group, _, name = option.partition("=")
    assert job.choices[group] == name.replace("hf", "mine").replace(
        "anchored", "quick"
    )  # so its jobs average with those


def test_the_papers_experiment_has_the_papers_settings():
    jobs = jobs_of(parse(["-m", "experiment=geometry_paper", "model=1m,8m,28m", "method=rmu,npo"]))
    assert [job.method["layer"] for job in jobs[::2]] == [3, 4, 5]
    assert [job.model.name for job in jobs[::2]] == [f"roneneldan/TinyStories-{size}M" for size in (1, 8, 28)]
    assert {(job.method["c"], job.method["alpha"]) for job in jobs[::2]} == {(100, 100)}
    assert {(job.method["beta"], job.method["retain_weight"]) for job in jobs[1::2]} == {(0.1, 0)}
    for job in jobs:
        phases = [(p.epochs, p.lr, p.batch_size, p.schedule) for p in (job.finetune, job.unlearn, job.relearn)]
        assert phases == [(5, 1e-5, 32, "constant"), (5, 5e-5, 16, "constant"), (5, 5e-5, 16, "constant")]
        llc, data = job.llc, job.data
        assert (llc.chains, llc.draws, llc.step_size, llc.localization, llc.batch_size) == (4, 200, 1e-5, 100, 32)
        assert (llc.n_beta, llc.burn_in, llc.max_length, job.model.pretrained) == ("by_size", 0, None, True)
        assert (data.max_documents, data.max_length, data.min_length) == (50000, 2048, 128)


def test_a_users_config_named_like_a_built_in_is_refused(tmp_path, capfd):
    (tmp_path / "method").mkdir()
    (tmp_path / "method" / "ga.yaml").write_text("_target_: mine.GA")
    assert tiny.command("-cd", tmp_path) == 2
    assert "Rename it" in capfd.readouterr().err


def test_the_retraining_papers_experiment_has_its_settings():
    grid = ["model=distilbert,distilbert-frozen", "data=sst2,trec", "method=kga,ga"]
    for job in jobs_of(parse(["-m", "experiment=influence_paper", *grid])):
        tune, solver = job.finetune, job.influence
        assert (tune.lr, tune.epochs) == (3e-4 if job.model.frozen else 5e-5, 3 if job.choices["data"] == "sst2" else 6)
        assert (tune.batch_size, tune.schedule, tune.weight_decay, tune.clip) == (16, "linear", 0, 1)
        assert (solver.target, solver.solver, solver.scale, solver.depth) == ("test", "lissa", 1e4, "rows")
        assert (job.method.get("direction"), job.unlearn.warmup) in [("reversed", 500), (None, 0)]


@pytest.mark.parametrize(
    ("name", "more", "count"),
    [
        ("geometry_paper", ["hydra/launcher=slurm", "hydra.launcher.partition=gpu"], 9),
        ("influence_paper", ["model=distilbert-frozen", "data=trec", "seed=4"], 12),
        ("detectors", ["seed=3"], 9),
        ("tofu", [], 9),
        ("geometry_study", ["seed=0"], 4),
        ("retraining_study", ["seed=0", "forget.fraction=0.1"], 16),
    ],
)
def test_a_named_sweep_composes_and_takes_further_overrides(name, more, count, monkeypatch):
    monkeypatch.setenv("UNLEARN_LAB_DATA", "my copies")
    jobs = [job for line in named_sweep([name, *more]) for job in jobs_of(parse(line))]
    assert len({job.folder for job in jobs}) == count
    assert {job.launcher.gpus for job in jobs} == {name == "geometry_paper"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data=tinystories_oz", "Set UNLEARN_LAB_DATA to the folder that holds tinystories/train.jsonl.gz"),
        ("data.max_documents={train:0}", "data.max_documents.train=0: it should be greater than 0"),
    ],
)
def test_an_error_starts_with_its_cause(override, message, monkeypatch):
    monkeypatch.delenv("UNLEARN_LAB_DATA", raising=False)
    with pytest.raises(UserError, match=f"^{message}"):
        jobs_of(parse([override]))


@pytest.mark.parametrize(("more", "status"), [([], 0), (["--help"], 0), (["nope"], 2)])
def test_asking_for_the_list_of_sweeps_is_no_error(more, status, capfd):
    assert tiny.command("sweep", *more) == status
    assert "geometry_study" in capfd.readouterr()[bool(status)]


def test_the_geometry_study_trains_as_the_paper_does(monkeypatch):
    monkeypatch.setenv("UNLEARN_LAB_DATA", "copies")
    papers = jobs_of(parse(["-m", "experiment=geometry_paper", "method=ga,rmu,npo"]))
    (ga, npo), rmu, _ = (jobs_of(parse(line)) for line in named_sweep(["geometry_study", "seed=0"]))
    (pythia,) = named_sweep(["geometry_study_pythia", "seed=0"])
    for jobs in ([ga, *rmu, npo], jobs_of(parse(pythia))):
        for ours, paper in zip(jobs, papers, strict=True):
            same = ("finetune", "unlearn", "method", *["relearn"] * (ours in (ga, npo)))
            assert [getattr(ours, key) for key in same] == [getattr(paper, key) for key in same]
            assert (ours.llc.n_beta, ours.llc.localization) == (paper.llc.n_beta, paper.llc.localization)


def test_forms_of_settings_that_users_type():
    typed = ["output_dir=~/my results", "influence.parameters=classifier.*", "trainer.precision=32"]
    (job,) = jobs_of(parse([*typed, "experiment=geometry_paper", "data=demo", "method=rmu"]))
    assert (job.output_dir, job.influence.parameters) == (Path.home() / "my results", ("classifier.*",))
    assert (job.trainer.precision, job.method["c"], job.unlearn.lr) == ("32-true", 100, 5e-5)
