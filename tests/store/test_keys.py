"""A rerun computes nothing twice, and a change never returns a stored result. A plan gives keys with no training."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Annotated

import pytest
import tiny
import transformers
from pydantic import create_model
from release.digests import PACKAGE, noted_files

from unlearn_lab import config, run
from unlearn_lab.config.additions import Added, added
from unlearn_lab.errors import UserError
from unlearn_lab.job.base_digests import remember
from unlearn_lab.job.prepare import prepare
from unlearn_lab.methods.npo import NPO
from unlearn_lab.store.code import code_of
from unlearn_lab.store.differences import near_match
from unlearn_lab.store.entries import Step, Store
from unlearn_lab.sweep import compose
from unlearn_lab.sweep.arguments import CONF, parse

EVERYTHING, FROM_UNLEARNING = {"finetune", "unlearn", "relearn"}, {"unlearn", "relearn"}
METHOD = (
    "from my_helper import POWER\nfrom unlearn_lab.methods.npo import NPO\n"
    "class Mine(NPO):\n    def loss(self, forget, retain):\n"
    "        return -self.task.mean_loss(self.model, forget) ** POWER\n"
)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return [*tiny.own_text(tmp_path), "method=npo", "unlearn.batch_size=8"]


@pytest.fixture
def changed(job):
    """The stages whose keys differ from the job's first ones, under some further overrides."""
    first = tiny.keys(*job)
    return lambda *more: {label for label, key in tiny.keys(*job, *more).items() if key != first.get(label)}


def write_modules(**sources):
    for name, text in sources.items():
        Path(f"{name}.py").write_text(text)
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def test_only_what_a_setting_affects_gets_another_key(changed):
    assert changed() == changed("sweep=other", "evaluation.max_targets=40", "llc=quick", "verdict.steps=3") == set()
    assert changed("relearn.lr=1e-3") == {"relearn"}
    assert changed("method.beta=0.2") == changed("unlearn.batch_size=3") == changed("method=ga") == FROM_UNLEARNING
    assert changed("finetune.lr=1e-3") == changed("seed=1") == changed("data.max_length=30") == EVERYTHING
    assert changed("trainer.accumulate_grad_batches=2") == changed("trainer.precision=bf16-mixed") == EVERYTHING


def test_data_and_base_count_by_content_and_not_by_path(changed, tmp_path):
    shutil.copytree("model", "moved")
    Path("moved.jsonl").write_text(text := Path("forget.jsonl").read_text())
    assert changed("model.name=./moved", "data.forget=moved.jsonl") == set()
    Path("moved.jsonl").write_text(text.replace(".", "!"))
    assert changed("data.forget=moved.jsonl") == EVERYTHING
    for change in ({"seed": 1}, {"window_size": 3}):
        tiny.save_language_model(tmp_path / "moved", **change)
        assert changed("model.name=./moved") == EVERYTHING


def test_a_users_method_counts_by_its_code_and_its_helpers_but_not_its_comments(job):
    def keys(method, helper="POWER = 1"):
        write_modules(my_method=method, my_helper=helper)
        return tiny.keys(*job, "method._target_=my_method.Mine")

    first = keys(METHOD)
    assert keys(f'"""A docstring."""\n\n# A comment.\n{METHOD}') == first
    for edited in (keys(METHOD.replace("return -", "return ")), keys(METHOD, "POWER = 2")):
        assert {label for label in first if edited[label] != first[label]} == FROM_UNLEARNING


def test_a_raised_version_reaches_the_method_and_those_built_on_it(job, changed, monkeypatch):
    write_modules(my_method=METHOD, my_helper="POWER = 1")
    others = [["method._target_=my_method.Mine"], ["method=ga"]]
    before = [tiny.keys(*job, *more) for more in others]
    monkeypatch.setattr(NPO, "version", 2, raising=False)
    assert changed() == FROM_UNLEARNING
    assert [tiny.keys(*job, *more) == keys for more, keys in zip(others, before, strict=True)] == [False, True]


def test_each_method_metric_and_attack_notes_its_digest():
    stale = [path.name for path, source in noted_files() if source.noted != source.digest(with_imports=False)]
    assert stale == [], "Run `make digests`, and raise the version if the edit moves any number."
    named = {
        *re.findall(r"unlearn_lab\.evaluation\.(\w+)\.", "".join(path.read_text() for path in CONF.rglob("*.yaml")))
    }
    assert named <= {path.stem for path, _ in noted_files()}


