"""The figure of `tune`: each trial's forgetting against the utility that it keeps."""

import io
import math

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from unlearn_lab.report.drawing import STYLE

_MOST_GAP = 2.0  # a trial that overshoots further is drawn at this edge


def plot_trials(trials: pd.DataFrame, damage: float) -> bytes:
    """Draw the trials, and return the figure as a PNG."""
    searches = trials.groupby("search", sort=False)
    across = min(len(searches), 5)
    down = math.ceil(len(searches) / across)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(max(2.4 * across, 6), max(2.2 * down, 3) + 0.9), layout="constrained")
        panels = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
        for panel, (label, own) in zip(panels, searches, strict=False):
            gap, kept, lost = (
                own.gap.astype(float).clip(upper=_MOST_GAP),
                1 - own.fall.astype(float),
                own.score.isna().sum(),
            )
            panel.axhspan(-0.05, 1 - damage, color="0.93", label="damaged")
            panel.plot(0, 1, "+", color="black", markersize=9, label="the aim")
            panel.plot(gap, kept, "o", color="#4477AA", alpha=0.6, label="a trial")
            panel.plot(gap[:1], kept[:1], "s", color="black", fillstyle="none", markersize=8, label="the first")
            panel.plot(gap[own.best], kept[own.best], "*", color="#CC3311", markersize=11, label="the best")
            panel.set(
                title=f"{label}" + f" ({lost} diverged)" * bool(lost), xlim=(-0.05, _MOST_GAP + 0.1), ylim=(-0.05, 1.07)
            )
        for panel in panels[len(searches) :]:
            panel.set_visible(False)
        figure.supxlabel(
            f"Gap to retraining (the original has 1; gaps over {_MOST_GAP:g} are drawn at {_MOST_GAP:g})", size=9
        )
        figure.supylabel("Share of a retain token's probability kept", size=9)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
        figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return png.getvalue()
