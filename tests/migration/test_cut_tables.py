"""A results.csv that was cut short is never a finished job's."""

import json
import shutil

import pytest
import tiny
from release import golden

from unlearn_lab import load_results, run
from unlearn_lab.errors import Notice
from unlearn_lab.migration.cut_tables import is_complete
from unlearn_lab.report.cells import cells_of
from unlearn_lab.results.load import job_folders, stored_job, stored_jobs


def test_every_cut_of_the_first_releases_tables_is_seen(tmp_path):
    for job in map(stored_job, job_folders(golden.unpack(tmp_path, "bb264b2") / "outputs")):
        assert "rows" not in job.record
        whole = [rows for rows in range(len(job.table) + 1) if is_complete(job.table[:rows], job.record)]
        assert whole == [len(job.table)], job.name


def test_a_cut_table_is_named_left_out_and_rebuilt_from_the_store(tmp_path, capfd):
    job, out = tiny.own_text(tmp_path), tmp_path / "out"
    run(job)
    table = tiny.only_job(out) / "results.csv"
    whole = table.read_bytes()
    for size in (0, 20, len(whole) // 2, whole.rindex(b"\n", 0, -1) + 1, len(whole) - 3):
        table.write_bytes(whole[:size])
        with pytest.warns(Notice, match="was cut short"):
            assert set(load_results(out).status) <= {"truncated"}
            assert cells_of(stored_jobs([table.parent])) == []
    assert tiny.command("report", out) == 0
    assert "was cut short" in (out / "report/index.html").read_text()

    capfd.readouterr()
    run(job)
    assert "It is rebuilt from the store now." in capfd.readouterr().out
    assert (table.read_bytes(), tiny.computed(out)) == (whole, set())


def test_a_later_format_is_refused_by_name(tmp_path):
    folder = shutil.copytree(job_folders(golden.unpack(tmp_path, "bb264b2") / "outputs")[0], tmp_path / "later")
    (folder / "job.json").write_text(json.dumps(json.loads((folder / "job.json").read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="from a later release"):
        load_results(folder)
