import csv
import math

import numpy as np
import pytest

from unlearn_lab import signatures
from unlearn_lab.errors import UserError
from unlearn_lab.geometry.estimate import Estimate
from unlearn_lab.geometry.study import Point, Study


def test_log_gsi_reproduces_the_papers_table(real_data):
    with (real_data.parent / "reference" / "geometry_sigma_gsi.csv").open() as file:
        table = list(csv.DictReader(file))
    assert len(table) == 7
    for row in table:
        sigmas = {
            f"{split}_{when}": float(row[f"sigma_{split}_{phase}"])
            for split in ("retain", "forget")
            for when, phase in (("before", "finetune"), ("after", "unlearn"))
        }
        assert signatures.log_gsi(**sigmas) == pytest.approx(float(row["log_gsi"]), abs=0.002)


def test_worked_values():
    assert signatures.inter_layer_sigma([2, 4, 4, 4, 5, 5, 7, 9]) == 2
    assert signatures.rank_stability([1, 2, 3, 4], [10, 300, 20, 4000]) == pytest.approx(1 - 6 * 2 / (4 * 15))
    assert signatures.log_gsi(retain_before=1, retain_after=4, forget_before=3, forget_after=6) == pytest.approx(
        math.log(2)
    )
    assert signatures.sensitivity([0, 10, 0], [1, 2, 3]) == 2
    assert signatures.largest_jump([5, 6, 1, 4, 4]) == 3
    assert signatures.largest_jump([3, 3, 2]) is None


def test_an_undefined_signature_is_never_a_number():
    assert math.isnan(signatures.rank_stability([1, 1, 1], [1, 2, 3]))
    assert math.isnan(signatures.rank_stability([1, math.nan, 3], [1, 2, 3]))
    assert math.isnan(signatures.log_gsi(retain_before=0, retain_after=1, forget_before=1, forget_after=1))
    with pytest.raises(UserError, match="no estimate"):
        signatures.largest_jump([1, math.nan, 3])
    with pytest.raises(UserError, match="differ in length"):
        signatures.rank_stability([1, 2], [1, 2, 3])


def point(phase, epoch, units):
    """`units[layer]` is each unit's estimate."""
    estimates = {
        str(layer + 1): Estimate(np.outer(values, [1e-3, 1e-3]), np.zeros((len(values), 2)), np.zeros((0, 2)), 1e3, 0)
        for layer, values in enumerate(units)
    }
    return Point(phase, epoch, 1.0, estimates)


def test_a_phases_change_is_paired_by_unit_and_split_into_its_descent_and_the_rest():
    def end(phase, epoch, values, descents):
        traces, twin = (np.outer(units, [1.0, 1.0]) for units in (values, descents))
        return Point(phase, epoch, 1.0, {"head": Estimate(traces, np.zeros((3, 2)), twin, 1, 0)})

    curve = [
        end("base", 0, [1, 5, 9], [0, 0, 0]),
        end("finetune", 1, [0, 0, 0], [0, 0, 0]),
        end("finetune", 2, [2, 6, 10], [0, 0, 0]),
        end("unlearn", 1, [-1, 2, 5], [-4, -5, -6]),
    ]
    found = {(s.at.phase, s.metric): (s.value, s.stderr) for s in Study(False, {"forget": curve}).signatures()}
    assert found["finetune", "llc_change"] == (1, 0)
    assert found["unlearn", "llc_change"] == pytest.approx((-4, 3**-0.5))
    assert found["unlearn", "llc_descent_change"] == pytest.approx((-5, 3**-0.5))
    assert found["unlearn", "llc_net_change"] == (1, 0)


def test_the_sigma_floor_and_its_error_match_simulated_noise():
    rng = np.random.default_rng(0)
    found = {"flat": [], "steep": []}
    for _ in range(200):
        noise = rng.normal(size=(20, 4)) + 5 * rng.normal(size=4)  # a unit's own noise is the same in every layer
        for name, slope in (("flat", 0), ("steep", 1)):
            curve = [point("finetune", 1, noise + slope * np.arange(20)[:, None])]
            found[name].append({s.metric: s for s in Study(False, {"forget": curve}).signatures()})
    flat, floor = (np.mean([run[metric].value for run in found["flat"]]) for metric in ("sigma", "sigma_floor"))
    assert floor == pytest.approx(flat, rel=0.05)
    sigmas = [run["sigma"] for run in found["steep"]]
    assert np.mean([s.stderr**2 for s in sigmas]) == pytest.approx(np.var([s.value for s in sigmas]), rel=0.3)
