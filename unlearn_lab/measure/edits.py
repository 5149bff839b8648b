"""Finds the band of blocks that seem edited at the end of unlearning and of relearning, or 0 for no band."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from unlearn_lab.geometry import detector
from unlearn_lab.geometry.estimate import worst
from unlearn_lab.measure.measurer import Measurer
from unlearn_lab.results.table import ANCHORED, Measurement, at_phase_end


class EditedLayers(Measurer):
    def summary(self, table: pd.DataFrame) -> Iterator[Measurement]:
        return edited_layers(table)


def edited_layers(table: pd.DataFrame) -> Iterator[Measurement]:
    """Yield the band in up to three ways: by the paper's Local Learning Coefficients, the anchored, and the weights."""
    ends = table[at_phase_end(table) & table.layer.map(lambda layer: str(layer).isdigit())]
    for phase in ("unlearn", "relearn"):
        blocks = ends[ends.phase == phase]
        ratios, anchored = (blocks[blocks.metric == f"llc_log_ratio{suffix}"] for suffix in ("", ANCHORED))
        moves = blocks.value[(blocks.metric == "weight_distance") & (blocks.against == "original")]
        sources = f"llc_log_ratio{ANCHORED}", "llc_log_ratio", None
        profiles = {
            "llc_edit_{}_anchored": (anchored.value.where(anchored.health == "ok").tolist(), anchored.stderr.tolist()),
            "llc_edit_{}": (ratios.value.tolist(), ratios.stderr.tolist()),
            "weight_edit_{}": ([math.log(max(move, detector.NO_MOVE)) for move in moves], [0.0]),
        }
        for (name, (changes, errors)), source in zip(profiles.items(), sources, strict=True):
            find = detector.raised_band if source else detector.moved_band
            if len(changes) >= detector.FEWEST_LAYERS:
                known = np.isfinite(changes).all() and np.median(errors) <= detector.NOISIEST
                band = (math.nan, math.nan) if not known else (find(changes) or (0, 0))
                health = worst(blocks.health[blocks.metric == source].fillna("ok")) if source else None
                at = Measurement(phase=phase, epoch=int(blocks.epoch.max()), against="original")
                for end, layer in zip(("first", "target"), band, strict=True):
                    yield replace(at, metric=name.format(end), value=layer, health=health if known else "undefined")
