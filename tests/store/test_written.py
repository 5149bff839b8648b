from pathlib import Path

import pytest

from unlearn_lab.errors import UserError
from unlearn_lab.store import written
from unlearn_lab.store.written import RECORD, publish


def held(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_text() for p in folder.rglob("*") if p.is_file() and p.name != RECORD
    }


def test_only_unedited_files_of_the_last_call_are_replaced_or_deleted(tmp_path):
    publish(tmp_path, {"t/kept": b"1", "t/gone": b"1", "t/edited": b"1"})
    for name in ("t/edited", "t/mine"):
        (tmp_path / name).write_text("mine")
    publish(tmp_path, {"t/kept": b"2"})
    assert held(tmp_path) == {"t/kept": "2", "t/edited": "mine", "t/mine": "mine"}


@pytest.mark.parametrize("name", ["edited", "mine"])
def test_a_file_in_the_way_is_kept_and_named(tmp_path, name):
    publish(tmp_path, {"a": b"1", "edited": b"1"})
    (tmp_path / name).write_text("mine")
    before = held(tmp_path)
    with pytest.raises(UserError, match=f"{name} is your own file"):
        publish(tmp_path, {"a": b"2", name: b"2"})
    assert held(tmp_path) == {"a": "2", name: before[name]}


def test_the_files_of_a_killed_call_are_still_known(tmp_path, monkeypatch):
    publish(tmp_path, {"a": b"1", "b": b"1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def killed(path, content):
            if path.name == "b":
                raise KeyboardInterrupt
            Path.write_bytes(path, content)

        patch.setattr(written, "write_bytes", killed)
        publish(tmp_path, {"a": b"2", "new": b"2", "b": b"2"})
    publish(tmp_path, {"b": b"3"})
    assert held(tmp_path) == {"b": "3"}
