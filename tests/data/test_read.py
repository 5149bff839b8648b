import csv
import gzip
import io
import json

import pandas as pd
import pytest
import tiny

from unlearn_lab.data.read import Source, read_documents
from unlearn_lab.data.request import read_request
from unlearn_lab.data.textfile import MAX_ROW
from unlearn_lab.errors import Notice, UserError

TEXTS = ["Zoë said “no”, twice; then left.", "null", "NA", 'a "quoted" word', "007"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def delimited(delimiter, header=("id", "text"), texts=TEXTS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *enumerate(texts)])
    return out.getvalue()


def read(path, **options):
    return read_documents(Source("data.retain", str(path), **options)).text.tolist()


@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n\n".join(TEXTS).encode()),
        ("crlf é.TXT", "\r\n".join(TEXTS).encode("utf-8-sig")),
        ("wide.txt", "\n".join(TEXTS).encode("utf-16")),
        ("a.jsonl", LINES.encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("lines.json", LINES.encode()),
        ("a.json", json.dumps([{"Text": text} for text in TEXTS], indent=2).encode()),
        ("strings.json", json.dumps(TEXTS).encode()),
        ("wrapped.json", json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}).encode()),
        ("pandas.json", pd.DataFrame({"id": 1, "text": TEXTS}).to_json().encode()),
        ("titled.csv", ("Review\n" + delimited(",")).encode()),
        ("wide.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.csv.gz", gzip.compress(delimited(",").encode("utf-8-sig"))),
        ("unicode text.tsv", delimited("\t").encode("utf-16")),
        ("a.parquet.gz", gzip.compress(pd.DataFrame({"Text": TEXTS}).to_parquet())),
        ("a.csv", delimited(",").encode()),
        ("excel.csv", ("My export;\r\n\r\n" + delimited(";", ("ID", " Text ")) + ";\r\n").encode("cp1252")),
        ("a.tsv", delimited("\t").encode()),
        ("a.parquet", pd.DataFrame({"sentence": TEXTS}).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == TEXTS


def test_a_document_may_span_lines(tmp_path):
    texts = ["one\ntwo", "three"]
    (tmp_path / "a.csv").write_bytes(delimited(",", texts=["one\r\ntwo", "three"]).encode())
    (tmp_path / "books").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / "books" / f"{number}.txt").write_text(text)
    assert read(tmp_path / "a.csv") == read(tmp_path / "books") == texts


def test_rows_with_no_text_are_counted_and_the_rest_keep_their_numbers(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", ["a", " ", {"text": None}, "d"])
    with pytest.warns(Notice, match="left out 2 of 4"):
        assert read_documents(Source("data.retain", str(path))).text.to_dict() == {0: "a", 3: "d"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": oops}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"words": "a"}', "It has: words. Set data.text_column"),
        ("a.jsonl", '{"story": "a", "body": "b"}', "several columns"),
        ("a.jsonl", '{"text": ["a"]}', "row 0: the text is of type list"),
        ("a.jsonl", "", "no rows"),
        ("a.csv", "text\nHello, world\n", "line 2: 2 cells under 1 columns"),
        ("a.csv", 'text\n"never closed\nnext\n', "unexpected end of data"),
        ("a.csv", "title,type\nOne,comment\nTwo,story\nThree,job\n", "It has: title, type. Set data.text_column"),
        ("a.parquet", "not parquet", "Cannot read"),
        ("a.jsonl.gz", "not gzip", "Cannot read"),
        ("a.xlsx", "", "unknown kind of file"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz", "a.csv.gz", "a.json.gz"])
def test_a_row_over_the_limit_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b'"text"\n"' + b"a" * (MAX_ROW + 1) + b'"\n', 1))
    with pytest.raises(UserError, match=r"(line 2|row 1): it is over the limit of 20,000,000"):
        read(tmp_path / name)


@pytest.mark.parametrize(("depth", "refused"), [(99, False), (100, True), (200_000, True)])
def test_nesting_over_the_limit_is_refused(tmp_path, depth, refused):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b", "more": ' + "[" * depth + "]" * depth + "}")
    if refused:
        with pytest.raises(UserError, match="nested more than 100 deep"):
            read(tmp_path / "a.jsonl")
    else:
        assert read(tmp_path / "a.jsonl") == ["a", "b"]


