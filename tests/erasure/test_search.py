"""Which rows a request matches, and which it only nearly does."""

import json
import random
import unicodedata

import pytest

from unlearn_lab.erasure.near import accept, add_near_matches
from unlearn_lab.erasure.requests import read_requests, without_people
from unlearn_lab.erasure.search import Corpus, search
from unlearn_lab.errors import UserError

FILLER = ["We sent the parcel to Ada Frost, and she will get it soon.", "Can Bo Nash pay by card?"]


@pytest.fixture
def found(tmp_path):
    def of(requests, rows):
        (tmp_path / "requests.csv").write_text(requests, encoding="utf-8")
        corpus = Corpus([row if isinstance(row, dict) else {"text": row} for row in (*rows, *FILLER)])
        add_near_matches(corpus, each := search(corpus, read_requests(tmp_path / "requests.csv")))
        return each

    return of


def outcome(own, row=0):
    return "removed" if row in own.rows else "near" if row in own.near else "kept"


SPELLINGS = {
    "Renée Müller": {
        "removed": [
            *("Renée Müller", "RENÉE MÜLLER CALLED US", "ask renée müller about it", "Müller, Renée", "Müller Renée"),
            *("Renée   Müller", "Renée\u00a0Müller", "Renée\nMüller", "Re\u200bnée Müller", "RenéeMüller"),
            *(unicodedata.normalize("NFD", "To Renée Müller."), "\uff32enée Müller", "Renée Müller\u2019s order"),
            *("Dear Renée Müller,", "Yesterday Renée Müller rang.", "Is Renée Müller in?"),
            *("Dr. Renée Müller", "(Renée Müller)", "Ren&eacute;e M&uuml;ller", "Name: Renée Müller Phone: 1"),
            *('Result: {"who": "Ren\\u00e9e M\\u00fcller"}', "RenÃ©e MÃ¼ller paid"),
            json.dumps([{"role": "user", "content": "Hi.\nRenée Müller here"}]),
        ],
        "near": [
            *("Renee Muller", "Renee Mueller", "Renée Mülelr", "R. Müller", "Ms Müller", "Renée K. Müller"),
            *("Renée Marie Müller", "renee.muller@example.org", "We asked Müller.", "Renée M.", "Renée-Müller"),
            *("Renée Müller-Stein", "Anne-Renée Müller", "Anne Renée Müller", "I met Anne Renée Müller today."),
            *("Renée Müller Stein", "Renée Müller Jr.", "renée müller frost", "Karl Müller, Renée Frost"),
        ],
        "kept": ["Renée Frost", "Karl Müller", "Irenée Müllerson"],
    },
    "Ann Lee": {
        "near": [
            "Ann Leeds",
            "Ann, Lee and Bo",
            "Ann Lee Ross: hi",
            "ANN LEE LOPEZ ordered",
            "Ann Lee de la Cruz",
            "Lee, Ann A.",
            "In the lee, Ann sat.",
        ],
        "kept": ["Joann Leeds", "a manned fleet"],
    },
    "ann.lee@example.com": {
        "removed": ["ANN.LEE@EXAMPLE.COM", "<ann.lee@example.com>.", "ann.lee @ example.com", "ann.lee%40example.com"],
        "near": [
            "ann.lee@example.com.au",
            "jo.ann.lee@example.com",
            "ann.lee at example dot com",
            "ann.lee+a@example.com",
        ],
        "kept": ["joann.lee@example.com", "bo@example.com"],
    },
    "+44 20 7946 0958": {
        "removed": ["Call 442079460958.", "+44 (20) 7946-0958"],
        "near": ["Call 020 7946 0958."],
        "kept": ["4420794609581", "+44 20 7946 0959"],
    },
    "120324": {"removed": ["No. 120324."], "near": ["$1203.24", "on 12/03/24"]},
    "A-12": {"removed": ["a-12", "A12"], "near": ["a 12 month plan"]},
    "C-1042": {"removed": ["c1042", "for C-1042."], "kept": ["C-10425", "AC-1042"]},
    "王伟": {"removed": ["王伟住在北京。", "我认识王伟。"], "near": ["王伟明住在上海。"]},
    "Will Mark": {"removed": ["Ask Will Mark."], "near": ["We will mark it."]},
    "Will": {"near": ["Ask Will."], "kept": ["They will come."]},
}


@pytest.mark.parametrize("identifier", SPELLINGS)
def test_each_spelling_is_removed_or_listed_and_no_other_row(identifier, found):
    wanted = {text: word for word, texts in SPELLINGS[identifier].items() for text in texts}
    (own,) = found(f"id,who\nr1,{identifier}\n", wanted)
    assert {text: outcome(own, row) for row, text in enumerate(wanted)} == wanted


