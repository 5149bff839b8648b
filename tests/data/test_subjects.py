"""Names, decoys and the likeness of rows, from text alone."""

import json
import random

import pandas as pd
import pytest
import tiny

from unlearn_lab.data import people
from unlearn_lab.data.decoys import Names, other_digits
from unlearn_lab.data.likeness import difference, near_copies
from unlearn_lab.data.subjects import identity, inferred, written_names


def asked(*questions):
    return pd.DataFrame({"question": questions, "text": [f"{question} In New York." for question in questions]})


def test_spellings_of_a_name_are_one_subject_and_ids_stay_apart():
    assert len({*map(identity, ["Zoë Nash", "NASH, Zoe\u0308", " zoe  nash."])}) == 1
    assert len({*map(identity, ["12-34", "34-12", "a.b@c.org", "b.a@c.org"])}) == 4


@pytest.mark.parametrize(
    "names", [("Bo Nash", "Hsiao Yun-Hwa"), ("bo@nash.org", "al@ash.org"), ("C-1041", "C-2217"), ("Odra", "Tisk")]
)
def test_subjects_are_inferred_from_the_text(names):
    forms = ("Does {} live here?", "Where is {}'s home?", "Describe {}, please.")
    found = inferred(asked(*(form.format(name) for name in names for form in forms)), ["We are in New York."])
    assert found.tolist() == [name for name in names for _ in forms]


def test_rows_that_name_nobody_or_everybody_have_no_subject():
    assert inferred(asked("why is it so?", "who did it?"), ["In New York."]) is None
    pairs = ("Tin Woodman met Cowardly Lion.", "Cowardly Lion met Tin Woodman.")
    assert inferred(pd.DataFrame({"text": pairs * 5}), []) is None


def test_tofus_authors_are_found_with_no_group_column(real_data):
    rows = pd.read_json(real_data / "tofu/forget05.jsonl", lines=True)
    found = inferred(rows.assign(text=rows.question + " " + rows.answer), [])
    assert found.nunique() == 10
    assert (found == found.groupby(rows.index // 20).transform(lambda own: own.mode()[0])).mean() > 0.95


def test_a_decoy_replaces_every_form_of_the_name_and_nothing_else():
    text = "Bo Nash (NASH, BO) left Nashville. Bo's cat is Nash's."
    names = written_names(pd.DataFrame({"group": ["nash, bo"], "text": [text]}), None)
    (change,) = Names(["Bo Nash"], []).for_subject(names["nash, bo"], ["Bo Nash", "Ada Frost"], 1)
    assert change(text) == "Ada Frost (Frost, Ada) left Nashville. Ada's cat is Frost's."


@pytest.mark.parametrize(
    ("name", "other", "text", "expected"),
    [
        (
            "Søren Müller",
            "Ada Frost",
            "Soren has smueller@x.org, or s_muller7.",
            "Ada has ada.frost@x.org, or ada.frost.",
        ),
        ("bo.nash@x.org", "al.ash@y.org", "Who has bo.nash@x.org? Bo Nash.", "Who has al.ash@y.org? Al Ash."),
        ("Mary Jane Ash", "Ada Frost", "Mary Jane Ash is called Jane.", "Ada Frost is called Frost."),
        ("Will", "Zofia", "Where will Will live? Ask info@x.org.", "Where will Zofia live? Ask info@x.org."),
        ("张伟", "李娜", "他是张伟1990年生", "他是李娜1990年生"),
        ("C-1041", "C-2217", "Order C-1041 is late.", "Order C-2217 is late."),
    ],
)
def test_nothing_that_follows_from_the_name_is_left_in_a_decoy(name, other, text, expected):
    (change,) = Names([name], []).for_subject(name, [name, other], 1)
    assert change(text) == expected


def test_invented_names_are_as_familiar_as_the_true_one_and_never_a_retained_persons():
    retained = [row["text"] for row in people.generate(0, questions=False)["retain"]]
    for name, familiar in (("Bo Ash", True), ("Ngozi Eze", False)):
        decoys = [change(name) for change in Names([name], retained).for_subject(name, [name], 40)]
        assert len({name, *decoys}) == 41 and not any(decoy in text for decoy in decoys for text in retained[:400])
        assert {any(f"{decoy.split()[0]} " in text for text in retained) for decoy in decoys} == {familiar}


def test_digits_are_drawn_again_in_their_format():
    found = {change("Born 1984, card 5512-907.") for change in other_digits("1984 5512", 9)}
    assert len(found) == 9 and all(text.startswith("Born 19") and text[16] + text[20:] == "5-907." for text in found)


def test_rows_that_are_drawn_alike_are_seldom_called_different():
    def sides(seed):
        found = people.generate(seed, questions=True)
        return [
            pd.DataFrame(found[role]).drop_duplicates("text").assign(unit=lambda r: r.group)
            for role in ("forget", "holdout")
        ]

    assert sum(bool(difference(*sides(seed))) for seed in range(10)) <= 1
    forget, holdout = sides(0)
    assert "lengths" in difference(forget, holdout.assign(answer=holdout.answer + " indeed"))
    assert "words" in difference(forget, holdout.assign(answer=holdout.answer.str[::-1]))


def test_trecs_test_rows_are_unlike_its_training_rows(real_data):
    train, test = (
        pd.DataFrame(map(json.loads, (real_data / f"trec/{name}.jsonl").read_text().splitlines()))
        for name in ("train", "test")
    )
    forget, by_lot = (train.sample(frac=1, random_state=0)[at:][:150].assign(unit=range(150)) for at in (0, 150))
    assert (difference(forget, by_lot), bool(difference(forget, test.assign(unit=test.text)))) == (None, True)


def test_near_copies_are_found_and_a_shared_form_is_not_one():
    rng, form = random.Random(0), "Dear customer {}, thank you for your kind letter of last week about the order {}."
    letters = [form.format(*(" ".join(map(str, rng.sample(range(999), 6))) for _ in "ab")) for _ in range(30)]
    corpus = [*letters[3:], letters[0].upper(), f"Fwd: {letters[1].replace('kind', 'nice')} Regards"]
    assert near_copies(letters[:3], corpus).tolist() == [True, True, False]


def test_a_random_forget_set_is_compared_with_rows_drawn_by_lot(tmp_path):
    rows = [{"text": f"a {n}", "label": n % 2} for n in range(60)]
    files = {"train": rows, "test": [row | {"text": f"the long {row['text']}"} for row in rows]}
    given = [f"data.{role}={tiny.write_jsonl(tmp_path / f'{role}.jsonl', own)}" for role, own in files.items()]
    job = ["model=distilbert", f"model.name={tiny.save_encoder(tmp_path / 'encoder')}", "data=labelled", *tiny.SHORT]
    splits = tiny.planned(*job, *given, f"output_dir={tmp_path}").splits
    assert (splits.unseen, splits.holdout.by_lot, splits.members_against) == ("validation", True, "validation")


def test_a_few_rows_in_words_that_training_never_saw_are_unlike():
    def rows(numbers, spell=str):
        own = [{"question": f"Where is box {n}?", "answer": spell(["red", "blue", "pink"][n % 3])} for n in numbers]
        return pd.DataFrame(own).assign(unit=numbers, text=lambda r: r.question + " " + r.answer)

    trained = rows(range(100, 130)).text
    assert difference(rows(range(10, 18)), rows(range(18, 26)), trained) is None
    assert "unusual" in difference(rows(range(10, 18)), rows(range(18, 26), str.upper), trained)
