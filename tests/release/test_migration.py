"""Which entries of store format 1 a job takes over. A plan shows that with no training."""

import errno
import json
import os
import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
import transformers
from release import jobs
from release.digests import PACKAGE

from unlearn_lab import load_results, run
from unlearn_lab.job.prepare import prepare
from unlearn_lab.migration import store as migration
from unlearn_lab.pipeline import plan
from unlearn_lab.report.cells import cells_of
from unlearn_lab.results.load import stored_jobs
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of

OWN, SCALED = jobs.STORED_LATER["own"], jobs.STORED_LATER["own with imports"]


def missing(*overrides):
    """The job's stages that the store lacks."""
    planned = plan(prepare(*jobs_of(parse(overrides)), uuid.uuid4().hex))
    return {label for label, step in planned.steps.items() if not planned.splits.setup.store.has(step)}


def edit(name, old, new, date=None):
    path = Path("mine", f"{name}.py")
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, date and (date, date))
    for module in ("halved", "scaled", "scale"):
        sys.modules.pop(module, None)
    shutil.rmtree("mine/__pycache__", ignore_errors=True)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_no_entry_is_moved_or_changed(released_later):
    before = files_in("outputs")
    for name in ("own", "own with imports", "selected"):
        assert missing(*jobs.STORED_LATER[name]) == set()
    assert missing(*jobs.STORED_LATER["lora"]) == {"finetune", "retrain 1", "unlearn"}  # they were rounded to 16 bits
    assert missing(*jobs.STORED_LATER["stories"]) == {"relearn_half", "relearn_half 1"}
    after = files_in("outputs")
    assert {path.parent.name for path in after.keys() - before.keys()} == {".migration"}
    assert {path: after[path] for path in before} == before


def test_a_users_method_is_taken_over_only_if_its_files_are_older(released_later):
    edit("scale", "2", "3")
    assert (missing(*SCALED), missing(*OWN)) == ({"unlearn"}, set())
    edit("halved", "class Halved", "# Once it is taken over, its code counts and not its date.\nclass Halved")
    assert missing(*OWN) == set()
    edit("halved", "- self.weight", "+ self.weight", date=-1)
    assert missing(*OWN) == {"unlearn", "relearn"}


def test_a_namesake_in_another_file_is_not_taken_for_the_method(released_later):
    shutil.copy2("mine/halved.py", "mine/twin.py")
    shutil.copy(PACKAGE / "methods/rmu.py", "mine/my_rmu.py")
    os.utime("mine/my_rmu.py", (0, 0))
    assert "unlearn" in missing(*OWN, "method._target_=twin.Halved")
    assert "unlearn" in missing(*jobs.STORED_LATER["stories"], "-cd", "mine", "method._target_=my_rmu.RMU")


def test_an_entry_of_edited_shipped_code_is_not_taken_over(released_later, monkeypatch):
    monkeypatch.setattr(migration, "was_shipped", lambda digest: False)
    assert "finetune" in missing(*jobs.STORED_LATER["selected"])


def test_an_entry_whose_parent_was_trained_again_is_not_taken_over(released_later):
    for path in Path("outputs/store/finetune").glob("*/entry.json"):
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"files": record["files"] | {"epoch-2.safetensors": "other"}}))
    assert missing(*OWN) == {"unlearn", "relearn"}


@pytest.mark.parametrize("later", [False, True])
def test_what_a_correction_has_voided_is_skipped(request, later, monkeypatch):
    """The second release's job with accumulation lists the correction, and the first release's jobs list none."""
    request.getfixturevalue("released_later" if later else "released")
    monkeypatch.setattr(migration, "faults_by_settings", lambda *_: {"accumulation": ("unlearn",)})
    job = jobs.STORED_LATER["selected"] if later else jobs.STORED["classifier"]
    assert missing(*job) == (set() if later else {"unlearn"})


def test_a_job_with_an_uncorrected_fault_is_not_averaged_with_a_sound_one(released_later):
    (folder,) = Path("outputs").glob("runs/*/*_high_loss_*")
    record = json.loads((folder / "job.json").read_text())
    other = shutil.copytree(folder, folder.with_name("other_seed"))
    record["settings"]["seed"] = 1
    for sizes in ([2], [1, 1]):
        (other / "job.json").write_text(json.dumps(record))
        assert [len(cell.jobs) for cell in cells_of(stored_jobs([folder, other]))] == sizes
        record["provenance"].pop("corrections", None)


def test_a_migration_that_is_killed_at_any_write_finishes_on_the_next_run(released_later, monkeypatch):
    replace, left = Path.replace, []

    def killed(draft, target):
        if not left.pop():
            raise KeyboardInterrupt
        return replace(draft, target)

    for writes in range(100):
        shutil.rmtree("outputs/store/.migration", ignore_errors=True)
        left[:] = [False, *[True] * writes]
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "replace", killed)
            missing(*OWN)
        assert missing(*OWN) == set()
        if left:
            break
    assert 4 < writes < 99


def test_a_store_that_cannot_be_written_to_is_still_read(released_later, monkeypatch, capfd):
    run(OWN)  # for the measurements that the release lacked
    shutil.rmtree("outputs/store/.migration")
    store, before = Path("outputs/store").resolve(), files_in("outputs/store")

    def guarded(function):
        def call(path, *arguments, **options):
            if path.resolve().is_relative_to(store) and not (function.__name__ == "mkdir" and path.exists()):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *arguments, **options)

        return call

    for name in ("write_bytes", "touch", "mkdir", "unlink", "rename"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    values = load_results(next(Path("outputs").glob("runs/*/*_halved_*"))).value
    assert sorted(run(OWN).value.dropna()) == pytest.approx(sorted(values.dropna()))
    assert files_in("outputs/store") == before


@pytest.mark.parametrize("name", ["own", "frozen"])
def test_a_default_that_transformers_added_before_the_upgrade_changes_nothing(released, monkeypatch, name):
    to_dict = transformers.PreTrainedConfig.to_dict
    monkeypatch.setattr(
        transformers.PreTrainedConfig, "to_dict", lambda config: {"rope_style": "plain"} | to_dict(config)
    )
    assert missing(*jobs.STORED[name]) == set()


def test_an_entry_that_could_not_be_read_once_is_found_later(released_later):
    records = [*Path("outputs/store").glob("finetune/*/entry.json")]
    for path in records:
        path.rename(path.with_name("away"))
    assert "finetune" in missing(*OWN)
    for path in records:
        path.with_name("away").rename(path)
    assert missing(*OWN) == set()


def test_an_old_stage_stays_when_its_parent_is_trained_again_to_the_same_weights(released_later):
    found = tiny.planned(*OWN, "recompute=finetune")
    old, store = tiny.planned(*OWN).splits.setup.store, found.splits.setup.store
    files = [path for path in old.get(found.original.step).folder.iterdir() if path.name != "entry.json"]
    store.get(found.original.step, lambda folder: [shutil.copy(path, folder) for path in files])
    assert missing(*OWN) == set()