def test_planted_mentions_among_people_whose_names_are_alike(found):
    rng = random.Random(0)
    firsts, lasts = "Ann Anna Joann Jan Dan Mary-Ann Marian".split(), "Lee Leeds Lea Lee-Park Ash Nash".split()  # noqa: SIM905
    people = [(first, last) for first in firsts for last in lasts]
    asking = rng.sample(people, 6)
    forms = ["{f} {l}", "{F} {L}", "{lf} {ll}", "{l}, {f}", "{f}  {l}", "{f}\u00a0{l}", "{l} {f}", "{f}\t{l}"]
    unsure = ["{i}. {l}", "{f} Q. {l}", "{f}e {l}"]
    planted = [(person, form) for person in people for form in (forms + unsure if person in asking else forms[:1])]
    rows = [
        "Please ring "
        + form.format(f=f, l=last, F=f.upper(), L=last.upper(), lf=f.lower(), ll=last.lower(), i=f[0])
        + " today."
        for (f, last), form in planted
    ]
    each = found("id,name\n" + "".join(f"r{n},{' '.join(person)}\n" for n, person in enumerate(asking)), rows)
    removed = {row for own in each for row in own.rows}
    for person, own in zip(asking, each, strict=True):
        assert own.rows == [row for row, (whose, form) in enumerate(planted) if whose == person and form in forms]
        assert {row for row, (whose, _) in enumerate(planted) if whose == person} <= removed | own.near.keys()


def test_split_names_short_numbers_and_columns_about_the_request(found):
    requests = "ID;First name;Last name;customer;Received;City\nr1;Ann;Lee;17;2026-01-02;Oslo\n"
    rows = [{"given_name": "Ann", "surname": "Lee"}, {"customer": 17.0}, {"first_name": "Ann", "last_name": "Ash"}]
    with pytest.warns(UserWarning, match="identify nobody.*received, city"):
        (own,) = found(requests, [*rows, {"customer": 3, "text": "I am 17, in Oslo, on 2026-01-02."}])
    assert (own.rows, own.near) == ([0, 1], {})


@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
@pytest.mark.parametrize("header", ["name,surname", "first,last", "customer_first_name,customer_last_name"])
def test_what_others_share_removes_none_of_their_rows(header, found):
    rows = [dict(zip(header.split(","), name.split(), strict=True)) for name in ("Milo Gray", "Milo Nash", "Ann Gray")]
    rows += ["User milogray has a cat.", "Ann works at Acme.", "Sue Park helped Ann.", {"orders": 0}, "Thanks, Pia!"]
    requests = (
        f"id,{header},login,company,assigned_to,orders\nr1,Milo,Gray,milogray,Acme,Sue Park,0\nr2,Pia,,pia77,,,\n"
    )
    first, second = found(requests, rows)
    assert (first.rows, second.rows) == ([0, 3], []) and {4, 5} <= first.near.keys() and 7 in second.near


def test_an_address_leads_to_mentions_by_name_which_the_user_may_accept(found):
    rows = [{"email": "x71@example.com", "text": f"Pia Vale has {n} cats."} for n in range(3)]
    each = found("id,email\nr1,x71@example.com\n", [*rows, {"email": "y@example.com", "text": "I know Pia Vale."}])
    assert (each[0].rows, [*each[0].near]) == ([0, 1, 2], [3])
    with pytest.raises(UserError, match="no near match"):
        accept(each, ["r1:4"])
    accept(each, ["r1:3"])
    assert (each[0].rows, each[0].accepted, each[0].near) == ([0, 1, 2, 3], [3], {})


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ("name\nAnn Lee\n", "no column named id"),
        ("id,name\nr1,n/a\n", "no name, address or number"),
        ("id,name\n,Ann Lee\n", "it has no id"),
        ("id,name\nr1,Ann Lee\nr1,Bo Ash\n", "has its id too"),
        ("id,name\nann@example.com,Ann Lee\n", "its id names the person"),
        ("id,name\nlee-2026,Ann Lee\n", "its id names the person"),
        ("id,phone\nr1,4.42079E+11\n", "has rounded a number"),
    ],
)
def test_a_bad_file_of_requests_is_refused(requests, cause, found):
    with pytest.raises(UserError, match=cause) as refused:
        found(requests, [])
    assert "Lee" not in str(refused.value)


def test_a_path_loses_the_name_in_it(found):
    (own,) = found("id,name\nr1,Renée Müller\n", [])
    assert without_people("in/muller_renee.csv", [own.request]) == "in/<person>"
    assert without_people("--data=ReneeMuller/train.csv", [own.request]) == "--data=<person>/train.csv"
