"""What the first release stored, and what users wrote against it, under today's code."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import tiny
from release import golden, jobs

from unlearn_lab import load_results, load_verdicts, run
from unlearn_lab.config.additions import Was, added, without_additions
from unlearn_lab.config.dotted import flatten
from unlearn_lab.config.job import BOOKKEEPING
from unlearn_lab.errors import Notice
from unlearn_lab.report.cells import cells_of
from unlearn_lab.results.load import job_folders, stored_job, stored_jobs
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of

PUBLIC = {
    "": "Sampler estimate_llc influence_scores layer_profile load_results run signatures",
    ".cli": "main",
    ".methods.method": "Method Probe",
    ".evaluation.metric": "Score Evidence",
    ".evaluation.compare": "kl",
    ".evaluation.predictions": "subsample",
    ".geometry.estimate": "load_estimates",
    ".phases.phase": "Phase Epoch Context",
    ".errors": "UserError",
    ".config": "NonNegative Positive",
    ".models.rows": "Batch IGNORE",
    ".models.blocks": "block_output blocks mlp_output tapped",
    ".seeds": "derive draw",
}


def entries():
    return {path.parent for path in Path("outputs").glob("store/*/*/entry.json")}


def results():
    return {folder: golden.by_place(stored_job(folder).rows) for folder in job_folders("outputs")}


@pytest.mark.parametrize("pruned", [False, tiny.slow(True)], ids=["whole", "pruned"])
def test_the_same_commands_compute_nothing_again(released, pruned, capfd):
    if pruned:
        shutil.rmtree("outputs")
        Path("pruned").rename("outputs")
    stored, before = entries(), results()
    assert len(before) == len(jobs.STORED)
    untouched = [jobs.in_its_folder(command) for name, command in jobs.STORED.items() if name != "questions"]
    for command in [*untouched, *[jobs.CALIBRATION] * (not pruned)]:
        assert tiny.command(*command) == 0
    new = [json.loads((folder / "entry.json").read_text()) for folder in entries() - stored]
    assert [entry["name"] for entry in new if entry["name"] not in tiny.ADDED_STEPS].count("RelearnOnHalf") == 2
    assert {entry["name"] for entry in new} - tiny.ADDED_STEPS == {"RelearnOnHalf", "predictions"}  # and its scores
    assert entries() >= stored and "computed again" not in capfd.readouterr().out
    moved = {
        folder: golden.moved(golden.kept(golden.unrevised(before[folder], {})), now)
        for folder, now in results().items()
    }
    assert moved == {folder: [] for folder in before}

    run([*jobs.OWN, "seed=1"])
    (own,) = (cell for cell in cells_of(stored_jobs(job_folders("outputs"))) if cell.method == "halved")
    worst = load_results("outputs").query("metric == 'worst_row_loss' and phase == 'unlearn' and epoch == 2")
    assert own.end("worst_row_loss", "unlearn", "forget").value == pytest.approx(
        worst.value[worst.split == "forget"].mean()
    )
    assert len(own.jobs) == 2

    before = entries()
    assert tiny.command("store", "prune", "outputs", "--unclaimed", "--yes") == 0
    gone = [folder.parent.name for folder in before - entries() if folder.parent.name != "evaluation"]
    assert gone == ["relearn"] * 2  # those with the old halves


@pytest.mark.slow
def test_a_job_on_questions_keeps_its_stages_under_the_old_mix_and_its_folder_under_the_new(released):
    command = jobs.STORED["questions"]
    (old,) = (folder for folder in job_folders("outputs") if "_tofu_" in folder.name)
    with pytest.warns(Notice, match="by a definition that has been corrected"):
        before = load_results(old)
    written = (old / "results.csv").read_bytes()
    run([*command, "evaluation.max_generated=0"])
    assert ("finetune" in tiny.computed(Path("outputs")), (old / "results.csv").read_bytes()) == (True, written)
    now = run([*command, "data.mix=even", f"sweep={old.parent.name}"])
    assert (set(now.job), tiny.computed(Path("outputs"))) == ({old.name}, {"evaluation"})
    assert golden.moved(golden.unrevised(golden.by_place(before), {}), golden.by_place(now)) == []


def test_a_new_seed_averages_with_an_old_one_that_was_never_run_again(released):
    run([*jobs.STORED["own with imports"], "seed=1"])
    (cell,) = (cell for cell in cells_of(stored_jobs(job_folders("outputs"))) if cell.method == "scaled")
    assert cell.end("loss", "unlearn", "forget").dof == 1


def test_the_releases_folders_open_whole_and_none_of_its_stages_is_offered(released, capfd):
    lines = sum(len(path.read_text().splitlines()) - 1 for path in Path("outputs").glob("runs/*/*/results.csv"))
    found = load_results("outputs")
    assert (len(found), set(found.status)) == (lines, {"finished", "diverged"})
    assert tiny.command("store", "prune", "outputs") == 0
    assert "no job uses it" not in capfd.readouterr().out
    (job,) = Path("pruned").glob("runs/*/*_rmu_*")
    assert tiny.command("export", job, "--out", "exported") == 0
    assert Path("exported/model.safetensors").exists()


def test_the_releases_folders_get_a_verdict_from_what_they_hold(released):
    found = load_verdicts("outputs")
    assert len(found) == len(jobs.STORED)
    assert set(found.verdict) <= {"damaged", "remembered", "overshot", "undecided"}
    assert found.verdict[found.because.str.contains("diverged")].tolist() == ["damaged"]
    (folder,) = Path("outputs").glob("runs/*/*_rmu_*")
    record, results = json.loads((folder / "job.json").read_text()), pd.read_csv(folder / "results.csv", dtype=object)
    for role in ("forget", "holdout"):
        record["provenance"]["data"][role]["rows"] = 500
    (folder / "job.json").write_text(json.dumps(record))
    for after, word in ((0.9, "remembered"), (0.62, "undecided"), (0.2, "overshot")):
        for phase, value in (("finetune", 0.95), ("retrain", 0.6), ("unlearn", after)):
            results.loc[(results.metric == "mia_loss") & (results.phase == phase), ["value", "stderr"]] = (
                str(value),
                "0.02",
            )
        results.to_csv(folder / "results.csv", index=False)
        assert load_verdicts(folder).verdict.item() == word


@pytest.mark.slow
def test_the_releases_yaml_files_give_the_same_jobs_from_a_users_folder(released):
    needs = {
        "data": ["++data.retain=r", "++data.forget=f"],
        "forget": ["model=distilbert", "data=demo_reviews", "++forget.file=f"],
    }
    files = [path for path in sorted(Path("conf").glob("*/*.yaml")) if path.parent.name != "experiment"]
    assert len(files) > 30
    for path in files:
        Path("copies", path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, Path("copies", path.parent.name, f"my_{path.name}"))
    for path in (path for path in files if not path.stem.startswith("_")):
        group, text = path.parent.name, path.read_text()
        labelled = group == "data" and "labelled" in text + path.stem
        more = ["model=distilbert", "++data.train=t"] if labelled else needs.get(group, []) * (path.stem != "corpus")
        more = ["data=demo_reviews"] if group == "model" and "distilbert" in text else more
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("UNLEARN_LAB_DATA", "copies")
            copy, ours = jobs_of(parse(["-m", "-cd", "copies", f"{group}=my_{path.stem},{path.stem}", *more]))
        if not any(Path("conf/tuned").glob(f"*/*{path.stem}*")):  # those settings go by the file's name
            assert without_additions(copy.settings()) == without_additions(ours.settings()), path


def test_a_copy_of_a_shipped_method_runs_as_a_plug_in(released):
    shutil.copy(golden.HERE / "rmu_of_bb264b2.txt", "mine/my_rmu.py")
    copied = Path("conf/method/rmu.yaml").read_text().replace("unlearn_lab.methods.rmu", "my_rmu")
    Path("mine/method/my_rmu.yaml").write_text(copied)
    values = golden.by_place(run([*jobs.TEXT, "-cd", "mine", "method=my_rmu", "method.layer=2"]))
    assert golden.moved(golden.recorded()["text rmu"][0], values) == []


@pytest.mark.parametrize("module", PUBLIC)
def test_the_released_paths_stay(module):
    assert [name for name in PUBLIC[module].split() if not hasattr(import_module(f"unlearn_lab{module}"), name)] == []


def test_every_setting_that_the_release_lacked_is_listed_as_added(released):
    """Otherwise it would be in the names of the jobs' folders."""
    for name, command in jobs.STORED.items():
        if name != "audit":
            (job,) = jobs_of(parse([*command, *["data.mix=even"] * (name == "questions")]))
            stored = json.loads(next(Path("outputs").glob(f"runs/*/{job.name}/job.json")).read_text())["settings"]
            unnamed = dict.fromkeys(BOOKKEEPING)  # these are in no key and no folder's name
            assert flatten(without_additions(job.settings()) | unnamed) == flatten(stored | unnamed)
    assert not any(key in flatten(stored) for key, mark in added().items() if not isinstance(mark, Was))


