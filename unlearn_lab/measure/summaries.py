"""Sums up a job's history: its signatures (summaries of the LLCs), its edited layers, and its time to recover.

An LLC is a Local Learning Coefficient.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from unlearn_lab.evaluation.recovery import epochs_to_recover
from unlearn_lab.geometry import detector
from unlearn_lab.geometry.study import Study
from unlearn_lab.results.table import ANCHORED, Measurement, at_phase_end

_OF_ALL_EPOCHS = ("sensitivity", "sigma", "sigma_floor", "log_gsi", "largest_jump")


def signatures(study: Study) -> Iterator[Measurement]:
    """Yield the study's signatures. Those that need every epoch of a phase are left out if the study lacks some."""
    for found in study.signatures():
        if study.whole or found.metric not in _OF_ALL_EPOCHS:
            at = Measurement(phase=found.at.phase, epoch=found.at.epoch, split=found.split, layer=found.layer)
            metric = found.metric + ANCHORED * study.anchored
            yield replace(at, metric=metric, value=found.value, stderr=found.stderr, health=found.health, dof=found.dof)


def edited_layers(table: pd.DataFrame) -> Iterator[Measurement]:
    """Yield the band of blocks that seem edited at the end of unlearning and of relearning, or 0 for no band.

    The band is found in up to three ways: from the paper's LLCs, from the anchored LLCs, and from the weights.
    """
    ends = table[at_phase_end(table) & table.layer.map(lambda layer: str(layer).isdigit())]
    for phase in ("unlearn", "relearn"):
        blocks = ends[ends.phase == phase]
        ratios, anchored = (blocks[blocks.metric == f"llc_log_ratio{suffix}"] for suffix in ("", ANCHORED))
        moves = blocks.value[(blocks.metric == "weight_distance") & (blocks.against == "original")]
        profiles = {
            "llc_edit_{}_anchored": (anchored.value.where(anchored.health == "ok").tolist(), anchored.stderr.tolist()),
            "llc_edit_{}": (ratios.value.tolist(), ratios.stderr.tolist()),
            "weight_edit_{}": ([math.log(max(move, detector.NO_MOVE)) for move in moves], [0.0]),
        }
        for name, (changes, errors) in profiles.items():
            if len(changes) >= detector.FEWEST_LAYERS:
                known = np.isfinite(changes).all() and np.median(errors) <= detector.NOISIEST
                band = (detector.raised_band(changes) or (0, 0)) if known else (math.nan, math.nan)
                at = Measurement(phase=phase, epoch=int(blocks.epoch.max()), against="original")
                for end, layer in zip(("first", "target"), band, strict=True):
                    yield replace(at, metric=name.format(end), value=layer, health=None if known else "undefined")


def recovery_time(table: pd.DataFrame, tolerance: float) -> Iterator[Measurement]:
    """Yield the epochs of relearning until the forget loss is back at the original's. It needs every epoch's loss."""
    is_loss = (table.metric == "loss") & (table.split == "forget")
    relearned, ends = table[is_loss & (table.phase == "relearn")], table[is_loss & at_phase_end(table)]
    if len(relearned) == relearned.epoch.max() and not math.isnan(relearned.value.iloc[-1]):
        original, unlearned = (ends.value[ends.phase == phase].item() for phase in ("finetune", "unlearn"))
        epochs = epochs_to_recover(original, [unlearned, *relearned.value], tolerance)
        at = Measurement(phase="relearn", epoch=len(relearned), split="forget", metric="epochs_to_recover")
        yield replace(at, health="not_reached") if epochs is None else replace(at, value=epochs)


def whole_model_traces(study: Study) -> pd.DataFrame:
    """Tabulate the whole model's chains at the ends of phases, so that they can be plotted without the store.

    A value is n_beta times the rise in loss at one draw of one unit, which is a chain or a pair with opposite noise.
    """
    records = []
    for split in study.curves:
        for point in study.ends(split):
            *_, whole = point.estimates.values()
            for (unit, draw), rise in np.ndenumerate(np.empty((0, 0)) if whole.diverged else whole.n_beta * whole.rise):
                records.append((point.phase, split, unit + 1, draw + 1, rise))
    return pd.DataFrame(records, columns=["phase", "split", "unit", "draw", "value"])
