import gzip
import tracemalloc

import openpyxl
import pandas as pd
import pytest
import tiny

from unlearn_lab.data.request import read_request
from unlearn_lab.errors import UserError
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("cell", "stray"), [("XFD1048576", " "), ("XFD9", "x")])
@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
def test_a_workbook_with_a_stray_cell_far_away(tmp_path, cell, stray):
    book = openpyxl.Workbook()
    for row in (["A title"], [], ["id", None, "text"], [1, None, "one"], [], [], [2.0, None, 7.0]):
        book.active.append(row)
    book.active[cell] = stray
    book.save(tmp_path / "rows.xlsx")
    assert tiny.read(tmp_path / "rows.xlsx").text.to_dict() == {0: "one", 1: "7"}


def test_a_packed_file_past_the_limit_is_refused_without_being_held(tmp_path):
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(b'{"text": "%s"}\n' % (b"a" * 10**6) * 10) * 1000)

    def read():
        with pytest.raises(UserError, match=r"limit of data.max_gb=0.3 GB"):
            tiny.read(tmp_path / "rows.jsonl.gz", max_gb=0.3)

    assert peak_of(read) < 0.1e9


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv.xz", "rows.parquet", "rows.xlsx", "rows.arrow", "shards"])
def test_the_limit_holds_for_each_kind_of_source(tmp_path, name):
    rows, path = pd.DataFrame({"text": ["word " * 200] * 100}), tmp_path / name
    if name == "shards":
        for part in range(10):
            tiny.write_jsonl(path / f"part-{part}.jsonl", rows.text[:10])
    elif name == "rows.jsonl":
        tiny.write_jsonl(path, rows.text)
    else:
        distinct = rows.assign(text=rows.text + rows.index.astype(str))
        {".xz": rows.to_csv, ".parquet": rows.to_parquet, ".xlsx": distinct.to_excel, ".arrow": rows.to_feather}[
            path.suffix
        ](path)
    assert len(tiny.read(path, max_gb=0.001)) == 100
    with pytest.raises(UserError, match="max_gb"):
        tiny.read(path, max_gb=0.00005)


def test_the_limit_holds_for_a_request_and_names_no_folder(tmp_path):
    (tmp_path / "request.txt.gz").write_bytes(gzip.compress(b"1\n" * 1000))
    with pytest.raises(UserError, match="max_gb"):
        read_request(str(tmp_path / "request.txt.gz"), 0.00005)
    (raised,) = jobs_of(parse(["data.max_gb=20"]))
    assert (raised.data.max_gb, raised.folder) == (20, jobs_of(parse([]))[0].folder)