def test_a_moved_sweep_of_the_release_keeps_a_stage_that_a_later_job_used_and_gave_up(released, capfd):
    next(Path("outputs").glob("runs/*/*_halved_*")).parent.rename("elsewhere")
    run([*jobs.OWN, "sweep=later"])
    shutil.rmtree(next(Path("outputs").glob("runs/later/*_halved_*")))
    stages = set(Path("outputs").glob("store/unlearn/*"))
    assert tiny.command("store", "prune", "outputs", "--yes") == 0
    assert set(Path("outputs").glob("store/unlearn/*")) == stages


def test_an_added_measurement_skips_a_pruned_epoch_and_keeps_the_folder(released, monkeypatch, capfd):
    """As a release would, this adds a default metric, which needs a forward pass that no earlier job made."""
    Path("coarse.py").write_text(
        "from unlearn_lab.evaluation.metric import Score\n"
        "def coarse(evidence):\n"
        "    yield Score('coarse_loss', 'forget', evidence.predictions('forget', 3).losses.mean())\n"
    )
    monkeypatch.setitem(added(), "metrics.coarse", "coarse.coarse")
    folders = job_folders("pruned")
    (sweep,) = (folder.parent.name for folder in folders if "_halved_" in folder.name)
    results = run([*jobs.OWN, "+metrics.coarse=coarse.coarse", "output_dir=pruned", f"sweep={sweep}"])
    results = results.query("phase == 'unlearn' and split == 'forget'")
    assert results.epoch[results.metric == "coarse_loss"].tolist() == [2]
    assert results.epoch[results.metric == "loss"].tolist() == [1, 2]
    assert "Note: The earlier epochs of unlearn have been pruned" in capfd.readouterr().out
    assert (tiny.computed(Path("pruned")), job_folders("pruned")) == ({"evaluation"}, folders)


@pytest.mark.slow
def test_a_seed_that_a_fault_of_its_model_touched_does_not_average_with_a_new_one(released, monkeypatch):
    monkeypatch.setattr("unlearn_lab.migration.store._has_a_wider_matrix", lambda block: True)
    (command,) = (command for command in jobs.STORED.values() if "method=rmu" in command)
    run([*command, "seed=1"])
    assert [len(cell.jobs) for cell in cells_of(stored_jobs(job_folders("outputs"))) if cell.method == "rmu"] == [1, 1]
