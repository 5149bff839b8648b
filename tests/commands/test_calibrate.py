import re

import numpy as np
import pandas as pd
import pytest
import tiny

from unlearn_lab import run
from unlearn_lab.geometry.estimate import Estimate
from unlearn_lab.geometry.sgld.calibration import Candidate, choose


@pytest.mark.slow
def test_the_printed_overrides_give_the_calibrated_estimate_in_a_run(tmp_path, capfd):
    job = [*tiny.DEMO, "llc=quick", "llc.n_beta=3", "llc.draws=8", "relearn.epochs=0", f"output_dir={tmp_path}"]
    grid = ["calibration.step_sizes=[1e-6,1e-5,100]", "calibration.localizations=[100]"]
    assert tiny.command("calibrate", *job, *grid) == 0
    overrides = re.search("Use: (.*)", capfd.readouterr().out)[1].split()
    assert overrides == ["llc.step_size=1e-06", "llc.localization=100"]
    table = pd.read_csv(next(tmp_path.rglob("calibration.csv")))
    assert next(tmp_path.rglob("calibration.png")).read_bytes().startswith(b"\x89PNG")
    assert set(table.health[table.step_size == 100]) == {"diverged"}

    results = run([*job, *overrides]).query("phase == 'finetune' and metric == 'llc' and layer == 'all'")
    assert "finetune" not in tiny.computed(tmp_path)
    np.testing.assert_allclose(results.value, table.value[table.chosen], rtol=0.01)


def test_it_says_when_nothing_is_healthy(tmp_path, capfd):
    assert tiny.command("calibrate", *tiny.DEMO, "calibration.step_sizes=[100]", f"output_dir={tmp_path}") == 1
    out = capfd.readouterr().out
    assert "No setting was healthy" in out
    assert "Use:" not in out


def trial(step_size, localization, level=False, twin=0.0):
    rise = np.full((2, 60), 0.01) if level else np.linspace([0, 0], [0.01, 0.01], 60, axis=1)
    estimate = Estimate(1 + rise, np.ones((1, 60)), 1 + twin * rise[:1], 30, 0)
    return Candidate(step_size, localization, {"retain": estimate})


def test_the_choice():
    short, long, hot = trial(1e-7, 100), trial(1e-6, 100), trial(1e-5, 100, twin=0.5)
    assert hot.state == "overheated"
    assert choose([short, long, hot]) is long
    assert choose([short, long, trial(1e-5, 100, twin=np.nan)]) is short
    level = trial(1e-6, 1e4, level=True)
    assert choose([short, long, hot, level, trial(1e-5, 1e4, twin=0.5)]) is level
    assert choose([hot]) is None
