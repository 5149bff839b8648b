"""The cleaned file has the input's format, and its other rows are unchanged."""

import gzip
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest

from unlearn_lab.data.read import records_of
from unlearn_lab.data.source import Source
from unlearn_lab.erasure.cleaned import write_without

TABLE = pd.DataFrame({"text": ["café one", "Secret two", "=three"], "n": [1.5, 2.0, None]})
TEXTS = {  # what stands before the second row, that row, and what follows
    "a.csv": ('Export\r\n\r\nn;text\r\n007;"é\r\n x"\r\n;\r\n', '2;"Secret\n\nline"\r\n', "3;  last"),
    "a.tsv": ('n\ttext\n1\tsay "é\n', "2\tSecret\n", "3\tx\n"),
    "a.jsonl": ('{"text":"é",  "n": 1.10}\n\n', '{"text": "Secret"}\n', '{"text": "\\u00e9"}\n'),
    "a.txt": ("é one\n\n", "Secret\n", " three \n"),
    "b.txt": ("é\none<|endoftext|>", "\nSecret\ntwo<|endoftext|>", "\nthree"),
}


def cleaned(path):
    source, out = Source("--data", str(path)), path.parent / "out" / path.name
    out.parent.mkdir(exist_ok=True)
    write_without(source, records_of(source), {1}, out)
    return out


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", TEXTS)
def test_a_text_file_keeps_every_other_byte(name, encoding, tmp_path):
    before, row, after = TEXTS[name]
    (tmp_path / name).write_bytes((before + row + after).encode(encoding))
    assert cleaned(tmp_path / name).read_bytes() == (before + after).encode(encoding)


def test_a_packed_file_stays_packed(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv.gz", index=False)
    assert gzip.decompress(cleaned(tmp_path / "a.csv.gz").read_bytes()).decode() == TABLE.drop(1).to_csv(index=False)


@pytest.mark.parametrize("orient", ["records", "columns", "split", "table"])
def test_json_keeps_its_shape(orient, tmp_path):
    TABLE.to_json(tmp_path / "a.json", orient=orient, indent=1)
    assert json.loads(cleaned(tmp_path / "a.json").read_text()) == json.loads(TABLE.drop(1).to_json(orient=orient))


def test_a_column_of_categories_loses_the_removed_value(tmp_path):
    TABLE.astype({"text": "category"}).to_parquet(tmp_path / "a.parquet")
    before, after = map(pyarrow.parquet.read_table, (tmp_path / "a.parquet", out := cleaned(tmp_path / "a.parquet")))
    assert after.schema == before.schema and after.to_pylist() == before.take([0, 2]).to_pylist()
    assert "Secret" not in pd.read_parquet(out).text.cat.categories


def test_a_workbook_keeps_text_as_text_and_no_trace_of_the_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Export"], [], ["text", "n"], ["one", 1], ["Secret", 2], ["=three", 3]):
        book.active.append(row)
    book.active["A6"].data_type = "s"
    book.create_sheet("notes").append(["Secret"])
    book.save(tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(out := cleaned(tmp_path / "a.xlsx"), data_only=True).active
    assert [*sheet.values] == [("Export", None), (None, None), ("text", "n"), ("one", 1), ("=three", 3)]
    with zipfile.ZipFile(out) as archive:
        assert not any(b"Secret" in archive.read(name) for name in archive.namelist())
