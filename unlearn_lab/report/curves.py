"""Figures of a whole model's loss and Local Learning Coefficient (LLC) across the phases."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from unlearn_lab.report.cells import Cell, grouped, only
from unlearn_lab.report.drawing import (
    PHASE_NAMES,
    RETRAINED,
    Palette,
    Plot,
    Timeline,
    fit_scale,
    folded,
    legend,
    line,
    panels,
)
from unlearn_lab.report.layers import PAPERS, Kind
from unlearn_lab.report.stat import Stat

SPLITS = ("forget", "retain")
_SHARED = "#555555"  # the colour of the curves up to the original, which all methods share
_BANDS = "Bands are one standard error: between seeds if there are several, else of the measurement."
_HOLLOW = "A hollow marker is descending or nonlocal: in large part the slope of the loss, and not its shape."


def loss(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    figure, (row,) = panels(1, 2, 3.1)
    looks, timeline = palette.looks(cells), Timeline(cells)
    extra: dict[str, Any] = {}
    for axes, split, held_out in zip(row, SPLITS, ("forget_test", "test"), strict=True):
        for cell, look in looks.items():
            if curve := cell.curve("loss", held_out):
                dotted = {"color": look["color"], "linestyle": ":", "linewidth": 1}
                _branching(axes, timeline, curve, dotted, band=False)
                extra["held out"] = dotted | {"color": _SHARED}
        extra |= _course(axes, looks, timeline, "loss", split, None)
        axes.set(title=f"{split} rows", ylabel="loss (nats)")
    legend(figure, [*looks.values(), *(look | {"label": label} for label, look in extra.items())])
    yield Plot("loss", "Loss across the phases", f"FT, UL, RL: fine-tuning, unlearning, relearning. {_BANDS}", figure)


def whole_llc(cells: Sequence[Cell], palette: Palette, kind: Kind = PAPERS) -> Iterator[Plot]:
    if len(cells[0].select(metric := f"llc{kind.ending}", layer=cells[0].whole)):
        figure, (row,) = panels(1, len(cells[0].sampled), 3.1)
        looks, timeline = palette.looks(cells), Timeline(cells)
        extra: dict[str, Any] = {}
        for axes, split in zip(row, cells[0].sampled, strict=True):
            extra |= _course(axes, looks, timeline, metric, split, cells[0].whole)
            axes.set(title=f"{split} rows", ylabel=kind.name)
        legend(figure, [*looks.values(), *(look | {"label": label} for label, look in extra.items())])
        caption = f"{_BANDS} A hollow marker is {kind.doubted}."
        yield Plot(f"{kind.start}llc", f"The {kind.name} of the whole model", caption, figure)


def scaling(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    """Plot the whole model's LLC with a column for each model. The cells must share their `llc` settings."""
    models = grouped(cells, only("model", "pretrain", "finetune"))
    figure, grid = panels(len(cells[0].sampled), len(models), sharey="row")
    shown: dict[str, Any] = {}
    for column, alike in zip(grid.T, models, strict=True):
        looks = palette.looks(alike)
        shown |= {look["label"]: look for look in looks.values()}
        for axes, split in zip(column, cells[0].sampled, strict=True):
            _course(axes, looks, Timeline(alike), "llc", split, alike[0].whole, rescale=False)
            axes.set_title(folded(axes, f"model={alike[0].settings['model']}, {split} rows"))
    for row in grid:
        row[0].set_ylabel("LLC")
        fit_scale(max(row, key=lambda axes: axes.dataLim.height))
    legend(figure, [*shown.values(), RETRAINED | {"label": "retrained"}])
    yield Plot(
        "scaling", "LLC of the whole model, by size", f"All have one sampling budget. {_BANDS} {_HOLLOW}", figure
    )


def traces(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    files = {cell: cell.jobs[0].folder / "traces.csv" for cell in cells if cell.has("llc")}
    tables = {cell: pd.read_csv(file) for cell, file in files.items() if file.exists()}
    phases = [
        phase for phase in ("finetune", "unlearn", "relearn") if any((t.phase == phase).any() for t in tables.values())
    ]
    if not phases:
        return
    figure, grid = panels(len(cells[0].sampled), len(phases), 2.3, sharex=True)
    looks = palette.looks(cells)
    for row, split in zip(grid, cells[0].sampled, strict=True):
        row[0].set_ylabel("n_beta x rise in loss")
        for axes, phase in zip(row, phases, strict=True):
            for cell, table in list(tables.items())[: 1 if phase == "finetune" else None]:
                draws = table[(table.phase == phase) & (table.split == split)].groupby("draw").value
                colour, mean = _SHARED if phase == "finetune" else looks[cell]["color"], draws.mean()
                axes.plot(mean.index, mean, color=colour, linestyle=looks[cell]["linestyle"], linewidth=1.2)
                axes.fill_between(mean.index, draws.min(), draws.max(), color=colour, alpha=0.15, linewidth=0)
            axes.set_title(f"{split} rows, after {PHASE_NAMES[phase]}")
            fit_scale(axes)
    for axes in grid[-1]:
        axes.set_xlabel("draw")
    legend(figure, [{"color": _SHARED, "label": "original"}, *(look | {"marker": ""} for look in looks.values())])
    caption = "The whole model's chains, for one seed; the band spans the pairs. The LLC is a trace's mean. "
    yield Plot(
        "traces", "LLC traces", caption + "One that still climbs is unconverged; one that falls, descending.", figure
    )


def _branching(
    axes: Any, timeline: Timeline, curve: dict[Any, Stat], look: dict[str, Any], band: bool = True, first: bool = False
) -> None:
    """Draw a curve in grey up to the original, and in the method's colour after it.

    All cells share the grey part, so only the `first` cell draws its error band.
    """
    shared = [at for at in curve if at[0] in ("base", "finetune")]
    own = [*shared[-1:], *(at for at in curve if at not in shared)]
    line(axes, timeline.x(own), map(curve.__getitem__, own), look, band)
    neutral = look | {"color": _SHARED, "marker": "o" if "marker" in look else "", "zorder": 3}
    line(axes, timeline.x(shared), map(curve.__getitem__, shared), neutral, band and first)


def _course(
    axes: Any,
    looks: dict[Cell, Any],
    timeline: Timeline,
    metric: str,
    split: str,
    layer: str | None,
    rescale: bool = True,
) -> dict[str, Any]:
    """Draw each cell's curve and a line at the retrained model's level. Return that line's style, if it is drawn."""
    fullest = max(looks, key=lambda cell: len(cell.jobs))
    for cell, look in looks.items():
        _branching(axes, timeline, cell.curve(metric, split, layer), look, first=cell is fullest)
    retrained = fullest.end(metric, "retrain", split, layer=layer)
    if retrained.known:
        axes.axhline(retrained.value, **RETRAINED)
    timeline.decorate(axes)
    if rescale:
        fit_scale(axes)
    return {"retrained": RETRAINED} if retrained.known else {}
