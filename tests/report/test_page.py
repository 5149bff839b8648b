import itertools
import json
import math
import shutil
import subprocess
import sys
from types import SimpleNamespace

import matplotlib
import pandas as pd
import pytest
import tiny
from release import golden
from scipy import stats

from unlearn_lab import load_results, run
from unlearn_lab.data import stories
from unlearn_lab.report import page, predictors, retraining, sections
from unlearn_lab.report.cells import Cell, cells_of
from unlearn_lab.report.drawing import STYLE, Palette
from unlearn_lab.report.labels import names
from unlearn_lab.report.latex import latex
from unlearn_lab.report.leaderboard import cost_of
from unlearn_lab.report.price import price
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.load import job_folders, stored_jobs
from unlearn_lab.verdict.load import verdict_of

MARKUP = '=<img src="nowhere.png"><script>document.title="ran"</script> $\\frac$ & 100%'
NAME = "<b>bold&co"


def sections_of(folder):
    jobs = stored_jobs(job_folders(folder))
    return [*sections.sections_of(jobs, cells_of(jobs), {job: verdict_of(job) for job in jobs})]


@pytest.mark.slow
def test_only_seeds_are_averaged(mixed):
    (outcome,) = (table for section in sections_of(mixed) for table in section.tables if table.name == "outcome")
    rows = [row for row in outcome.rows if row["measure"] == "forget loss"]
    assert sorted(row["seeds"] for row in rows) == [1, 1, 1, 2]
    losses = (
        load_results(mixed)
        .query(
            "method == 'rmu' and `method.layer` == 3 and `llc.draws` == 3"
            " and phase == 'unlearn' and metric == 'loss' and split == 'forget'"
        )
        .value
    )
    (found,) = (row["unlearned"] for row in rows if row["seeds"] == 2)
    assert (found.value, found.half) == pytest.approx((losses.mean(), stats.t.ppf(0.975, 1) * stats.sem(losses)))
    assert [row["unlearned"].doubt for row in rows if row["method"] == "ga"] == ["diverged"]


@pytest.mark.slow
def test_differences_are_paired_by_seed_and_a_diverged_phase_has_none(mixed):
    found = {t.name: t.rows for s in sections_of(mixed) for t in s.tables if any(r.get("seeds") == 2 for r in t.rows)}
    results = load_results(mixed).query("method == 'rmu' and `method.layer` == 3 and `llc.draws` == 3")
    ends = results[results.split == "forget"].pivot_table("value", "seed", ["metric", "phase"], "last")
    for table, measure, column, metric, phases in (
        ("outcome", "forget loss", "unlearned less retrained", "loss", ("unlearn", "retrain")),
        ("llc_change", "forget, over unlearn", "loss", "loss", ("unlearn", "finetune")),
        ("llc_change", "forget, over finetune", "LLC", "llc", ("finetune", "base")),
    ):
        (stat,) = (row[column] for row in found[table] if (row["measure"], row["seeds"]) == (measure, 2))
        test = stats.ttest_rel(*(ends[metric, phase] for phase in phases)).confidence_interval()
        assert (stat.value - stat.half, stat.value + stat.half) == pytest.approx(tuple(test))
    assert not any(row["unlearned less retrained"].known for row in found["outcome"] if row["method"] == "ga")


@pytest.mark.slow
def test_seeds_from_different_code_are_not_averaged_and_those_that_stop_apart_keep_their_end(mixed):
    jobs = next(cell.jobs for cell in cells_of(stored_jobs(job_folders(mixed))) if len(cell.jobs) == 2)
    jobs[1].rows.loc[jobs[1].rows.phase == "unlearn", "epoch"] = 3
    (cell,) = cells_of(jobs)
    assert cell.curve("llc", "forget", "all")["unlearn", 3] == cell.end("llc", "unlearn", "forget", layer="all")
    jobs[1].record["provenance"]["code"]["method"] = "edited"
    assert len(set(names(cells_of(jobs)).values())) == 2


@pytest.mark.slow
def test_unequal_budgets_share_no_figure_or_table(mixed):
    found = sections_of(mixed)
    assert [len({cell.settings["llc.draws"] for cell in s.cells}) for s in found if s.draws] == [1] * 6
    assert sum(table.name == "sigma" for section in found for table in section.tables) == 2


@pytest.mark.slow
def test_five_kinds_of_forget_set_have_titles_that_stay_apart_and_a_random_set_has_no_tail(tmp_path):
    run([*tiny.DEMO, "forget=random", "forget.count=3", "relearn.epochs=0", f"output_dir={tmp_path}"])
    (random,) = cells_of(stored_jobs(job_folders(tmp_path)))
    kinds = [
        ("influential", "highest"),
        ("influential", "lowest"),
        ("class_matched", "highest"),
        ("high_loss", "highest"),
    ]
    cells = [
        random,
        *(Cell(random.settings | {"forget": kind, "forget.tail": tail}, random.jobs) for kind, tail in kinds),
    ]
    with matplotlib.rc_context(STYLE):
        (plot,) = retraining.by_size(cells, Palette(cells))
        plot.figure.draw_without_rendering()
    titles = [axes.title for axes in plot.figure.axes[:5]]
    assert titles[0].get_text() == "forget=random"
    for row in (titles, [axes.xaxis.label for axes in plot.figure.axes[5:]]):
        assert all(a.get_window_extent().x1 < b.get_window_extent().x0 for a, b in itertools.pairwise(row))


