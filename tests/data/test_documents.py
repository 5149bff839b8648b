import itertools

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from unlearn_lab.data import encode, stories
from unlearn_lab.data.documents import load_documents
from unlearn_lab.data.labels import classes_of
from unlearn_lab.errors import Notice, UserError
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of

TOKENIZER = encode.train_tokenizer(["a b c"], 260)


def documents_of(folder, retain, forget, *overrides):
    files = [
        f"data.{role}={tiny.write_jsonl(folder / f'{role}.jsonl', rows)}"
        for role, rows in (("retain", retain), ("forget", forget))
    ]
    (job,) = jobs_of(parse(["data=text", *files, *overrides]))
    return {
        role: rows.text.tolist()
        for role, rows in load_documents(job.data, pretrain=not job.model.pretrained, corpus=True).items()
    }


def test_every_document_has_one_role_whatever_the_method_and_seed(tmp_path):
    retain, forget = [f"r{i}" for i in range(2000)], [f"f{i}" for i in range(50)]
    found = documents_of(tmp_path, retain, forget, "model.pretrained=false")
    sizes = {"test": 200, "extra": 100, "pretrain": 850, "retain": 850, "forget_test": 5, "forget": 45}
    assert {role: len(rows) for role, rows in found.items()} == sizes
    assert sorted(itertools.chain(*found.values())) == sorted(retain + forget)
    assert set(found["forget"] + found["forget_test"]) == set(forget)
    assert found == documents_of(tmp_path, retain, forget, "model.pretrained=false", "method=rmu", "seed=5")


def test_one_source_can_be_sampled_alone(tmp_path):
    retain, forget = [f"r{i}" for i in range(50)], [f"f{i}" for i in range(50)]
    whole = ("data.held_out_rows=0", "data.extra_rows=0")
    with pytest.warns(Notice):
        found = documents_of(tmp_path, retain, forget, *whole, "data.max_documents={forget:7}")
    assert (found["retain"], len(found["forget"])) == (retain, 7)
    with pytest.raises(UserError, match=r"limits train, and data\.train is not set"):
        documents_of(tmp_path, retain, forget, "data.max_documents={train:7}")


def test_forget_rows_that_are_retained_too_are_counted(tmp_path):
    with pytest.warns(Notice) as notices:
        documents_of(tmp_path, ["a", "b", "c"], ["c", "d"])
    assert any("1 of 2 forget rows also occur" in str(notice.message) for notice in notices)


@given(
    st.lists(st.text("abc é", min_size=1, max_size=9), min_size=1, max_size=9), st.integers(4, 12), st.integers(2, 4)
)
def test_packing_loses_only_a_short_last_chunk(texts, max_length, min_length):
    stream = [token for text in texts for token in [*TOKENIZER(text)["input_ids"], TOKENIZER.eos_token_id]]
    tail = len(stream) % max_length
    columns = encode.Encoding(TOKENIZER).packed(texts, max_length, min_length)[0].columns
    assert (
        columns["input_ids"][columns["attention_mask"]].tolist() == stream[: len(stream) - tail * (tail < min_length)]
    )
    assert columns["attention_mask"][:-1].all()


def test_the_invented_world_is_in_no_story_and_its_questions_are_held_out():
    corpus, people = stories.generate(0), stories.world(0)
    told = " ".join(corpus["retain"])
    assert not any(person[slot] in told for person in people for slot in ("name", "home"))
    assert not any("?" in text for text in corpus["forget"])
    assert len(corpus["forget_test"]) == 3 * len(people)
    assert corpus == stories.generate(0) != stories.generate(1)


def labelled(folder, labels, requested=(), *overrides):
    path = tiny.write_jsonl(
        folder / "rows.jsonl", [{"text": f"t{i}", "label": label} for i, label in enumerate(labels)]
    )
    (job,) = jobs_of(parse(["data=labelled", f"data.train={path}", *overrides]))
    return load_documents(job.data, pretrain=False, corpus=False, requested=requested)


def test_a_request_for_a_reserved_row_moves_that_row_alone(tmp_path):
    usual = labelled(tmp_path, "ab" * 50)
    row = int(usual["test"].index[0])
    with pytest.warns(Notice, match="1 requested rows are reserved"):
        asked = labelled(tmp_path, "ab" * 50, [row])
    assert list(asked["train"].index) == sorted([*usual["train"].index, row])


def test_no_class_is_reserved_whole(tmp_path):
    assert len(classes_of(labelled(tmp_path, [*"ab" * 40, *range(20)]))) == 22


def test_test_rows_that_are_trained_on_are_counted(tmp_path):
    with pytest.warns(Notice, match="80 of 100 test rows also occur in the training data"):
        labelled(tmp_path, "ab" * 50, (), f"data.test={tmp_path / 'rows.jsonl'}")


def test_held_out_subjects_come_from_anywhere_in_a_sorted_file(tmp_path):
    (tmp_path / "retain.txt").write_text("a")
    (tmp_path / "forget.csv").write_text("text,who\n" + "".join(f"row {n},{n // 20}\n" for n in range(1000)))
    job = [
        "data=text",
        "data.group_column=who",
        f"data.retain={tmp_path}/retain.txt",
        f"data.forget={tmp_path}/forget.csv",
    ]
    held_out = []
    for one in jobs_of(parse(["-m", *job, "data.seed=range(8)"])):
        found = load_documents(one.data, pretrain=False, corpus=True)
        assert (len(found["forget_test"]), {*found["forget_test"].group} & {*found["forget"].group}) == (100, set())
        held_out += [*map(int, found["forget_test"].group.unique())]
    assert sum(held_out) / len(held_out) == pytest.approx(24.5, abs=6)
