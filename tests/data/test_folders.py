import bz2
import gzip
import lzma

import datasets
import pytest
import tiny

from unlearn_lab import run
from unlearn_lab.data.labels import classes_of
from unlearn_lab.data.repository import load_records
from unlearn_lab.data.source import Source
from unlearn_lab.errors import Notice, UserError


def fill(folder, names):
    """Each file has one row, which is the file's name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        forms = {"jsonl": f'{{"text": "{name}"}}', "csv": f"text\n{name}"}
        (folder / name).write_text(forms.get(name.rpartition(".")[2].lower(), name))
    return folder


def names(location, **options):
    return " ".join(tiny.read(location, **options).text)


@pytest.mark.filterwarnings("error::unlearn_lab.errors.Notice")
@pytest.mark.parametrize(
    ("kept", "others", "split"),
    [
        ("part-1.jsonl part-2.csv part-10.JSONL", "README.md .hidden.jsonl", "train"),
        ("letters.jsonl news.jsonl training-manuals.jsonl", "", "train"),
        ("Train-0.jsonl Train-1.jsonl", "Test-0.jsonl Dev.jsonl", "train"),
        ("imdb_test.csv", "imdb_train.csv", "test"),
        ("val.jsonl", "train.jsonl", "validation"),
        ("train-00000-of-00001.txt", "test-00000-of-00001.txt", "train"),
        ("train/neg/2.txt train/pos/1.txt", "test/neg/1.txt", "train"),
        ("a.md b/c.txt test-of-strength.md", "README.md", "train"),
        ("data/old_news-00000-of-00001.jsonl", "data/fresh-00000-of-00001.jsonl", "old_news"),
        ("forget.jsonl", "retain.jsonl", "forget"),
        ("a.jsonl b.jsonl", "", "test"),
        ("dog-training.txt driving-test.txt", "LICENSE.txt CHANGELOG.md", "train"),
        ("imdb_train.txt", "imdb_test.txt", "train"),
        ("trainset.jsonl", "testset.jsonl", "train"),
        ("TestData.csv", "TrainData.csv", "test"),
    ],
)
def test_a_folder_gives_all_shards_of_one_split_in_natural_order(tmp_path, kept, others, split):
    assert names(fill(tmp_path, f"{kept} {others}"), split=split) == kept


@pytest.mark.parametrize(
    ("files", "kept", "note"),
    [
        ("a-00000-of-00003.jsonl a-00002-of-00003.jsonl", None, "only 2 of the 3 shards"),
        ("a.txt b.txt c.pdf", "a.txt b.txt", "skipped 1 of its 3 files for their kind: c.pdf"),
        ("dev/a.txt one.txt two.txt", None, "read all documents, also a.txt"),
        ("train.jsonl notes.md plan.md", "train.jsonl", "skipped 2 of its 3 files"),
        ("train.jsonl train.csv", "train.jsonl", "skipped train.csv"),
        ("train.jsonl labels.csv", "train.jsonl", "files that name no split: labels.csv"),
    ],
)
def test_what_is_skipped_or_missing_gets_a_note(tmp_path, files, kept, note):
    with pytest.warns(Notice, match=note):
        assert names(fill(tmp_path, files)) == (kept or files)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("forget.jsonl retain.jsonl", "has the splits forget, retain"),
        ("test.jsonl", "has the splits test, and not train"),
        ("letters.jsonl test-results.jsonl", "may be another split"),
        ("one.txt two.txt train.txt test.txt", "named for a split"),
        ("a.pdf", "holds no file of rows"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        names(fill(tmp_path, files))


def test_a_pattern_picks_files_of_one_split(tmp_path):
    fill(tmp_path, "train-2.jsonl train-10.jsonl test-1.jsonl")
    assert names(tmp_path / "train-*") == "train-2.jsonl train-10.jsonl"
    for pattern, cause in (("*.jsonl", "splits test, train"), ("*.csv", "matches no file")):
        with pytest.raises(UserError, match=cause):
            names(tmp_path / pattern)


def test_what_save_to_disk_wrote(tmp_path):
    rows = datasets.Dataset.from_dict({"text": [f"{number:03}" for number in range(12)]})
    datasets.DatasetDict(train=rows, unseen=rows.select([5])).save_to_disk(tmp_path, num_shards={"train": 12})
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "cached"})
    assert names(tmp_path) == names(tmp_path / "train") == " ".join(rows["text"])
    assert names(tmp_path, split="unseen") == names(next(tmp_path.glob("unseen/data-*"))) == "005"


def test_a_readme_that_lists_the_files_decides_and_no_text_becomes_a_number(tmp_path):
    fill(tmp_path, "other.csv")
    (tmp_path / "wanted.csv").write_text("text\n007\n1.10\n")
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: mine\n  data_files: wanted.csv\n---\n")
    assert names(tmp_path, subset="mine") == "007 1.10"
    for options, cause in (({"subset": "mien"}, "Set data.subset"), ({"split": "test"}, "has the splits train")):
        with pytest.raises(UserError, match=cause):
            names(tmp_path, **options)
    assert [row["text"] for row in load_records(Source("data.retain", "", subset="mine"), tmp_path)] == ["007", "1.10"]


@pytest.mark.parametrize(("name", "content"), [("train1.txt", "a\nb\n"), ("train.csv", "text,x\na,1\n,\nb,2\n")])
def test_a_shard_gives_a_row_for_each_line_that_has_text(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert names(tmp_path, subset="default") == "a b"


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("text,label\nc,neg\nd,pos", "other labels in a.csv"),
        ("text,label,label_text\nc,1,neg\nd,0,pos", "has the label"),
    ],
)
def test_shards_that_label_differently_are_refused(tmp_path, second, cause):
    (tmp_path / "a.csv").write_text("text,label,label_text\na,0,neg\nb,1,pos")
    (tmp_path / "b.csv").write_text(second)
    with pytest.raises(UserError, match=cause):
        classes_of({"train": tiny.read(tmp_path, label_columns=["label"])})


@pytest.mark.parametrize(("ending", "module"), [("bz2", bz2), ("xz", lzma), ("gz", gzip)])
def test_a_packed_shard_is_read_and_a_cut_one_is_named(tmp_path, ending, module):
    (file := tmp_path / f"a.txt.{ending}").write_bytes(module.compress(b"Tom ran."))
    assert names(tmp_path) == "Tom ran."
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="Cannot read"):
        names(tmp_path)


def test_tofus_first_folder_has_no_holdout_and_loses_no_forget_row(tmp_path, capfd):
    job = [override for override in tiny.own_text(tmp_path) if not override.startswith("data")]
    (tiny.save_questions(tmp_path / "tofu") / "holdout10.jsonl").unlink()
    run([*job, "data=tofu", f"data.source={tmp_path / 'tofu'}", "evaluation.max_generated=0", "relearn.epochs=0"])
    data = tiny.last_record(tmp_path / "out")["provenance"]["data"]
    assert (data["forget"]["rows"], "forget_test" in data) == (12, False)
    assert "has no holdout10" in capfd.readouterr().out
