import csv
import gzip
import io
import json
import textwrap
from datetime import date

import pandas as pd
import pyarrow as pa
import pytest
import tiny

from unlearn_lab.data import stories
from unlearn_lab.data.read import read_documents
from unlearn_lab.data.request import read_request
from unlearn_lab.data.source import Source
from unlearn_lab.data.textfile import MAX_ROW
from unlearn_lab.errors import Notice, UserError

TEXTS = ["Zoë said “no”, twice; then left.", "null", "NA", 'a "quoted" word', "007"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def delimited(delimiter, header=("id", "text"), texts=TEXTS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *enumerate(texts)])
    return out.getvalue()


def workbook(**sheets):
    with pd.ExcelWriter(out := io.BytesIO()) as book:
        for name, rows in sheets.items():
            pd.DataFrame([pd.Series(row, dtype=object) for row in rows]).to_excel(
                book, sheet_name=name, header=False, index=False
            )
    return out.getvalue()


def read(path, **options):
    return tiny.read(path, **options).text.tolist()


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
        ("a.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)),
        (
            "a.xlsx",
            workbook(Rows=[["My export"], [], ["ID", "Text"], *enumerate(TEXTS)], Empty=[], Notes=[["Read me"]]),
        ),
        ("index.csv", pd.DataFrame({"text": TEXTS}).to_csv().encode()),
        ("series.csv", pd.Series(TEXTS).to_csv().encode()),
        ("bare.csv", pd.Series(TEXTS).to_csv(header=False, index=False).encode()),
        ("bare index.csv", pd.Series(TEXTS).to_csv(header=False, sep=";").encode()),
        ("split.json", pd.DataFrame({"id": 1, "text": TEXTS}).to_json(orient="split").encode()),
        ("marks.txt", "\n<|endoftext|>\n".join([*TEXTS, ""]).encode()),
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
        ("a.xlsx", "not a zip", "as a spreadsheet"),
        ("a.docx", "", "unknown kind of file"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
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


@pytest.mark.parametrize("gap", ["n/a", "#DIV/0!", "NULL"])
def test_a_missing_number_is_not_a_class(tmp_path, gap):
    (tmp_path / "a.csv").write_text(f"text,label\na,0\nb,1E+00\nc,{gap}\n")
    with pytest.raises(UserError, match=r"row 2: .* marks a missing value"):
        read(tmp_path / "a.csv", label_columns=["label"])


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
        pd.Series([3, 0, 12]).to_csv(),
    ],
)
def test_a_request_in_each_form(tmp_path, content):
    (tmp_path / "ids").write_bytes(content.encode("utf-8-sig"))
    assert read_request(str(tmp_path / "ids")) == [0, 3, 12]


@pytest.mark.parametrize(
    "content",
    [
        "",
        "row\n",
        "id,label\n3,1\n4,0",
        "1\ntwo",
        "1.5",
        "[1, [2]]",
        "[1,",
        "1,000",
        "1,234",
        "1 000",
        "1,000, 2,000",
        "7\n1,000",
        "row\nn/a\n7",
    ],
)
def test_a_request_that_is_not_row_numbers_is_refused(tmp_path, content):
    (tmp_path / "ids").write_text(content)
    with pytest.raises(UserError, match=r"forget\.file"):
        read_request(str(tmp_path / "ids"))


def test_a_tsv_that_quotes_nothing_keeps_its_rows_and_its_quotes(tmp_path):
    texts = ['"it was good', "bad one", 'so he said"', '"Well" is a word']
    (tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read(tmp_path / "a.tsv") == texts


def test_a_leading_zero_in_a_request_may_be_a_header(tmp_path):
    pd.Series([17, 40]).to_csv(tmp_path / "ids.csv", index=False)
    with pytest.warns(Notice, match="header"):
        assert read_request(str(tmp_path / "ids.csv")) == [0, 17, 40]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_that_is_not_utf8_gets_a_note(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café".encode(encoding))
    with pytest.warns(Notice, match="is not UTF-8"):
        assert read(tmp_path / "a.txt") == ["café"]


def test_a_hard_wrapped_file_gets_a_note_and_one_of_sentences_gets_none(tmp_path, recwarn):
    sentences = stories.generate(0)["retain"][:40]
    (tmp_path / "lines.txt").write_text("\n".join(sentences))
    assert (read(tmp_path / "lines.txt"), len(recwarn)) == (sentences, 0)
    (tmp_path / "book.txt").write_text(textwrap.fill(" ".join(sentences), 70))
    with pytest.warns(Notice, match="hard-wrapped"):
        assert max(map(len, read(tmp_path / "book.txt"))) <= 70


def test_a_table_with_no_header_is_read_by_its_content_or_by_position(tmp_path):
    (path := tmp_path / "a.csv").write_text('good,"It was fine, really."\nbad,Not for me.\ngood,I liked it.\n')
    with pytest.warns(Notice, match="no header: read column 1 as the label and column 2 as the text"):
        found = tiny.read(path, label_columns=["label"])
    assert (found.label.tolist(), found.text[0]) == (["good", "bad", "good"], "It was fine, really.")
    assert read(path, text_column="column_1") == ["good", "bad", "good"]


def test_a_workbook_needs_its_sheet_named_and_its_dates_saved_as_text(tmp_path):
    (path := tmp_path / "a.xlsx").write_bytes(workbook(One=[["text"], ["007"]], Two=[["text"], [date(1987, 3, 14)]]))
    assert read(path, subset="one") == ["007"]
    for options, cause in (({}, "has the sheets One, Two"), ({"subset": "Two"}, "holds a date")):
        with pytest.raises(UserError, match=cause):
            read(path, **options)


def test_a_json_number_is_kept_as_it_is_written(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": 1.10}\n{"text": "1987-03-14"}')
    assert read(tmp_path / "a.jsonl") == ["1.10", "1987-03-14"]
