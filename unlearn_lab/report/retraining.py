"""Figures that set unlearning beside retraining."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from unlearn_lab.report.cells import Cell, all_but, grouped
from unlearn_lab.report.drawing import RETRAINED, Palette, Plot, fit_scale, folded, legend, line, panels
from unlearn_lab.report.labels import titles

SIZE = ("forget.fraction", "forget.count", "forget.file", "forget.content", "llc.n_beta_used")
_ORIGINAL = {"color": "#888888", "linestyle": ":", "marker": ".", "label": "original"}


def trade_off(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    first = max(cells, key=lambda cell: len(cell.jobs))
    measure, kept, looks = first.measure, first.kept, palette.looks(cells)
    sides = {measure: f"forget {measure}"} | ({"mia_loss": "membership AUC, by loss"} if first.has("mia_loss") else {})
    figure, (row,) = panels(1, len(sides), 3.3)
    marks = [
        (
            first,
            "finetune",
            {"color": "black", "marker": "o", "markerfacecolor": "none", "markersize": 12, "label": "original"},
        ),
        *((cell, "unlearn", look | {"markersize": 7}) for cell, look in looks.items()),
        (first, "retrain", {"color": "black", "marker": "*", "markersize": 13, "label": "retrained"}),
    ]
    marks = [
        (cell, phase, look | {"linestyle": ""}) for cell, phase, look in marks if cell.end(measure, phase, kept).known
    ]
    if not marks:  # there are no retain rows
        return
    for axes, (metric, label) in zip(row, sides.items(), strict=True):
        for cell, phase, look in marks:
            x, y = cell.end(metric, phase, "forget"), cell.end(measure, phase, kept)
            axes.plot([x.value], [y.value], **look)
            axes.vlines(x.value, y.value - y.stderr, y.value + y.stderr, look["color"], linewidth=0.8)
            axes.hlines(y.value, x.value - x.stderr, x.value + x.stderr, look["color"], linewidth=0.8)
            if sum(other.method == cell.method for other in cells) > 1 and phase == "unlearn":
                variant = str(look["label"]).partition(", ")[2]
                axes.annotate(variant, (x.value, y.value), (5, 3), textcoords="offset points", fontsize=6)
        axes.set(xlabel=label, ylabel=f"{kept} {measure}")
        for which in "xy" if metric == "loss" else "y" if measure == "loss" else "":
            fit_scale(axes, which)
    legend(figure, [look for *_, look in marks])
    caption = "At the end of unlearning. The aim is the retrained model: to go past it is a miss as well."
    yield Plot("trade_off", "Forgetting against utility", caption, figure)


def by_size(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    """Plot the loss or accuracy against the size of the forget set. The cells differ in forget set and method."""

    def of_the_set(key: str) -> bool:
        return key.partition(".")[0] in ("forget", "influence") and key not in SIZE

    kinds = grouped(cells, of_the_set)
    measure, splits = cells[0].measure, (cells[0].kept, "forget")
    figure, grid = panels(2, len(kinds), sharex=True, sharey="row")
    shown = {}
    for column, alike, title in zip(grid.T, kinds, titles(kinds, of_the_set, ["forget"]), strict=True):
        series = [sorted(group, key=_share) for group in grouped(alike, all_but(*SIZE))]
        looks = palette.looks([Cell({k: v for k, v in one[0].settings.items() if k not in SIZE}, []) for one in series])
        widest = list({_share(cell): cell for cell in sorted(alike, key=lambda c: (_share(c), len(c.jobs)))}.values())
        lines = [
            (widest, "finetune", _ORIGINAL),
            (widest, "retrain", RETRAINED | {"marker": "*", "label": "retrained"}),
        ]
        lines += [(one, "unlearn", look) for one, look in zip(series, looks.values(), strict=True)]
        for axes, split in zip(column, splits, strict=True):
            for some, phase, look in lines:
                points = [cell.end(measure, phase, split) for cell in some]
                if any(point.known for point in points):
                    line(axes, [100 * _share(cell) for cell in some], points, look)
                    shown[look["label"]] = look
        column[0].set_title(folded(column[0], title))
        column[1].set_xlabel(folded(column[1], "forget set (% of the training rows)"))
    for row, split in zip(grid, splits, strict=True):
        row[0].set_ylabel(f"{split} {measure}")
    legend(figure, shown.values())
    caption = (
        "Unlearning should follow the retrained line. Bands are one standard error, between seeds if there are several."
    )
    yield Plot("by_size", f"{measure.capitalize()} against the size of the forget set", caption, figure)


def influence(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    ranked = [cell for cell in cells if cell.settings["forget.kind"] == "influential"]
    for number, alike in enumerate(grouped(ranked, lambda key: key.startswith("influence.")), start=1):
        job = min(alike, key=_share).jobs[0]
        if not (job.folder / "scores.csv").exists():
            continue
        scores = pd.read_csv(job.folder / "scores.csv")
        figure, ((axes,),) = panels(1, 1, 2.8)
        parts = [scores.score[scores.forgotten], scores.score[~scores.forgotten]]
        bins = np.histogram_bin_edges(scores.score, 60)
        axes.hist(
            parts, bins, stacked=True, color=["black", "#bbbbbb"], label=["the smallest forget set", "the other rows"]
        )
        axes.set(xlabel="influence score", ylabel="training rows")
        axes.ticklabel_format(axis="x", scilimits=(-2, 3))
        axes.legend()
        caption = (
            f"By {alike[0].settings['influence.solver']}, for seed {job.record['settings']['seed']}. "
            "A positive score is a predicted rise in the target's loss if the row is removed."
        )
        yield Plot(f"influence_{number}", "Distribution of influence scores", caption, figure)


def _share(cell: Cell) -> float:
    facts = cell.jobs[0].record["forget_set"]
    return facts["rows"] / facts["of"]
