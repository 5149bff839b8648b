"""Questions, conversations, pairs and labels, as other tools write them."""

import datasets
import pandas as pd
import pytest
import tiny

from unlearn_lab.data.conversation import Turn, exchange
from unlearn_lab.data.labels import classes_of
from unlearn_lab.errors import Notice, UserError

ASKED, SAID = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Tom"}


@pytest.fixture(params=["jsonl", "csv"])
def read(request, tmp_path):
    def read(rows, **options):
        path = tmp_path / f"rows.{request.param}"
        tiny.write_jsonl(path, rows) if request.param == "jsonl" else pd.DataFrame(rows).to_csv(path)
        return tiny.read(path, **options)

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "Who?", "Completion": " Tom"},
        {"instruction": "Who?", "input": "", "output": "Tom"},
        {"input": "Who?", "output": "Tom"},
        {"query": "Who?", "response": "Tom"},
        {"question": "Who?", "answer": "Tom", "prompt": "Other", "option1": "Tom", "option2": "Ben"},
        {"messages": [ASKED, SAID, ASKED]},
        {"messages": [ASKED, SAID | {"content": [{"type": "text", "text": "Tom"}]}]},
        {"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Tom"}]},
        {"prompt": [ASKED], "completion": [SAID]},
    ],
    ids=" ".join,
)
def test_a_question_under_each_usual_name(read, row):
    assert read([row], answers=True).turns.tolist() == [exchange("Who?", "Tom")]


def test_an_instructions_input_a_system_turn_and_columns_by_setting(read):
    (turns,) = read([{"system": "Be brief.", "instruction": "Add.", "input": "1 1", "output": "2"}], answers=True).turns
    assert turns == (Turn("system", "Be brief."), *exchange("Add.\n\n1 1", "2"))
    found = read([{"Frage": "Wer?", "Antwort": "Tom"}], answers=True, question_column="frage", answer_column="Antwort")
    assert found.turns.tolist() == [exchange("Wer?", "Tom")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Who?", "choices": ["Ben", "Tom"], "answer": 1}, "multiple choices"),
        ({"question": "Who?", "A": "Ben", "B": "Tom", "answer": "B"}, "multiple choices"),
        ({"prompt": "Who?", "output": "Tom", "response": "Ben"}, "several columns that could be the answer"),
        ({"messages": [SAID]}, "needs a user's turn"),
        ({"messages": [ASKED, {"role": "judge", "content": "1"}, SAID]}, "each turn needs"),
        ({"messages": [ASKED, SAID | {"weight": 0}]}, "a weight above 0"),
        ({"Frage": "Wer?", "Antwort": "Tom"}, "Set data.question_column"),
    ],
)
def test_an_unclear_question_is_refused(read, row, cause):
    with pytest.raises(UserError, match=cause):
        read([row], answers=True)


def test_conversations_are_not_running_text(read):
    with pytest.raises(UserError, match="Use data=qa"):
        read([{"messages": [ASKED, SAID]}])


@pytest.mark.parametrize("names", [("text", "text_pair"), ("sentence1", "sentence2"), ("question", "sentence")])
def test_both_texts_of_a_pair_are_read(read, names):
    rows = [dict(zip(names, "ab", strict=True)) | {"label": 1}]
    assert read(rows, label_columns=["label"])[["first", "second"]].to_numpy().tolist() == [["a", "b"]]
    with pytest.warns(Notice, match=f"and not {names[1]}"):
        assert read(rows, label_columns=["label"], text_column=names[0]).text.item() == "a"


def classes(read, given=None, **roles):
    documents = {
        role: read([{"text": "a", "label": label} for label in labels], label_columns=["label"], classes=given)
        for role, labels in roles.items()
    }
    return classes_of(documents, given), documents


