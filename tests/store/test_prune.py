import shutil

import pytest
import tiny
from filelock import FileLock

from unlearn_lab import run
from unlearn_lab.errors import UserError
from unlearn_lab.results.folder import JobFolder
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of


def test_pruning_shows_first_and_keeps_what_runs_need(tmp_path, capfd):
    job = [*tiny.own_text(tmp_path), "finetune.epochs=3", "relearn.epochs=0"]
    out = tmp_path / "out"
    run(job)
    tiny.write_jsonl(tmp_path / "forget.jsonl", [f"Row {number} is new." for number in range(20)])
    results = run(job)  # the first stages are now no job's

    def checkpoints():
        return sorted(f"{path.parts[-3]} {path.stem}" for path in out.glob("store/*/*/*.safetensors"))

    capfd.readouterr()
    before = checkpoints()
    assert tiny.command("store", "list", out) == tiny.command("store", "prune", out) == 0
    shown = capfd.readouterr().out
    assert (shown.count("no job uses it"), shown.count("earlier epochs"), checkpoints()) == (2, 1, before)
    with FileLock(tiny.only_job(out) / ".lock"):
        assert tiny.command("store", "prune", out, "--yes") == 2
    (queued,) = jobs_of(parse([*job, "seed=1"]))
    JobFolder.reserve(queued)
    assert tiny.command("store", "prune", out, "--yes") == 2
    shutil.rmtree(queued.folder)

    assert tiny.command("store", "prune", out, "--yes") == 0
    assert checkpoints() == ["finetune epoch-3", "unlearn epoch-1"]
    assert run(job).equals(results)
    assert tiny.computed(out) == set()
    run([*job, "method=npo"])
    with pytest.raises(UserError, match="Add recompute=finetune"):
        run([*job, "evaluation.max_targets=40"])
    run([*job, "evaluation.max_targets=40", "recompute=finetune"])
