import warnings

import pytest
import tiny

from unlearn_lab import run, terminal
from unlearn_lab.errors import notify


def test_a_librarys_warning_is_shown_unless_it_is_named_as_harmless(capfd):
    with pytest.warns(UserWarning) as shown, terminal.calm():
        for _ in range(2):
            notify("Ours.")
            warnings.warn("A library's.", stacklevel=1)
            warnings.warn("GPU available but not used.", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["A library's."]
    assert capfd.readouterr().out == "Note: Ours.\n"


def test_a_warning_in_a_method_reaches_the_user_and_a_plain_job_has_none(tmp_path, monkeypatch, recwarn):
    job = tiny.own_text(tmp_path)
    run([*job, "method=none"])
    assert [str(warning.message) for warning in recwarn if warning.category is not DeprecationWarning] == []

    def loss(self, forget, retain):
        warnings.warn("The gradient is odd.", RuntimeWarning, stacklevel=1)
        return self.task.mean_loss(self.model, retain)

    monkeypatch.setattr("unlearn_lab.methods.ga.GradientAscent.loss", loss)
    with pytest.warns(RuntimeWarning, match="The gradient is odd"):
        run(job)