@pytest.mark.slow
def test_in_a_checkout_only_an_edit_to_a_method_changes_a_key(job, tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "checkout" / "unlearn_lab")
    shutil.copytree(CONF, package.with_name("conf"))
    (package / "models/fast/modules.py").rename(package / "models/fast/quick.py")
    (package / "evaluation/compare.py").rename(package / "evaluation/apart.py")
    renamed = {"fast.modules import": "fast.quick import", "evaluation.compare import": "evaluation.apart import"}
    renamed |= {"Lower it.": "Try a lower one.", "RMU edits one layer": "RMU changes one layer"}
    for path in package.rglob("*.py"):
        text = path.read_text()
        for old, new in renamed.items():
            text = text.replace(old, new)
        path.write_text(text.replace("-self.task.mean_loss", "self.task.mean_loss") if path.name == "ga.py" else text)
    jobs = [[*job, f"method={name}"] for name in ("npo", "rmu", "ga")]
    script = f"import json, tiny; print(json.dumps([tiny.keys(*job) for job in {jobs!r}]))"
    environment = os.environ | {"PYTHONPATH": f"{package.parent}:{Path(tiny.__file__).parent}"}
    there = subprocess.run(
        [sys.executable, "-c", script], env=environment, check=True, stdout=subprocess.PIPE, timeout=200
    )
    same = [keys == tiny.keys(*job) for job, keys in zip(jobs, json.loads(there.stdout), strict=True)]
    assert same == [True, True, False]


def test_an_added_setting_changes_neither_key_nor_folder_at_its_old_value(job, changed, monkeypatch, request):
    (before,) = compose.jobs_of(parse(job))
    unlearn = create_model("Later", __base__=type(before.unlearn), noise=(Annotated[float, Added(0.0)], 0.0))
    for module in (compose, config.job):
        monkeypatch.setattr(module, "Job", create_model("Job", __base__=config.Job, unlearn=(unlearn, ...)))
    request.addfinalizer(added.cache_clear)
    added.cache_clear()
    assert (changed(), changed("+unlearn.noise=0.1")) == (set(), FROM_UNLEARNING)
    assert [compose.jobs_of(parse([*job, f"+unlearn.noise={n}"]))[0].name == before.name for n in (0, 1)] == [
        True,
        False,
    ]


def test_an_added_argument_of_a_method_changes_neither_at_its_old_value(job, monkeypatch):
    lacking = [*job, "~method.retain_loss"]
    with monkeypatch.context() as patch:
        patch.setattr(NPO, "__init__", lambda self, beta, retain_weight: super(NPO, self).__init__())
        before = tiny.keys(*lacking), compose.jobs_of(parse(lacking))[0].name
    later = [*job, "+method._added_={retain_loss:nll}"]
    assert (tiny.keys(*later), compose.jobs_of(parse(later))[0].name) == before
    assert tiny.keys(*later, "method.retain_loss=kl") != before[0]


def test_a_default_that_transformers_adds_changes_no_key(job, monkeypatch):
    first = tiny.keys(*job)
    setup = prepare(*compose.jobs_of(parse(job)), "command")
    remember(setup.inputs, setup.store.root)
    to_dict, more = transformers.PreTrainedConfig.to_dict, {f"later_{number}": number for number in range(5)}
    monkeypatch.setattr(transformers.PreTrainedConfig, "to_dict", lambda config: more | to_dict(config))
    assert tiny.keys(*job) == first


def test_a_method_counts_by_the_files_that_it_declares(job):
    reading = (
        "from unlearn_lab.methods.npo import NPO\nclass Reading(NPO):\n    def input_files(self): return ['a.txt']"
    )
    write_modules(reading_method=reading)
    job = [*job, "method._target_=reading_method.Reading"]
    with pytest.raises(UserError, match=r"Reading reads a\.txt, and there is no such file"):
        tiny.keys(*job)
    found = [(Path("a.txt").write_text(text), tiny.keys(*job)["unlearn"]) for text in "112"]
    assert found[0] == found[1] != found[2]


