"""A rerun computes nothing twice, and a change never returns a stored result."""

import importlib
import shutil
import sys
import threading
import time
import uuid

import pytest
import tiny

from unlearn_lab import run
from unlearn_lab.errors import UserError
from unlearn_lab.store import code
from unlearn_lab.store.entries import Step, Store

EVERYTHING = {"finetune", "unlearn", "relearn", "evaluation"}
FROM_UNLEARNING = EVERYTHING - {"finetune"}


@pytest.fixture
def job(tmp_path):
    overrides = [*tiny.own_text(tmp_path), "method=npo", "unlearn.batch_size=8"]

    def computed(*changes):
        run([*overrides, *changes])
        return tiny.computed(tmp_path / "out")

    assert computed() == EVERYTHING
    return computed


@pytest.mark.slow
def test_only_what_a_setting_affects_is_computed_again(job):
    assert job() == set()
    assert job("sweep=other") == set()
    assert job("relearn.lr=1e-3") == {"relearn", "evaluation"}
    assert job("method.beta=0.2") == job("unlearn.batch_size=3") == job("method=ga") == FROM_UNLEARNING
    assert job("finetune.lr=1e-3") == job("seed=1") == job("data.max_length=30") == EVERYTHING
    assert job("trainer.accumulate_grad_batches=2") == job("trainer.precision=bf16-mixed") == EVERYTHING
    assert job("evaluation.max_targets=40") == {"evaluation"}
    sampled = ["llc=quick", "llc.chains=2", "llc.draws=2", "relearn.epochs=0"]
    assert job(*sampled) == job(*sampled, "llc.n_beta=5") == {"llc"}
    assert job(*sampled, "llc.memory_gb=1", "llc.skip_last_block=false") == set()


@pytest.mark.slow
def test_data_and_base_count_by_content_and_not_by_path(job, tmp_path):
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    shutil.copy(tmp_path / "forget.jsonl", tmp_path / "moved.jsonl")
    assert job(f"model.name={tmp_path / 'moved'}", f"data.forget={tmp_path / 'moved.jsonl'}") == set()
    forget = tmp_path / "forget.jsonl"
    forget.write_text(forget.read_text().replace(".", "!"))
    assert job() == EVERYTHING
    tiny.save_language_model(tmp_path / "model", seed=1)
    assert job() == EVERYTHING
    tiny.save_language_model(tmp_path / "model", seed=1, window_size=3)
    assert job() == EVERYTHING


@pytest.mark.slow
def test_a_users_method_counts_by_its_code_and_its_helpers_but_not_its_comments(job, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "conf" / "method").mkdir(parents=True)
    (tmp_path / "conf" / "method" / "mine.yaml").write_text("_target_: my_method.Mine\n")
    source = (
        "from my_helper import POWER\nfrom unlearn_lab.methods.method import Method\n"
        "class Mine(Method):\n    def loss(self, forget, retain):\n"
        "        return -self.task.mean_loss(self.model, forget) ** POWER\n"
    )

    def computed(method, helper="POWER = 1"):
        for name, text in (("my_method", method), ("my_helper", helper)):
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return job("-cd", str(tmp_path / "conf"), "method=mine")

    assert computed(source) == FROM_UNLEARNING
    assert computed(f'"""A docstring."""\n\n# A comment.\n{source}') == set()
    assert computed(source.replace("return -", "return ")) == FROM_UNLEARNING
    assert computed(source, "POWER = 2") == FROM_UNLEARNING


def test_the_digest_is_of_the_code_that_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    helper = tmp_path / "edited_helper.py"
    (tmp_path / "edited_method.py").write_text("import edited_helper")
    helper.write_text("def loss(): return 1")
    module = importlib.import_module("edited_method").edited_helper

    def code_digest(*modules):
        return code.code_digest(*modules, command=uuid.uuid4().hex)

    first, with_more = code_digest("edited_method"), code_digest("edited_method", "unlearn_lab.seeds")

    helper.write_text("def loss(): return 2")
    assert (code_digest("edited_method"), code_digest("unlearn_lab.seeds", "edited_method")) == (first, with_more)
    importlib.reload(module)
    assert code_digest("edited_method") != first

    importlib.reload(module)
    helper.write_text("def loss(): return 3")
    with pytest.raises(UserError, match="has changed since it was imported"):
        code_digest("edited_method")


def test_recompute_trains_one_phase_again(job):
    assert job("recompute=unlearn") == {"unlearn"}  # to the same weights on a CPU, so what follows from them stands


def writing(text):
    return lambda folder: (folder / "out").write_text(text)


def test_a_parent_that_comes_out_differently_invalidates_its_children(tmp_path):
    def child_of(text):
        return Step("child", {}, writing(text), {"parent": Step("parent", {}, writing(text))})

    assert Store(tmp_path, "first").get(child_of("a")).file("out").read_text() == "a"
    assert Store(tmp_path, "second", "parent").get(child_of("b")).file("out").read_text() == "b"
    assert Store(tmp_path, "second", "parent").get(child_of("c")).file("out").read_text() == "b"  # once a command


def test_a_step_that_fails_leaves_no_entry(tmp_path):
    store = Store(tmp_path, "command")
    with pytest.raises(ZeroDivisionError):
        store.get(Step("kind", {}, lambda folder: (folder / "half").write_text("x") / 0))
    assert list(store.get(Step("kind", {}, writing("whole"))).files) == ["out"]


def test_a_damaged_entry_is_named(tmp_path):
    entry = Store(tmp_path, "command").get(Step("kind", {}, writing("whole")))
    entry.file("out").write_text("wholf")
    with pytest.raises(UserError, match=f"{entry.folder} is damaged"):
        entry.file("out")


def test_jobs_that_start_together_compute_a_step_once(tmp_path):
    calls = []
    step = Step("kind", {}, lambda folder: (calls.append(folder), time.sleep(0.2)))
    threads = [threading.Thread(target=Store(tmp_path, str(i)).get, args=(step,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(calls) == 1


@pytest.mark.slow
def test_a_method_counts_by_the_files_that_it_declares(job, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "reading_method.py").write_text(
        "from pathlib import Path\nfrom unlearn_lab.methods.method import Method\n"
        "class Reading(Method):\n    def input_files(self):\n        return ['weight.txt']\n"
        "    def loss(self, forget, retain):\n"
        "        return float(Path('weight.txt').read_text()) * self.task.mean_loss(self.model, forget)\n"
    )
    method = ["method=ga", "method._target_=reading_method.Reading"]
    with pytest.raises(UserError, match=r"Reading reads weight\.txt, and there is no such file"):
        job(*method)
    for text, expected in (("-1", FROM_UNLEARNING), ("-1", set()), ("1", FROM_UNLEARNING)):
        (tmp_path / "weight.txt").write_text(text)
        assert job(*method) == expected
    assert capfd.readouterr().out.count("in a file that the method reads") == 1


@pytest.mark.slow
def test_one_line_says_how_a_step_differs_from_a_stored_one(job, capfd):
    def reasons(*changes):
        capfd.readouterr()
        job(*changes)
        return [line.partition(" in ")[2] for line in capfd.readouterr().out.splitlines() if "computed again" in line]

    assert reasons("method.beta=0.2") == ["beta (0.1 → 0.2)"]
    assert reasons("finetune.batch_size=3")[0].startswith("batch_size (")
    assert reasons("method=ga") == reasons("seed=1") == reasons() == []
