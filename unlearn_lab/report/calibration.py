"""The figure of the `calibrate` command."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure


def plot_calibration(table: pd.DataFrame, path: Path) -> None:
    """Draw a row of panels for each split: the traces at each localization, then the estimates by step size.

    `table` has a row for each trial and split, whose `trace` is n_beta times the mean rise in loss at each draw.
    """
    splits, localizations, steps = (table[column].unique() for column in ("split", "localization", "step_size"))
    figure = Figure(figsize=(4 * (len(localizations) + 1), 3.3 * len(splits) + 0.8), layout="constrained")
    axes = figure.subplots(len(splits), len(localizations) + 1, squeeze=False, sharey=True)
    colours = dict(zip(steps, colormaps["viridis"](np.linspace(0, 0.9, len(steps))), strict=True))
    shown = table[table.health != "diverged"]
    smallest = shown.value.abs()[shown.value != 0].min()
    axes[0, 0].set_yscale("symlog", linthresh=10 ** np.floor(np.log10(smallest)) if smallest > 0 else 1)
    for (*panels, overview), split in zip(axes, splits, strict=True):
        panels[0].set_ylabel("n_beta x rise in loss")
        for number, (panel, localization) in enumerate(zip(panels, localizations, strict=True)):
            rows = table[(table.split == split) & (table.localization == localization)]
            for row in rows.itertuples():
                trace = [] if row.health == "diverged" else row.trace
                width, style = 3 if row.chosen else 1.3, "-" if row.healthy else ":"
                panel.plot(trace, style, color=colours[row.step_size], linewidth=width, label=f"step {row.step_size:g}")
            lost = ", ".join(f"{step:g}" for step in rows.step_size[rows.health == "diverged"])
            title = f"{split}, localization {localization:g}" + (f"\ndiverged: {lost}" if lost else "")
            panel.set(title=title, xlabel="draw")
            look = {"color": f"C{number}", "marker": "osD^v"[number % 5]}
            overview.errorbar(
                rows.step_size, rows.value, rows.stderr, mfc="white", label=f"localization {localization:g}", **look
            )
            overview.plot(rows.step_size[rows.healthy], rows.value[rows.healthy], linestyle="", zorder=3, **look)
            overview.plot(rows.step_size[rows.chosen], rows.value[rows.chosen], "ko", mfc="none", markersize=15)
        overview.set(title=f"{split}: LLC and standard error", xlabel="step size", xscale="log")
    axes[0, -1].legend(fontsize="small", loc="upper left")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=min(len(steps), 6))
    figure.suptitle("Solid and filled: healthy on every split. Thick and ringed: the choice.", fontsize="medium")
    figure.savefig(path, dpi=130)
