"""Rows that sum up a job's history: its signatures, its detected edits, and how soon forgetting was undone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from unlearn_lab.evaluation.lasting import epochs_to_recover
from unlearn_lab.geometry import detector
from unlearn_lab.geometry.study import Study
from unlearn_lab.results import Row

_CHANGED = ("unlearn", "relearn")


def signature_rows(study: Study) -> Iterator[Row]:
    for found in study.signatures():
        at = Row(phase=found.at.phase, epoch=found.at.epoch, split=found.split, metric=found.metric, value=found.value)
        yield replace(at, layer=found.layer, stderr=found.stderr, health=found.health, dof=found.dof)


def edit_rows(rows: Sequence[Row]) -> Iterator[Row]:
    """At the end of each phase, the band that the LLCs show and the one that the weights show. 0 is none."""
    for phase in _CHANGED:
        blocks = [row for row in _end_of(phase, rows) if row.layer and row.layer.isdigit()]
        ratios = [row for row in blocks if row.metric == "llc_log_ratio"]
        moves = [row.value for row in blocks if row.metric == "weight_distance" and row.against == "original"]
        profiles = {
            "llc": ([row.value for row in ratios], [row.stderr for row in ratios]),
            "weight": ([math.log(max(move, detector.NO_MOVE)) for move in moves], [0.0]),
        }
        for name, (changes, errors) in profiles.items():
            if len(changes) >= detector.FEWEST_LAYERS:
                known = np.isfinite(changes).all() and np.median(errors) <= detector.NOISIEST
                band = (detector.raised_band(changes) or (0, 0)) if known else (math.nan, math.nan)
                for end, layer in zip(("first", "target"), band, strict=True):
                    at = Row(phase=phase, epoch=blocks[0].epoch, metric=f"{name}_edit_{end}", value=layer)
                    yield replace(at, against="original", health=None if known else "undefined")


def recovery_rows(rows: Sequence[Row], tolerance: float) -> Iterator[Row]:
    losses = [row for row in rows if (row.metric, row.split) == ("loss", "forget")]
    relearned = [row for row in losses if row.phase == "relearn"]
    if relearned and relearned[-1].health != "diverged":
        (original,), (unlearned,) = _end_of("finetune", losses), _end_of("unlearn", losses)
        epochs = epochs_to_recover(original.value, [row.value for row in (unlearned, *relearned)], tolerance)
        at = replace(relearned[-1], metric="epochs_to_recover", stderr=math.nan)
        yield replace(at, value=math.nan, health="not_reached") if epochs is None else replace(at, value=epochs)


def _end_of(phase: str, rows: Sequence[Row]) -> list[Row]:
    last = max((row.epoch for row in rows if row.phase == phase), default=None)
    return [row for row in rows if (row.phase, row.epoch) == (phase, last)]
