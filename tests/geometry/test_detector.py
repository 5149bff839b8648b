import math

import pytest
import tiny

from unlearn_lab import run
from unlearn_lab.geometry.detector import NO_MOVE, moved_band, raised_band
from unlearn_lab.measure.edits import edited_layers
from unlearn_lab.results.table import Measurement, table_of


@pytest.mark.parametrize(
    ("changes", "band"),
    [
        ([0.1, 0.2, 0.1, 0.15, 0.2, 0.1], None),
        ([2.0] * 6, None),  # a change in all layers is not localized
        ([0.1, 0.9, 0.1, 0.2, 0.1, 0.1], (2, 2)),
        ([0.1, 0.1, 1.0, 0.9, 0.5, 0.1, 0.2, 0.1], (3, 5)),
        ([0.0, 0.0, 0.0, 0.0, 0.5, 0.7], (5, 6)),
    ],
)
def test_the_band(changes, band):
    assert raised_band(changes) == band


@pytest.mark.parametrize(
    ("first", "stderr", "target"), [(0.0, 0.05, 2), (0.0, 0.5, math.nan), (math.nan, 0.05, math.nan)]
)
def test_a_noisy_or_broken_profile_gives_no_answer(first, stderr, target):
    at = {"phase": "unlearn", "epoch": 1, "metric": "llc_log_ratio", "stderr": stderr}
    rows = [
        Measurement(layer=str(layer), value=value, **at) for layer, value in enumerate([first, 1.0, 0.0, 0.0], start=1)
    ]
    assert list(edited_layers(table_of(rows)))[-1].value == pytest.approx(target, nan_ok=True)


@pytest.mark.slow
def test_the_weights_show_rmus_layers_and_no_edit_where_there_is_none(tmp_path):
    job = [*tiny.DEMO, "model.shape.layers=8", "llc=quick", "llc.splits=retain", "llc.draws=2", "relearn.epochs=0"]
    for method, band in ((["method=rmu", "method.layer=5"], [3, 5]), (["method=none"], [0, 0])):
        results = run([*job, *method, f"output_dir={tmp_path}"])
        assert results[results.metric.str.startswith("weight_edit")].value.tolist() == band
        llc = results[results.layer == "8"].pivot_table("value", "phase", "metric")
        rest = llc.llc - llc.llc_descent
        assert llc.llc_log_ratio.unlearn == pytest.approx(math.log(rest.unlearn / rest.finetune))


@pytest.mark.parametrize(
    ("distances", "band"),
    [([1, 1, 1, 0], (1, 3)), ([0, 1, 2, 1, 0, 0], (2, 4)), ([0, 0, 0, 0], None), ([1, 1, 1, 1], None)],
)
def test_blocks_that_have_not_moved_settle_the_weight_band(distances, band):
    assert moved_band([math.log(max(one, NO_MOVE)) for one in distances]) == band