def test_a_rerun_computes_only_what_has_changed_and_says_why(job, capfd):
    write_modules(my_metric="from unlearn_lab.evaluation.metric import Score\ndef one(_): yield Score('mine', None, 1)")
    job = [*job, "relearn.epochs=0", "verdict.tests=[]", "+metrics.mine=my_metric.one"]

    def computed(*changes):
        capfd.readouterr()
        values = run([*job, *changes]).query("metric == 'mine'").value
        reasons = [
            line.partition(" in ")[2] for line in capfd.readouterr().out.splitlines() if "computed again" in line
        ]
        return tiny.computed(Path("out")), reasons, values.mean()

    assert computed() == ({"finetune", "unlearn", "evaluation"}, [], 1)
    assert computed("recompute=unlearn")[0] == {"unlearn"}  # to the same weights on a CPU, so their measurements stand
    assert computed("method.beta=0.2")[:2] == ({"unlearn", "evaluation"}, ["beta (0.1 → 0.2)"])
    assert computed("evaluation.max_targets=40")[0] == {"evaluation"}
    write_modules(my_metric=Path("my_metric.py").read_text().replace("1)", "2)"))
    assert computed() == (set(), [], 2)


@pytest.mark.slow
def test_an_llc_is_computed_again_only_for_its_own_settings(job):
    job = [*job, "llc=quick", "llc.chains=2", "llc.draws=2", "llc.when=ends", "relearn.epochs=0"]
    for more, kinds in (
        ([], None),
        (["llc.n_beta=5"], {"llc"}),
        (["llc.memory_gb=1", "llc.skip_last_block=false"], set()),
    ):
        run([*job, *more])
        assert kinds in (None, tiny.computed(Path("out")))


def test_the_digest_is_of_the_code_that_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    helper = tmp_path / "edited_helper.py"
    (tmp_path / "edited_method.py").write_text("import edited_helper")
    helper.write_text("def loss(): return 1")
    module = importlib.import_module("edited_method").edited_helper

    def code_digest(module):
        return code_of(module, uuid.uuid4().hex).digests

    first = code_digest("edited_method")

    helper.write_text("def loss(): return 2")
    assert code_digest("edited_method") == first
    importlib.reload(module)
    assert code_digest("edited_method") != first

    importlib.reload(module)
    helper.write_text("def loss(): return 3")
    with pytest.raises(UserError, match="has changed since it was imported"):
        code_digest("edited_method")


def writes(text):
    return lambda folder: (folder / "out").write_text(text)


def test_a_parent_that_comes_out_differently_invalidates_its_children(tmp_path):
    def child_of(text):
        return Step("child", "child", 1, {}, writes(text), {"parent": Step("parent", "parent", 1, {}, writes(text))})

    assert Store(tmp_path, "first").get(child_of("a")).file("out").read_text() == "a"
    assert Store(tmp_path, "second", ["parent"]).get(child_of("b")).file("out").read_text() == "b"
    assert Store(tmp_path, "second", ["parent"]).get(child_of("c")).file("out").read_text() == "b"  # once a command


def test_a_step_that_fails_leaves_no_entry(tmp_path):
    store = Store(tmp_path, "command")
    with pytest.raises(ZeroDivisionError):
        store.get(Step("kind", "kind", 1, {}, lambda folder: (folder / "half").write_text("x") / 0))
    assert list(store.get(Step("kind", "kind", 1, {}, writes("whole"))).files) == ["out"]


def test_a_damaged_entry_is_named(tmp_path):
    entry = Store(tmp_path, "command").get(Step("kind", "kind", 1, {}, writes("whole")))
    entry.file("out").write_text("wholf")
    with pytest.raises(UserError, match=f"{entry.folder} is damaged"):
        entry.file("out")


def test_jobs_that_start_together_compute_a_step_once(tmp_path):
    calls = []
    step = Step("kind", "kind", 1, {}, lambda folder: (calls.append(folder), time.sleep(0.2)))
    threads = [threading.Thread(target=Store(tmp_path, str(i)).get, args=(step,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(calls) == 1


def test_an_entry_that_vanishes_while_near_matches_are_listed_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "glob", lambda folder, _: iter([folder / "gone.partial/entry.json"]))
    assert (
        near_match(tmp_path, "command", {"name": "a", "version": 1, "code": [], "settings": {}, "parents": {}}) is None
    )
