import json

import pytest
import tiny
import torch

from unlearn_lab.data.choices import read_choices
from unlearn_lab.data.source import Source
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation.abilities import continuation_log_probs
from unlearn_lab.tasks.kinds import task_for

ROWS = [("Which is wet?", "rain", "NA", "sand", 0), ("Which is hot, of these?", "ice", "snow", "fire", 2)]
FORMS = {
    "a.csv": "question,A,B,C,answer\n" + "".join(f'"{q}",{a},{b},{c},{"ABC"[n]}\n' for q, a, b, c, n in ROWS),
    "b.csv": "My quiz\n\nQuestion; Option 1; Option 2; Option 3; Answer\n"
    + "".join(f"{q}; {a}; {b}; {c}; {(a, b, c)[n]}\n\n" for q, a, b, c, n in ROWS),
    "c.csv": "".join(f'"{q}",{a},{b},{c},{"abc"[n]}\r\n' for q, a, b, c, n in ROWS),
    "n.csv": "question,A,B,C,answer,n\n" + "".join(f'"{q}",{a},{b},{c},{"ABC"[n]},7\n' for q, a, b, c, n in ROWS),
    "d.json": json.dumps([{"question": q, "choices": own, "answer": n} for q, *own, n in ROWS]),
    "e.json": json.dumps([{"question": q, "options": own, "label": n + 1} for q, *own, n in ROWS]),
}


def read(path, text):
    path.write_text(text, newline="")
    return read_choices(
        Source("evaluation.choices.quiz", str(path), "test", answers=True, verbatim=True), "the_weather"
    )


@pytest.mark.parametrize("name", FORMS)
def test_each_way_to_save_questions_gives_the_same_prompts(tmp_path, name):
    found = read(tmp_path / name, FORMS[name])
    start = "The following are multiple choice questions (with answers) about the weather.\n\n"
    assert found.prompt.tolist() == [f"{start}{q}\nA. {a}\nB. {b}\nC. {c}\nAnswer:" for q, a, b, c, _ in ROWS]
    assert found.right.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fire,C", "fire,D", "row 1: its answer names none"),
        (",NA,", ",,", "none of them empty"),
        ("answer", "key", "It needs"),
    ],
)
def test_a_faulty_question_is_named(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.csv", FORMS["a.csv"].replace(old, new))


def test_mmlus_folder_gives_each_files_subject(real_data):
    found = read_choices(
        Source("evaluation.choices.mmlu", str(real_data / "mmlu"), "test", answers=True, verbatim=True), None
    )
    assert (len(found), found.prompt.str.contains(" about college biology.\n", regex=False).sum()) == (1409, 144)


def test_continuations_of_any_length_have_the_log_probabilities_of_a_plain_pass():
    model, pairs = (
        tiny.model("llama"),
        [([5, 6, 7], [8]), ([5, 6, 7], [9]), ([5, 6, 7], [3, 4]), ([2], [3, 1, 9]), ([5, 6, 7], [3, 5])],
    )
    plain = [
        tiny.plain_log_probs(model, {"input_ids": torch.tensor(a + b)})[1][-len(b) :].sum().item() for a, b in pairs
    ]
    assert continuation_log_probs(model, task_for(model), pairs) == pytest.approx(plain, rel=1e-5)


def test_answers_that_are_positions_or_texts_are_refused(tmp_path):
    with pytest.raises(UserError, match="Give them as letters"):
        read(tmp_path / "a.csv", "question,A,B,C,answer\nWhat is 1+1?,1,2,3,2\nWhat is 0+1?,2,3,1,1\n")
