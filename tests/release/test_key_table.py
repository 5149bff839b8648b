"""Each row of the table in docs/store.md, tried on the folder that the first release wrote."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import transformers
from pydantic import create_model
from release import golden, jobs, relock

import unlearn_lab
from unlearn_lab import config, run
from unlearn_lab.config.additions import ADDED
from unlearn_lab.job.corrections import CORRECTIONS, Correction
from unlearn_lab.report.cells import cells_of
from unlearn_lab.results.load import job_folders, stored_jobs
from unlearn_lab.store.code import LOCK
from unlearn_lab.sweep import compose
from unlearn_lab.sweep.arguments import CONF

OUT = Path("outputs")
SCALED = jobs.STORED["own with imports"]
FROM_UNLEARNING = {"unlearn", "relearn", "evaluation"}


def computed(*overrides, for_the_verdict=False):
    run(overrides)
    return tiny.computed(OUT, for_the_verdict)


def seeds_averaged(method, folder=OUT):
    return sorted(len(cell.jobs) for cell in cells_of(stored_jobs(job_folders(folder))) if cell.method == method)


def replace_in(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))
    sys.modules.pop(Path(path).stem, None)


def test_the_lock_is_of_todays_source():
    assert json.loads(LOCK.read_text()) == relock.fingerprints(), "Run `make lock`."


@pytest.mark.slow
@pytest.mark.long
def test_an_edit_in_a_checkout_counts_until_a_release_locks_it(released):
    package = shutil.copytree(Path(unlearn_lab.__file__).parent, released / "checkout" / "unlearn_lab")
    shutil.copytree(CONF, package.with_name("conf"))
    environment = os.environ | {"PYTHONPATH": f"{package.parent}:{golden.HERE.parent}", "PYTHONDONTWRITEBYTECODE": "1"}

    def python(*arguments):
        subprocess.run([sys.executable, *arguments], env=environment, check=True, timeout=200)

    def computed_there():
        python("-m", "unlearn_lab", *jobs.STORED["classifier"])
        return tiny.computed(OUT, for_the_verdict=False)

    replace_in(package / "methods/npo.py", "_retain_term", "_kept")
    assert computed_there() == {"unlearn"}  # to the same weights or nearly, so the measurements may stand
    (package / "mine.py").write_text("SCALE = 1\n")
    replace_in(package / "methods/npo.py", "\nclass NPO", "\nimport unlearn_lab.mine\nclass NPO")
    assert computed_there() == {"unlearn"}
    (package / "mine.py").write_text("SCALE = 2\n")
    assert computed_there() == {"unlearn"}
    replace_in(package / "job/training.py", "Lower it.", "Try a lower one.")
    assert computed_there() >= {"finetune", "retrain", "unlearn"}

    (package / "models/speedups.py").rename(package / "models/faster.py")
    for path in (path for path in package.rglob("*.py") if "models.speedups import" in path.read_text()):
        replace_in(path, "models.speedups import", "models.faster import")
    python("-c", "import json; from release import relock as r; r.LOCK.write_text(json.dumps(r.fingerprints()))")
    shutil.rmtree(OUT)
    Path("pruned").rename(OUT)
    assert computed_there() == set()


def test_an_added_setting_changes_nothing_at_its_default(released, monkeypatch):
    unlearn = create_model("Later", __base__=config.Job.model_fields["unlearn"].annotation, noise=(float, 0.0))
    monkeypatch.setattr(compose, "Job", create_model("Job", __base__=config.Job, unlearn=(unlearn, ...)))
    monkeypatch.setitem(ADDED, "unlearn.noise", 0.0)
    folders = job_folders(OUT)
    assert (computed(*jobs.OWN), job_folders(OUT)) == (set(), folders)
    assert tiny.last_record(OUT)["settings"]["unlearn"]["noise"] == 0
    assert "unlearn" in computed(*jobs.OWN, "+unlearn.noise=0.1")
    assert len(job_folders(OUT)) == len(folders) + 1


def add_a_measurement(monkeypatch):
    """As a release would: a default metric, which needs a forward pass that no earlier job made."""
    Path("coarse.py").write_text(
        "from unlearn_lab.evaluation.metric import Score\n"
        "def coarse(evidence):\n"
        "    yield Score('coarse_loss', 'forget', evidence.predictions('forget', 3).losses.mean())\n"
    )
    validated = compose._validated

    def with_metric(settings, facts):
        return validated(settings | {"metrics": settings["metrics"] | {"coarse": "coarse.coarse"}}, facts)

    monkeypatch.setattr(compose, "_validated", with_metric)
    monkeypatch.setitem(ADDED, "metrics.coarse", "coarse.coarse")


@pytest.mark.slow
def test_an_added_measurement_is_computed_alone_and_seeds_still_average(released, monkeypatch):
    add_a_measurement(monkeypatch)
    folders = job_folders(OUT)
    run([*jobs.OWN, "seed=1"])
    (cell,) = (cell for cell in cells_of(stored_jobs(job_folders(OUT))) if cell.method == "halved")
    assert (len(cell.jobs), cell.has("loss"), cell.has("coarse_loss")) == (2, True, False)
    assert cell.partial_metrics == ["coarse_loss", "exact_memorization", "extraction_strength"]  # these were corrected

    assert (computed(*jobs.OWN), len(job_folders(OUT))) == ({"evaluation"}, len(folders) + 1)
    (cell,) = (cell for cell in cells_of(stored_jobs(job_folders(OUT))) if cell.method == "halved")
    assert cell.end("coarse_loss", "unlearn", "forget").dof == 1


def test_an_added_measurement_skips_a_pruned_epoch_with_a_note(released, monkeypatch, capfd):
    add_a_measurement(monkeypatch)
    results = run([*jobs.OWN, "output_dir=pruned"]).query("phase == 'unlearn' and split == 'forget'")
    assert results.epoch[results.metric == "coarse_loss"].tolist() == [2]
    assert results.epoch[results.metric == "loss"].tolist() == [1, 2]
    assert "Note: The earlier epochs of unlearn have been pruned" in capfd.readouterr().out
    assert tiny.computed(Path("pruned")) == {"evaluation"}


@pytest.mark.slow
def test_a_correction_reruns_its_step_in_the_jobs_that_the_fault_touched(released, monkeypatch, capfd):
    run([*jobs.OWN, "seed=1"])
    monkeypatch.setitem(CORRECTIONS, "sign", Correction(("unlearn",), lambda setup: setup.method.__name__ == "Halved"))
    assert computed(*SCALED) == set()
    assert {"unlearn", "relearn"} <= computed(*jobs.OWN) <= FROM_UNLEARNING
    assert "in a corrected fault (sign)" in capfd.readouterr().out
    assert seeds_averaged("halved") == [1, 1]  # a corrected job is not averaged with a faulty one


@pytest.mark.slow
def test_the_lock_is_refused_when_numbers_move_under_the_same_keys(tmp_path, monkeypatch):
    lock = tmp_path / "code.lock"
    lock.write_text("as it was")
    monkeypatch.setattr(relock, "fingerprints", dict)
    monkeypatch.setattr(relock, "LOCK", lock)
    monkeypatch.setattr("unlearn_lab.methods.ga.GradientAscent.loss", lambda s, f, r: s.task.mean_loss(s.model, f))
    recorded = []
    monkeypatch.setattr(golden, "record", recorded.append)
    (refusal,) = relock.relock(["text ga"])
    assert ("moved under the same keys" in refusal, lock.read_text(), recorded) == (True, "as it was", [])

    monkeypatch.setitem(CORRECTIONS, "sign", Correction(("unlearn",), lambda setup: True))
    assert (relock.relock(["text ga"]), lock.read_text(), len(recorded)) == ([], "{}\n", 1)


@pytest.mark.slow
def test_an_edit_to_a_users_method_reruns_that_method_alone(released, capfd):
    replace_in("mine/halved.py", "- self.weight *", "- 2 * self.weight *")
    assert computed(*SCALED) == set()
    assert computed(*jobs.OWN) == FROM_UNLEARNING
    assert capfd.readouterr().out.count("is computed again, since it differs from the stored unlearn/") == 1
    replace_in("mine/scale.py", "2", "3")
    sys.modules.pop("scaled")
    assert computed(*SCALED) == {"unlearn", "evaluation", "llc"}


def test_an_edit_to_a_users_metric_changes_its_values_and_trains_nothing(released):
    def worst():
        return run(jobs.OWN).query("metric == 'worst_row_loss'").value.to_numpy()

    before = worst()
    replace_in("mine/worst.py", "losses.max()", "losses.max() + 1")
    assert worst() == pytest.approx(before + 1)
    assert tiny.computed(OUT, for_the_verdict=False) == set()


@pytest.mark.parametrize("name", ["own", "stories", "frozen"])
@pytest.mark.slow
def test_a_default_that_transformers_adds_changes_nothing(released, monkeypatch, name):
    to_dict, added = transformers.PreTrainedConfig.to_dict, {"rope_style": "plain"}
    monkeypatch.setattr(transformers.PreTrainedConfig, "to_dict", lambda config: added | to_dict(config))
    assert computed(*jobs.STORED[name]) == set()
    added |= {f"later_{number}": number for number in range(5)}  # the store now has the config itself
    assert computed(*jobs.STORED[name]) == set()


@pytest.mark.slow
def test_a_users_change_to_a_models_config_counts(released):
    replace_in("lm/config.json", '"window_size": 4', '"window_size": 3')
    assert "finetune" in computed(*jobs.OWN)