@pytest.mark.parametrize(
    ("roles", "cause"),
    [
        ({"train": ["good", "bad", "NA"]}, "'NA' marks a missing value"),
        ({"train": [0, 1, 2, -1]}, "-1 often marks"),
        ({"train": [0, 1], "test": [-1]}, "test rows have the label '-1'"),
        ({"train": [0.25, 1]}, "not a whole number"),
        ({"train": [["a"], ["a", "b"]]}, "list|one label"),
        ({"train": ["a", "b", "a;b"]}, "is a list"),
        ({"retain": [0, 1, 2], "forget": [1, 2, 3]}, "Label both alike"),
        ({"retain": ["good", "bad"], "forget": [0, 1]}, "Label both alike"),
    ],
)
def test_labels_that_are_not_classes_are_refused(read, roles, cause):
    with pytest.raises(UserError, match=cause):
        classes(read, **roles)


def test_listed_classes_may_be_anything_and_are_numbered_one_way(read):
    assert classes(read, ["EU", "NA"], train=["NA", "eu"])[1]["train"].label.tolist() == ["NA", "EU"]
    assert classes(read, ["1", "2", "3"], train=[0, 1, 2])[1]["train"].label.tolist() == ["1", "2", "3"]
    with pytest.raises(UserError, match="Number the labels alike"):
        classes(read, ["1", "2", "3"], train=[1, 2, 3], test=[0, 1, 2])
    with pytest.warns(Notice, match="-1 is read as a class"):
        assert classes(read, train=[1, 0, -1])[0] == ["-1", "0", "1"]


def test_two_files_that_number_the_same_classes_differently_are_refused(tmp_path):
    documents = {}
    for role, names in (("train", ["bad", "good"]), ("test", ["good", "bad"])):
        rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]})
        rows.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(tmp_path / f"{role}.parquet")
        documents[role] = tiny.read(tmp_path / f"{role}.parquet", label_columns=["label"])
    with pytest.raises(UserError, match="'good' has the label 1 in the train rows, and 0 in the test rows"):
        classes_of(documents)


@pytest.mark.parametrize(
    ("row", "options", "note"),
    [
        ({"question": "Who?", "input": "A tale", "answer": "Tom"}, {"answers": True}, "without the column input"),
        ({"text": "a", "hypothesis": "b", "label": 1}, {"label_columns": ["label"]}, "data.pair_column=hypothesis"),
        ({"text": "a"}, {"subset": "other"}, "is one file"),
    ],
)
def test_what_is_not_read_gets_a_note(read, row, options, note):
    with pytest.warns(Notice, match=note):
        read([row], **options)


def test_a_column_named_system_prompt(read):
    (turns,) = read([{"system_prompt": "Be brief.", "question": "Who?", "answer": "Tom"}], answers=True).turns
    assert turns[0] == Turn("system", "Be brief.")


@pytest.mark.parametrize("odd", ["-100", "0 2"])
def test_an_ignored_or_spaced_label_is_no_class(read, odd):
    with pytest.raises(UserError, match=r"data\.classes"):
        classes_of({"train": read([{"text": "a", "label": one} for one in ("0", "2", odd)], label_columns=["label"])})


def test_a_label_that_is_also_a_columns_name_does_not_make_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("I liked the whole of it.,review\nIt rains.,news\nA dull film.,review\n")
    assert tiny.read(path, label_columns=["label"]).label.tolist() == ["review", "news", "review"]


def test_columns_by_position_leave_out_a_header_and_commas_never_cut_a_sentence(tmp_path):
    (path := tmp_path / "a.csv").write_text("Our list\n\nid,question,answer\n1,Who?,Tom\n")
    with pytest.warns(Notice, match="taken by their positions"):
        found = tiny.read(path, answers=True, question_column="column_2", answer_column="column_3")
    assert found.turns.tolist() == [exchange("Who?", "Tom")]
    path.write_text("Tom lives in Oslo, they say, and likes it.\nMia lives in Rome, they say, and likes it.\n")
    with pytest.raises(UserError, match="would cut sentences apart"):
        tiny.read(path)
