import ast
import inspect
import itertools
import re

import pytest

from unlearn_lab import config
from unlearn_lab.config.additions import without_additions
from unlearn_lab.config.base import Settings
from unlearn_lab.sweep.arguments import CONF

_ALL = [one for group in Settings.__subclasses__() for one in (group, *group.__subclasses__())]
GROUPS = [group for group in _ALL if group.__module__.startswith(config.__name__)]


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
def test_every_setting_has_a_sentence(group):
    body = ast.parse(inspect.getsource(group)).body[0].body
    sentences = {
        field.target.id: after.value.value
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    assert [name for name in inspect.get_annotations(group) if not sentences.get(name, "").endswith(".")] == []


@pytest.mark.parametrize("file", sorted(CONF.glob("method/*.yaml")), ids=lambda file: file.stem)
def test_every_setting_of_a_method_has_a_sentence(file):
    assert [line for line in file.read_text().splitlines() if re.match(r" *[a-z]\w*: (?!.*# .*\.$)", line)] == []


def test_only_added_settings_with_their_old_behaviour_are_left_out():
    old = {"data": {"seed": 1}, "empty": {}, "metrics": {"mine": "mine.mine"}}
    new = old | {"data": {"seed": 1, "template": "auto", "revision": None}, "verdict": {"steps": 30}}
    new["metrics"] = old["metrics"] | {"tofu": "unlearn_lab.evaluation.tofu.tofu"}
    assert without_additions(new) == old
    assert without_additions(new | {"verdict": {"steps": 2}}) == old | {"verdict": {"steps": 2}}
