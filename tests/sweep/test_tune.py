"""Searching a method's settings, and the leaderboard that follows."""

import numpy as np
import pandas as pd
import pytest
import tiny

from unlearn_lab import load_results
from unlearn_lab.errors import UserError
from unlearn_lab.report.cells import cells_of
from unlearn_lab.report.leaderboard import Standing, leaderboard
from unlearn_lab.report.table_formats import Table, shown
from unlearn_lab.results.load import job_folders, stored_jobs
from unlearn_lab.results.rows import read_rows
from unlearn_lab.sweep.arguments import CONF, parse
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.sweep.space import Space
from unlearn_lab.training import train as training
from unlearn_lab.verdict.distance import Models
from unlearn_lab.verdict.load import verdict_of


def space(*overrides):
    return Space(jobs_of(parse([*overrides]))[0])


@pytest.mark.slow
def test_every_method_has_a_space_whose_ends_it_accepts():
    methods = ",".join(path.stem for path in CONF.glob("method/*.yaml"))
    assert all(Space(job).ranges for job in jobs_of(parse(["-m", f"method={methods}"])))


def test_a_space_that_does_not_fit_the_method_is_refused():
    for override, message in (
        ("+method._search_.method.gamma=[1]", "not a setting"),
        ("method._search_.unlearn.lr=[-1]", "unlearn.lr"),
    ):
        with pytest.raises(UserError, match=message):
            space("method=npo", "~method._search_.unlearn.lr", f"+{override}")


def test_a_search_finds_a_valley_and_depends_on_its_trials_alone():
    searched, tried = space("unlearn.lr=1e-5"), []
    for _ in range(9):
        values = searched.next(tried)
        tried.append((values, 0.1 + np.log10(values["unlearn.lr"] / 1e-4) ** 2))
    assert (tried[0][0], searched.next(tried[:6])) == ({"unlearn.lr": 1e-5}, tried[6][0])
    assert min(score for _, score in tried) < 0.12


def test_the_distance_is_one_for_the_original_and_grows_with_overshoot_and_damage():
    rng = np.random.default_rng(0)
    retrained = {"forget": rng.normal(2, 0.3, 200), "unseen": rng.normal(2, 0.3, 200), "retain": np.full(9, 0.1)}
    original = retrained | {"forget": retrained["forget"] - 2}

    def score(**changes):
        return Models(retrained | changes, original, [retrained]).distance(0.25).score

    assert (score(forget=original["forget"]), score(forget=rng.permutation(retrained["forget"]))) == (1, 0)
    assert score(forget=retrained["forget"] + 1) == pytest.approx(0.5)
    assert score(retain=retrained["retain"] - np.log(0.75)) == pytest.approx(1)
    assert score(forget=np.full(200, np.nan)) == np.inf


def test_equal_methods_are_seldom_told_apart_and_unequal_ones_are():
    rng = np.random.default_rng(0)

    def told_apart(shift):
        pairs = ([Standing(rng.normal(mean, 0.1, 3), np.zeros(9)) for mean in (1, 1 + shift)] for _ in range(500))
        return np.mean([a.differs_from(b) for a, b in pairs])

    assert told_apart(0) < 0.07 < 0.9 < told_apart(0.6)


def test_a_users_text_stays_text_in_markdown():
    text = Table("", "", "", [{"method": "a|b <i>*c*</i> [d](e) no_trace _f_"}]).markdown()
    assert text.splitlines()[2] == r"| a\|b \<i\>\*c\*\</i\> \[d\](e) no_trace \_f\_ |"


@pytest.mark.slow
def test_a_search_that_is_stopped_trains_no_trial_twice_and_ends_with_a_leaderboard(tmp_path, monkeypatch, capfd):
    trained, fit = [], training._fit

    def spy(stage, *more):
        if len(trained) == 5 and not stopped:
            stopped.append(stage)
            raise KeyboardInterrupt
        trained.append(stage)
        return fit(stage, *more)

    stopped = []
    monkeypatch.setattr(training, "_fit", spy)
    job = [*tiny.own_text(tmp_path), "finetune.lr=1e-2", "retrain.repeats=1", "relearn.epochs=0", "verdict.tests=[]"]
    command = ["tune", "-m", *job, "method=ga,wga", "tune.trials=5", "tune.seeds=2", "report=true"]
    assert [tiny.command(*command) for _ in range(2)] == [130, 0]
    phases = pd.Series([stage.phase for stage in trained]).value_counts().to_dict()
    assert phases == {"finetune": 1, "retrain": 1, "attempt": 10, "unlearn": 4}
    assert not any(tmp_path.glob("out/store/attempt/*/*.safetensors"))

    trials = pd.read_csv(next(tmp_path.glob("out/runs/*/tuning/trials.csv")))
    best = trials.query("search == 'wga' and best").iloc[0]
    assert (best.score, best.overrides in capfd.readouterr().out) == (trials.query("search == 'wga'").score.min(), True)
    cells = cells_of(stored_jobs(job_folders(tmp_path / "out")))
    assert ([len(cell.jobs) for cell in cells], {*load_results(tmp_path / "out")["unlearn.seed"]}) == ([2, 2], {1, 2})
    board = pd.read_csv(next(tmp_path.glob("out/runs/*/report/tables/*leaderboard.csv"))).set_index("method")
    held_out = [Models.of(read_rows(one.folder), 1).distance(0.25).score for one in cells[1].jobs]
    assert board.distance["wga"] == pytest.approx(np.mean(held_out))
    assert board.cost.gt(0).all() and board.groupby("verdict").distance.is_monotonic_increasing.all()
    verdicts = {one: verdict_of(one) for cell in cells for one in cell.jobs}
    (table,) = leaderboard([cells[0], cells[0]], verdicts)
    assert [row["seeds"] for row in table.rows] == [2, 2]  # the same seeds twice are not four seeds
    lost = cells[0].jobs[0].rows
    lost.loc[(lost.phase == "unlearn") & (lost.metric == "loss"), "health"] = "diverged"
    (table,) = leaderboard(cells_of(verdicts), verdicts)
    assert [shown(row["mia_loss, forget"]) == "diverged" for row in table.rows] == [False, True]

    for more in (["tune.trials=1"], ["tune.trials=3"], ["tune.trials=3", "recompute=unlearn"]):
        trained.clear()
        assert tiny.command("tune", "-m", *job, "method=ga,wga", "tune.seeds=1", "sweep=longer", *more) == 0
    assert [stage.phase for stage in trained].count("attempt") == 6
    assert tiny.command("report", tmp_path / "out/runs/longer") == 0
    assert len(pd.read_csv(next(tmp_path.glob("out/runs/longer/report/tables/*leaderboard.csv")))) == 2

    assert tiny.command(*job, "method=wga", *best.overrides.split(), "sweep=again") == 0
    rows = read_rows(next(tmp_path.glob("out/runs/again/*/job.json")).parent)
    assert Models.of(rows, 0).distance(0.25).score == pytest.approx(best.score, rel=1e-3)


def test_a_method_that_varies_widely_does_not_tie_those_that_lie_between():
    scores = [(0.1, 0.11), (0.1, 0.12), (0.5, 0.51), (0.1, 2.0)]
    ranked = [Standing(np.array(own), np.zeros(9)) for own in scores]
    assert [own.rank_among(ranked) for own in ranked] == [
        "tied 1 to 2, 4",
        "tied 1 to 2, 4",
        "tied 3 to 4",
        "tied 1 to 4",
    ]
    assert [own.rank_among(ranked[1:3]) for own in ranked[1:3]] == ["1", "2"]
