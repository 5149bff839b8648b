"""The report as its readers meet it: in Chromium on a desktop and on a phone, on A4 paper, and in a LaTeX article."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import tiny
from release import golden

from unlearn_lab import load_results, load_subjects, run
from unlearn_lab.report.answers import is_right
from unlearn_lab.report.page import write_report

TOOLS = ("chromium", "pdftotext", "pdflatex")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"it needs {TOOLS}")]
DESKTOP, PHONE = (1300, 800), (360, 640)
TERMS = r"patch|block|token|retain|decoy|AUC|LLC|relearn|no_trace|reference|holdout|epoch"


@pytest.fixture(scope="session")
def pages(request, tmp_path_factory):
    """Write the report of one of four folders, once."""

    def of(kind):
        def make(out):
            if kind == "audit":
                folder = golden.unpack(out / "fixture") / "outputs/runs/audit"
            elif kind == "twenty":
                (job,) = request.getfixturevalue("controls").glob("runs/*/*_disguise_*")
                for number in range(20):
                    record = json.loads((job / "job.json").read_text())
                    record["choices"]["method"] = name = f"a_method_with_a_long_name_{number}"
                    (shutil.copytree(job, out / "jobs" / name) / "job.json").write_text(json.dumps(record))
                folder = out / "jobs"
            else:
                folder = request.getfixturevalue(kind)
            write_report(folder, out)

        return tiny.made_once(tmp_path_factory, f"report-{kind}", make) / "index.html"

    return of


@pytest.fixture
def opened():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def tab_of(page, size=DESKTOP, unfolded=False, **options):
            tab = browser.new_page(viewport=dict(zip(("width", "height"), size, strict=True)), **options)
            tab.goto(page.as_uri())
            if unfolded:
                tab.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
            return tab

        yield tab_of


EVERY = pytest.mark.parametrize("kind", ["controls", "mixed", "twenty", "audit"])


@EVERY
def test_on_screen(pages, opened, kind):
    for size in (DESKTOP, PHONE):
        tab = opened(pages(kind), size, color_scheme="dark")
        first = " ".join(tab.locator("h1, .headline, .verdict, h2#who, #who + p").all_inner_texts())
        assert not re.findall(TERMS, first.replace("relearn.epochs", ""))
        assert tab.locator(".verdict").first.bounding_box()["y"] < size[1] / 2
        tab.locator(".verdict").last.click()
        assert 0 < tab.locator("[id^=evidence-]").last.bounding_box()["y"] < size[1]
        assert tab.locator("nav").bounding_box()["y"] == 0
        assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 20, 20)"
        tab = opened(pages(kind), size, True, color_scheme="dark")
        assert tab.evaluate("document.documentElement.scrollWidth") <= size[0]
        figures = "[...document.images].map(i => [i.width / i.getAttribute('width'), getComputedStyle(i).filter])"
        assert all(share > 0.75 and "invert" in filter_ for share, filter_ in tab.evaluate(figures))
    titles = tab.locator("h3, details:has(> figure) > summary").all_inner_texts()
    assert all(a != b for a, b in zip(titles, titles[1:], strict=False))  # noqa: RUF007


@EVERY
def test_every_table_is_whole_on_a4(pages, opened, kind, tmp_path):
    tab = opened(pages(kind), (703, 1000))  # the width of A4 inside its margins
    tab.pdf(path=tmp_path / "page.pdf", prefer_css_page_size=True)
    printed = subprocess.run(["pdftotext", "-raw", tmp_path / "page.pdf", "-"], capture_output=True, text=True).stdout
    numbers = re.findall(r"\d[\d.,]*\d", " ".join(tab.locator("td:not(.long)").all_text_contents()))
    found = pd.Series(re.findall(r"\d[\d.,]*\d", printed)).value_counts()
    assert len(numbers) > 50 and (pd.Series(numbers).value_counts().sub(found, fill_value=0) <= 0).all()
    tab.emulate_media(media="print")
    edges = tab.evaluate("[...document.querySelectorAll('table')].map(one => one.getBoundingClientRect().right)")
    assert 0 < min(edges) <= max(edges) <= 703.5


@EVERY
def test_every_latex_table_fits_an_articles_page(pages, kind, tmp_path):
    files = sorted(pages(kind).parent.glob("tables/*.tex"))
    lines = (rf"\input{{{file}}}\newpage" for file in files)
    source = r"\documentclass{article}\usepackage{booktabs}\begin{document}" + "\n".join(lines) + r"\end{document}"
    (tmp_path / "paper.tex").write_text(source)
    ended = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, re.findall("Overfull.*", ended.stdout)) == (0, []) and len(files) > 5
    assert not any(r"mia\_loss" in file.read_text() for file in files)


def test_who_was_found_on_what_evidence_and_how_the_methods_rank(controls, pages, opened):
    page, subjects = pages("controls"), load_subjects(controls)
    tab, found = opened(page), subjects[(subjects.method == "disguise") & (subjects.verdict == "hidden")]
    assert tab.evaluate("document.documentElement.scrollHeight") < 6000
    assert tab.locator(".verdict").first.inner_text().startswith("disguise: hidden.")
    listed = tab.locator("#who ~ details dd").first.inner_text()
    assert len(found) and [*map(int, re.findall(r"row (\d+)", listed))] == [*found.row]

    board = pd.read_csv(next(page.parent.glob("tables/*_leaderboard.csv")))
    assert board[["rank", "method"]].to_numpy().tolist() == [[1, "retrain"], [2, "disguise"]]
    assert (
        r"\textbf" in (text := next(page.parent.glob("tables/*_leaderboard.tex")).read_text()) and "Bold marks" in text
    )

    tests = pd.read_csv(page.parent / "tables/00_evidence_disguise.csv")
    marked = tab.locator("tr.found td:first-child").all_inner_texts()
    assert marked == [*tests.test[tests.result == "found"]] and marked
    voting = tests[tests.result.isin(["found", "not found"]) & tests.p.notna()]
    assert ((voting.p <= voting.threshold.str[4:].astype(float)) == (voting.result == "found")).all()

    for example in opened(page, unfolded=True).locator(".example").all():
        (_, truth), *answers = (one.split("\n", 1) for one in example.locator("div").all_inner_texts())
        assert all(is_right(said, truth) == heading.endswith(("right", "recovered")) for heading, said in answers)


def test_each_methods_llc_has_a_figure_its_health_and_a_table(mixed, pages, opened):
    page = pages("mixed")
    figure = opened(page, unfolded=True).locator("details:has(> figure)", has_text="the LLC of each layer, by epoch")
    figure = figure.filter(has_text="method.layer=4")
    assert re.search(r"Of \d+ LLCs by the paper's estimator, 0 are ok", figure.locator("figcaption").inner_text())
    table = pd.read_csv(page.parent / figure.get_by_role("link", name="CSV").get_attribute("href"))
    results = load_results(mixed).query("`method.layer` == 4 and metric == 'llc' and split == 'forget'")
    both = table.merge(results, on=["phase", "epoch", "layer"])
    assert len(both) == len(table) >= 20 and both["forget rows"].tolist() == pytest.approx(both.value.tolist())


@pytest.mark.parametrize("kind", ["job", "audit"])
def test_a_jobs_command_runs_it_again(opened, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    job = tiny.own_text(tmp_path)
    if kind == "job":
        Path("my conf/method").mkdir(parents=True)
        Path("my conf/method/mine.yaml").write_text("_target_: unlearn_lab.methods.ga.GradientAscent")
        run([*job, "-cd", "my conf", "method=mine", "verdict.tests=[]", "data.system_prompt='a $HOME; b'"])
    else:
        tiny.save_language_model(tmp_path / "other one", 1)
        given = (
            "--original",
            "model",
            "--unlearned",
            "other one",
            "--forget",
            "forget.jsonl",
            "--retain",
            "retain.jsonl",
        )
        assert (
            tiny.command("audit", *given, "--out", "out", "llc=none", "logger=none", "verdict.tests=[]", "report=false")
            == 0
        )
    folder, tab = tiny.only_job(tmp_path / "out"), opened(write_report(tmp_path / "out"))
    assert "max_length" in tab.locator(".settings pre").text_content()
    before = (folder / "results.csv").read_bytes()
    shutil.rmtree(folder)
    assert tiny.command(*shlex.split(tab.locator(".command").inner_text())[3:]) == 0
    assert (folder / "results.csv").read_bytes() == before
