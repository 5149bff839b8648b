"""The docs' examples and the notebooks, as a reader would use them."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import jupytext
import nbclient
import nbformat
import pandas as pd
import pytest
import tiny
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from verdict.test_rules import table

from unlearn_lab import load_results, load_verdicts
from unlearn_lab.commands.arguments import PARSERS
from unlearn_lab.config.dotted import flatten
from unlearn_lab.data import stories
from unlearn_lab.sweep.arguments import CONF, SWEEPS, named_sweep, parse
from unlearn_lab.sweep.compose import jobs_of

ROOT = CONF.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WALKTHROUGHS = sorted(ROOT.glob("docs/*.ipynb"))


def commands(page):
    text = page.read_text().replace("\\\n", " ")
    lines = re.findall(r"(?:^|`)python -m unlearn_lab\b(?!\.)([^`\n]*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def first_job(parsed):
    parsed.overrides = [re.sub(r"=([\w.-]+),[\w.,-]+$", r"=\1", override) for override in parsed.overrides]
    return jobs_of(parsed)[0]


def write_examples(folder):
    for path, body in re.findall(
        r"```\w+\n# (mine/\S+)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    ):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(body)
    (folder / "letters").mkdir()
    for name, role in (("kept", "retain"), ("withdrawn", "forget")):
        pd.DataFrame({"letter": stories.generate(0)[role][:40]}).to_csv(folder / "letters" / f"{name}.csv")
    return commands(ROOT / "docs/extending.md")[0]


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNLEARN_LAB_DATA", "copies")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return write_examples(tmp_path)


def test_the_example_of_a_method_a_metric_an_attack_and_a_data_set(example, capfd):
    example += ["verdict.always=true", "verdict.steps=1", "retrain.repeats=1"]
    assert tiny.command(*tiny.DEMO, *example) == 0
    rows = pd.read_parquet(path := tiny.only_job(Path("outputs")) / "rows.parquet")
    own = rows.query("model == 'unlearned' and split == 'forget'")
    plain, shaken = (own.value[own.test == test] for test in ("outputs", "noise"))
    assert 0 < abs(plain.to_numpy() - shaken.to_numpy()).mean() < 0.1
    assert f"halved: {load_verdicts('outputs').verdict.item()}" in capfd.readouterr().out
    results = load_results("outputs").query("phase == 'unlearn' and split == 'forget'")
    assert (set(results.method), set(results.data)) == ({"halved"}, {"letters"})
    values = dict(zip(results.metric, results.value, strict=True))
    assert values["worst_row_loss"] > values["loss"]
    # Had the noise brought the rows back, the verdict would say so in the example's own words.
    made = table({"relearn": 2}, planned={"relearn": 3}).replace({"test": {"relearn": "noise"}})
    made.attrs |= {"attacks": {name: rows.attrs["attacks"][name] for name in ("outputs", "noise")}, "format": 2}
    made.to_parquet(path)
    assert load_verdicts("outputs").because.item().startswith("Adding noise to its weights brings the forget rows back")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_every_documented_command_is_understood(page, example):
    Path("mine/method/flatten.yaml").write_text("_target_: halved.Halved")  # a walkthrough's own method
    for name, *rest in filter(None, commands(page)):
        if name in PARSERS:
            assert PARSERS[name]().parse_intermixed_args(rest)
            continue
        lines = named_sweep(rest) if name == "sweep" else [rest if name in ("calibrate", "tune") else [name, *rest]]
        assert all(map(first_job, map(parse, lines)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_every_override_in_the_prose_composes(page, example):
    # Settings are in lower case, and environment variables are not. A span may wrap over a line's end.
    for span in re.findall(r"`((?:[a-z][\w./]*=[^`\s]+\s*)+)`", page.read_text()):
        if span.partition("=")[0] in ("key", "against", "health", "phase", "repeat", "split"):  # columns of results
            continue
        needs = {"forget": ["forget=random"], "method": ["method=rmu"]}.get(span.partition(".")[0], [])
        needs += ["data.retain=a", "data.forget=b"] * (span in ("data=qa", "data=text"))
        needs += {"model=hf": ["model.name=a"], "finetune.epochs=0": ["model=pythia-14m"]}.get(span, [])
        needs += {"method.scale": ["method=repselect"], "method.alpha": ["method=undo"]}.get(span.partition("=")[0], [])
        needs += ["forget.file=a"] * (span == "forget=ids")
        needs += ["data=muse"] * span.startswith("metrics.muse")
        needs += ["data=tofu"] * span.startswith(("metrics.tofu", "data.source"))
        needs += ["data.train=a"] * (span == "data=labelled")
        assert jobs_of(parse([*needs, *span.replace("NAME", "rounding").split()])), span


@pytest.mark.parametrize("name", [path.stem for path in sorted(SWEEPS.glob("*.yaml"))])
def test_every_grid_of_every_named_sweep_composes(name, example):
    assert all(map(first_job, map(parse, named_sweep([name]))))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_setting_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    methods = ",".join(path.stem for path in CONF.glob("method/*.yaml"))
    keys = {key for job in jobs_of(parse(["-m", f"method={methods}"])) for key in flatten(job.settings())}
    derived = ("audit", "data.generator", "data.labelled", "forget.kind", "method._target_")
    assert [key for key in keys - set(derived) if not re.search(rf"[`.]{key.rpartition('.')[2]}\b", text)] == []


def test_the_reference_has_every_setting_and_metric(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    reference = runpy.run_path(str(ROOT / "docs/reference.py"))
    listed = set(re.findall(r"(?m)^\| `(\S+)` \|.*\. \|$", reference["settings"]() + reference["metrics"]()))
    (job,) = jobs_of(parse(["method=npo_sam"]))
    keys = {re.sub(r"^(metrics|data\.splits)\..*", r"\1", key) for key in flatten(job.settings())}
    source = "".join(path.read_text() for path in (ROOT / "unlearn_lab").rglob("*.py"))
    metrics = {*re.findall(r'(?:Score|Ability|self\.note)\(\s*"(\w+)"', source)}
    metrics |= {
        place.rpartition("/")[2]
        for place in pd.read_csv(ROOT / "tests/release/golden.csv").place
        if "/row_" not in place
    }
    assert (keys | metrics) - listed == {"audit", "method._target_"}


@pytest.mark.slow
def test_the_notebooks_run_on_the_demos_output(tmp_path):
    sweep = [
        "-m",
        "model=llama-tiny",
        "data=people",
        "method=ga,rmu,npo",
        "anchored.when=ends",
        "retrain.repeats=2",
        f"output_dir={tmp_path / 'outputs'}",
    ]
    assert tiny.command(*tiny.DEMO, *sweep) == 0
    folder = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    paths = sorted(folder.glob("*.ipynb"))
    assert len(paths) == 2
    for path in paths:
        notebook = nbformat.read(path, as_version=4)
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
        nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
        assert any("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))


@pytest.mark.parametrize("path", WALKTHROUGHS, ids=lambda path: path.stem)
def test_a_walkthroughs_notebook_is_its_page(path):
    page, notebook = ([cell.source for cell in jupytext.read(file).cells] for file in (path.with_suffix(".md"), path))
    assert notebook == page, "Run `make notebooks`."


@pytest.mark.slow
@pytest.mark.parametrize("path", WALKTHROUGHS, ids=lambda path: path.stem)
def test_a_walkthrough_runs_at_small_size(path, tmp_path, monkeypatch):
    measures = "evaluation.max_generated=0 verdict.max_rows=40 verdict.steps=1 logger=none trainer.device=cpu"
    job = f"{measures} data.max_documents=60 finetune.epochs=1 unlearn.epochs=1 retrain.repeats=1"
    smaller = {
        "audit": measures,
        "tune": f"{job} pretrain.epochs=1 tune.trials=2 tune.seeds=1",
        "-m": f"{job} pretrain.epochs=1",
    }
    tiny.save_language_model(tmp_path / "tiny")  # it stands in for the published model
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        source = cell.source.replace("\\\n", "").replace("%%sh", "%%sh -e")
        source = source.replace("EleutherAI/pythia-14m", "tiny").replace("epochs=30", "epochs=1")
        cell.source = re.sub(r"-m unlearn_lab (\S+).*", lambda line: f"{line[0]} {smaller.get(line[1], '')}", source)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(tmp_path.rglob("clean/record.html" if path.stem == "remove-people" else "report/index.html"))


@pytest.mark.slow
@pytest.mark.parametrize("source", [str(ROOT), tiny.long(f"git+{ROOT.as_uri()}")], ids=["folder", "git"])
def test_from_a_wheel_outside_the_checkout(tmp_path, monkeypatch, source):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    def succeeds(*command):
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    assert str(tmp_path) in succeeds(sys.executable, "-c", "from unlearn_lab.sweep.arguments import CONF; print(CONF)")
    program = tmp_path / "site" / "bin" / "unlearn-lab"
    succeeds(program, "sweep", "geometry_paper", *tiny.DEMO, "data=demo", "model=1m")
    succeeds(program, *tiny.DEMO, *write_examples(tmp_path))
    assert "index.html" in succeeds(program, "report", "outputs")
    assert set(load_results(tmp_path / "outputs").method) == {"ga", "rmu", "npo", "halved"}


def test_each_library_that_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = (*project["dependencies"], *project["optional-dependencies"]["eval"])
    declared = {canonicalize_name(Requirement(line).name) for line in wanted} | {"unlearn-lab"}
    source = "\n".join(path.read_text() for path in (ROOT / "unlearn_lab").rglob("*.py"))
    imported = set(re.findall(r"^ *(?:from (?=[\w.]+ import)|import (?=[\w.]+( as \w+)?$))(\w+)", source, re.MULTILINE))
    owners = packages_distributions() | {"unlearn_lab": ["unlearn-lab"]}
    names = {name for _, name in imported} - sys.stdlib_module_names
    assert {name for name in names if not declared & {*map(canonicalize_name, owners[name])}} == set()
