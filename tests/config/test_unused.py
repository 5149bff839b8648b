import pytest
import tiny

from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.unused import note_unused
from unlearn_lab.errors import Notice, UserError
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of


@pytest.mark.parametrize(
    "typed",
    [
        "pretrain.epochs=9 model.pretrained=true",
        "influence.damping=0.5",
        "data.system_prompt=Hello",
        "llc.draws=9 llc=none",
        "relearn.lr=1 relearn.epochs=0",
        "data.mix=all forget=random",
        "+forget.file=a.txt forget=random",
    ],
)
def test_a_setting_that_the_job_never_reads_gets_a_note(typed):
    with pytest.warns(Notice, match=f"^{key_of(typed)} has no effect"):
        note_unused(*jobs_of(parse(typed.split())))


def test_settings_that_are_read_get_none(recwarn):
    note_unused(*jobs_of(parse(["pretrain.epochs=9", "llc.draws=9", "relearn.lr=1", "data.mix=all"])))
    assert len(recwarn) == 0


@pytest.mark.parametrize(
    "typed", ["llc.draws=1000000000", f"seed={2**64 - 1}", "unlearn.epochs=1000000000", "retrain.repeats=1000000"]
)
def test_an_absurd_setting_is_refused_with_its_limit(typed):
    with pytest.raises(UserError, match=rf"{typed.partition('=')[0].split('.')[-1]}.* (less than|at most)\D+\d"):
        jobs_of(parse([*tiny.SHORT, typed]))