@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
def test_an_encoding_that_shows_only_late_in_a_large_file(tmp_path):
    texts = ["plain words " * 99 + "end"] * 1000 + [TEXTS[0]]
    (tmp_path / "a.txt").write_bytes("\n".join(texts).encode("cp1252"))
    assert read(tmp_path / "a.txt") == texts


@pytest.mark.parametrize("gap", ["n/a", "#DIV/0!", "NULL"])
def test_a_missing_number_is_not_a_class(tmp_path, gap):
    (tmp_path / "a.csv").write_text(f"text,label\na,0\nb,1E+00\nc,{gap}\n")
    with pytest.raises(UserError, match="row 2: the labels are numbers"):
        read(tmp_path / "a.csv", label_columns=["label"])


def test_a_stray_byte_does_not_turn_utf8_into_another_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("café\n".encode() + b"caf\xe9\n")
    with pytest.raises(UserError, match="line 2: it is not UTF-8"):
        read(tmp_path / "a.txt")


@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
def test_a_folder_gives_the_rows_that_its_files_do(tmp_path):
    for name, content in {
        "split/train.csv": delimited(","),
        "books/a.txt": "a\nb",
        "books/b.txt": "c",
        "books/i.json": "{}",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (read(tmp_path / "split"), read(tmp_path / "books")) == (TEXTS, ["a\nb", "c"])


def test_wrong_answers_in_a_csv_cell_are_a_list(tmp_path):
    pd.DataFrame([{"question": "Who?", "answer": "Tom", "perturbed_answer": ["Ben", "Mia's"]}]).to_csv(
        tmp_path / "a.csv"
    )
    assert read_documents(Source("data.forget", str(tmp_path / "a.csv"), answers=True)).wrong.item() == ["Ben", "Mia's"]


def test_a_question_needs_its_answer(tmp_path):
    (tmp_path / "a.csv").write_text("Question;Answer\nWho?;Tom\nWhere?;\n")
    with pytest.raises(UserError, match="row 1: it has no answer"):
        read(tmp_path / "a.csv", answers=True)


def test_labels_are_the_same_however_a_number_is_written(tmp_path):
    rows = [{"text": "a", "Label": label} for label in (1, 1.0, "1", " 1.0", "good", True)]
    source = Source("data.train", str(tiny.write_jsonl(tmp_path / "a.jsonl", rows)), label_columns=["coarse", "label"])
    assert read_documents(source).label.tolist() == ["1", "1", "1", "1", "good", "true"]
    for bad in (None, "", 0.5, [1]):
        tiny.write_jsonl(tmp_path / "a.jsonl", [*rows, {"text": "b", "label": bad}])
        with pytest.raises(UserError, match="row 6"):
            read_documents(source)


@pytest.mark.parametrize(
    "content",
    [
        "3\n0\n12\n",
        "row\r\n12\r\n\r\n3.0\r\n0",
        "0, 3,12",
        "Requests\nRow;why\n3;asked\n0;x\n1.2E+01;y",
        "[0,\n 3, 12]",
    ],
)
def test_a_request_in_each_form(tmp_path, content):
    (tmp_path / "ids").write_bytes(content.encode("utf-8-sig"))
    assert read_request(str(tmp_path / "ids")) == [0, 3, 12]


@pytest.mark.parametrize("content", ["", "row\n", "id,label\n3,1\n4,0", "1\ntwo", "1.5", "[1, [2]]", "[1,"])
def test_a_request_that_is_not_row_numbers_is_refused(tmp_path, content):
    (tmp_path / "ids").write_text(content)
    with pytest.raises(UserError, match=r"forget\.file"):
        read_request(str(tmp_path / "ids"))


def test_a_tsv_that_quotes_nothing_keeps_its_rows_and_its_quotes(tmp_path):
    texts = ['"it was good', "bad one", 'so he said"', '"Well" is a word']
    (tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read(tmp_path / "a.tsv") == texts


def test_a_folder_of_text_says_what_it_skips_and_is_not_taken_for_splits(tmp_path):
    for name in ("one.txt", "notes.md"):
        (tmp_path / name).write_text(name)
    with pytest.warns(Notice, match="skipped 1 others, such as notes"):
        assert read(tmp_path) == ["one.txt"]
    (tmp_path / "train.txt").write_text("a")
    with pytest.raises(UserError, match="a file for each split"):
        read(tmp_path)