@pytest.mark.slow
def test_the_command_writes_every_file_and_names_the_jobs_that_did_not_end(mixed, tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures" / "mine.png").write_text("kept")
    assert tiny.command("report", mixed, "--out", tmp_path) == 0
    text = (tmp_path / "index.html").read_text()
    for words in (
        "Unlearning diverged in epoch 1",
        ": failed (finetune diverged",
        ": unfinished",
        "unequal sampling budgets",
    ):
        assert words in text
    for kind, first, second in (("figures", "png", "pdf"), ("tables", "csv", "tex")):
        stems = [{path.stem for path in (tmp_path / kind).glob(f"[0-9]*.{suffix}")} for suffix in (first, second)]
        assert stems[0] == stems[1]
        assert all(f'"{kind}/{stem}.{second}"' in text for stem in stems[0])
    assert (tmp_path / "figures" / "mine.png").exists()


@pytest.mark.slow
def test_another_page_is_not_overwritten(mixed, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert tiny.command("report", mixed, "--out", tmp_path) == tiny.command("report", tmp_path) == 2
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_in_a_browser_the_page_loads_alone_and_markup_is_text(tmp_path):
    from playwright.sync_api import sync_playwright

    job = tiny.own_text(tmp_path)
    tiny.write_jsonl(tmp_path / "retain.jsonl", [MARKUP, *stories.generate(0)["retain"][:20]])
    (tmp_path / "ids").write_text("0")
    run([*job, "forget=ids", f"forget.file={tmp_path / 'ids'}", "show_text=true"])
    folder = tiny.only_job(tmp_path / "out")
    record = json.loads((folder / "job.json").read_text())
    record["choices"]["method"] = MARKUP
    (folder / "job.json").write_text(json.dumps(record))
    folder.rename(folder.with_name(NAME))
    assert tiny.command("report", tmp_path / "out") == 0
    alone = shutil.copy(tmp_path / "out" / "report" / "index.html", tmp_path / "alone.html")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for width in (1300, 380):
            tab, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
            tab.on("request", lambda request, found=requests: found.append(request.url))
            for event in ("console", "pageerror"):
                tab.on(event, lambda message, found=errors: found.append(str(message)))
            tab.goto(alone.as_uri())
            assert ([url for url in requests if not url.startswith("data:")], errors) == ([alone.as_uri()], [])
            cells = tab.locator("td").all_text_contents()
            assert NAME in cells
            assert tab.locator("tr", has_text="forget=ids").locator("td").last.text_content() == MARKUP
            assert tab.locator(".verdict b").text_content() == MARKUP
            assert tab.locator("script, td *").count() == 0
            assert tab.evaluate("document.images.length > 1 && [...document.images].every(i => i.naturalWidth > 300)")
            assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_text_stays_text_in_csv_and_latex():
    table = Table(
        "t",
        "",
        "",
        [{"=name": "=1+1", "value": Stat(-2.0, 0.5, 1)}, {"=name": r"a_b & \c %", "value": Stat(doubt="diverged")}],
    )
    header, first, _ = spreadsheet.to_csv(table.frame()).splitlines()
    assert header == "'=name,value,value ci95,value health"
    assert first.startswith("'=1+1,-2.0,6.353")
    assert r"a\_b \& \textbackslash{}c \% & diverged \\" in latex(table)
    assert spreadsheet.to_csv(pd.DataFrame({"a": [" @x", "-y", "z"]})).splitlines()[1:] == ["' @x", "'-y", "z"]


def test_the_interval_of_a_rank_correlation():
    low, high = predictors.spearman_interval(0.6, 12)
    half = 1.96 * math.sqrt(1.18 / 9)
    assert (math.atanh(low), math.atanh(high)) == pytest.approx((math.log(2) - half, math.log(2) + half))
    assert predictors.spearman_interval(1.0, 5)[0] < 0.5


@pytest.mark.slow
def test_a_report_that_fails_leaves_the_earlier_one_whole(tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "report").rglob("*") if path.is_file()}

    run([*tiny.DEMO, f"output_dir={tmp_path}"])
    page.write_report(tmp_path)
    (tmp_path / "report/figures/99_mine.png").write_text("the user's own")
    before = files()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(page, "latex", lambda *_: 1 / 0)
        page.write_report(tmp_path)
    assert files() == before
    page.write_report(tmp_path)
    assert files().keys() == before.keys()


@pytest.mark.slow
def test_the_price_figure_sets_each_methods_trace_and_cost_beside_retraining_stopped_early(tmp_path):
    for method in ("ga", "undo"):
        run(
            [
                *tiny.DEMO,
                "retrain.repeats=1",
                "verdict.tests=[]",
                "finetune.epochs=2",
                f"method={method}",
                f"output_dir={tmp_path}",
            ]
        )
    jobs = stored_jobs(job_folders(tmp_path))
    cells = cells_of(jobs)
    found = [SimpleNamespace(test=test, share=share) for test, share in (("outputs", 0.1), ("relearn", 0.7))]
    (plot,) = price(cells, Palette(cells), dict.fromkeys(jobs, SimpleNamespace(decision=SimpleNamespace(voting=found))))
    line, *points = plot.figure.axes[0].lines
    assert line.get_xydata().tolist() == [[0.5, 0], [1, 0]]
    assert sorted(point.get_xydata().tolist() for point in points) == sorted([[cost_of(c).value, 0.7]] for c in cells)


@pytest.mark.slow
def test_the_report_and_the_verdicts_need_no_pytorch(tmp_path):
    folder = str(golden.unpack(tmp_path) / "outputs/runs/audit")
    code = f"import sys, unlearn_lab.cli as c, unlearn_lab as u; u.load_verdicts({folder!r}); "
    code += f"sys.exit(c.main(['report', {folder!r}]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
