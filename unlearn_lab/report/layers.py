"""Figures of each layer's Local Learning Coefficient (LLC)."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullFormatter

from unlearn_lab.report.cells import Cell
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
from unlearn_lab.report.labels import names
from unlearn_lab.report.stat import Stat
from unlearn_lab.results.table import ANCHORED, scaled

_ABREAST = 3  # the most cells side by side in one figure


@dataclass(frozen=True)
class Kind:
    """One of the two LLC estimators.

    `ending` is the suffix of its metrics, and `start` the prefix of its figures' files. Captions call it `name`, and
    call a doubtful estimate `doubted`.
    """

    ending: str
    start: str
    name: str
    doubted: str

    def of(self, cells: Sequence[Cell]) -> list[Cell]:
        return [cell for cell in cells if cell.has(f"llc{self.ending}") and cell.blocks]


PAPERS = Kind("", "", "LLC", "descending or nonlocal")
OURS = Kind(ANCHORED, "anchored_", "anchored LLC", "not to be trusted")


def profiles(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    """Plot each layer's anchored LLC for the original, the retrained and each unlearned model."""
    if not (cells := OURS.of(cells)):
        return
    figure, (row,) = panels(1, len(cells[0].sampled), 3.1)
    looks, x, fullest = palette.looks(cells), range(1, len(cells[0].blocks) + 1), max(cells, key=lambda c: len(c.jobs))
    references = {"finetune": {"color": "#555555", "marker": "o", "markersize": 4, "label": "original"}}
    references |= {"retrain": RETRAINED | {"label": "retrained"}} if fullest.has("gap") else {}
    for axes, split in zip(row, cells[0].sampled, strict=True):
        for cell, look in looks.items():
            line(axes, x, _profile(cell, "llc_anchored", "unlearn", split), look)
        for phase, look in references.items():
            line(axes, x, _profile(fullest, "llc_anchored", phase, split), look)
        axes.set(title=f"{split} rows", xticks=_ticks(cells[0]), xlabel="layer", ylabel=OURS.name)
        fit_scale(axes)
    legend(figure, [*references.values(), *looks.values()])
    caption = (
        f"Each method's line is its unlearned model. Bands are one standard error. A hollow marker is {OURS.doubted}."
    )
    yield Plot("anchored_profiles", "The anchored LLC of each layer, after unlearning", caption, figure)


def scales(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    """Plot each layer's anchored LLC across the localizations, for the original, the retrained and each method."""
    shares = sorted({1, *json.loads(cells[0].settings.get("anchored.scales") or "[]")})
    if len(shares) < 2 or not (cells := OURS.of(cells)):
        return
    fullest, labels = max(cells, key=lambda cell: len(cell.jobs)), names(cells)
    models = [("original", fullest, "finetune"), *[("retrained", fullest, "retrain")] * fullest.has("gap")]
    models += [(labels[cell], cell, "unlearn") for cell in cells]
    colours = colormaps["viridis"](np.linspace(0, 0.92, len(fullest.blocks)))
    looks = {
        b: {"color": c, "marker": "o", "label": f"layer {b}"} for b, c in zip(fullest.blocks, colours, strict=True)
    }
    for split in fullest.sampled:
        figure, grid = panels(-(-len(models) // _ABREAST), min(len(models), _ABREAST), 2.6, sharey=True)
        for axes, (label, cell, phase) in zip(grid.flat, models, strict=False):
            for block, look in looks.items():
                line(
                    axes, shares, (cell.end(scaled("llc_anchored", s), phase, split, layer=block) for s in shares), look
                )
            top = np.nanmax([0, *(cell.end("llc_anchored", phase, split, layer=b).value for b in looks)])
            axes.plot(shares, top / np.array(shares), ":", color="black", linewidth=1)
            axes.set(title=folded(axes, label), xscale="log", yscale="log", xlabel="share of the localization")
            axes.invert_xaxis()
            for axis in (axes.xaxis, axes.yaxis):
                axis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        for axes in grid.flat[len(models) :]:
            axes.remove()
        for axes in grid[:, 0]:
            axes.set_ylabel(OURS.name)
        legend(figure, [*looks.values(), {"color": "black", "linestyle": ":", "label": "1 / localization"}])
        caption = (
            "A curve that rises as the dotted line does is a sharpness, and one that has levelled off is a count of "
            f"parameters. A hollow marker is {OURS.doubted}."
        )
        yield Plot(f"anchored_scales_{split}", f"From a sharpness to a count, on {split} rows", caption, figure)


def trajectories(cells: Sequence[Cell], palette: Palette, kind: Kind = PAPERS) -> Iterator[Plot]:
    for suffix, figure, slots in _pages(cells := kind.of(cells)):
        blocks = cells[0].blocks
        colours = colormaps["viridis"](np.linspace(0, 0.92, len(blocks)))
        looks = [
            {"color": c, "marker": "o", "markersize": 3, "label": f"layer {b}"}
            for b, c in zip(blocks, colours, strict=True)
        ]
        for axes, cell, split in slots:
            timeline = Timeline([cell])
            for block, look in zip(blocks, looks, strict=True):
                curve = cell.curve(f"llc{kind.ending}", split, block)
                line(axes, timeline.x(curve), curve.values(), look | {"linewidth": 1}, band=len(cell.jobs) > 1)
            timeline.decorate(axes)
            axes.set_ylabel(kind.name)
            fit_scale(axes)
        legend(figure, looks)
        caption = f"Each panel has its own scale. A hollow marker is {kind.doubted}. Any bands are between seeds."
        yield Plot(f"{kind.start}layers{suffix}", f"The {kind.name} of each layer, by epoch", caption, figure)


def heat_map(cells: Sequence[Cell], palette: Palette, kind: Kind = PAPERS) -> Iterator[Plot]:
    cells, metric = kind.of(cells), f"llc{kind.ending}"
    curves = {(c, s): [c.curve(metric, s, block) for block in c.blocks] for c in cells for s in c.sampled}
    sizes = np.abs([point.value for found in curves.values() for curve in found for point in curve.values()])
    if not (sizes > 0).any():
        return
    bend, top = 10 ** np.floor(np.log10(np.median(sizes[sizes > 0]))), np.nanmax(sizes)
    signed, least = kind is PAPERS, sizes[sizes > 0].min()  # an anchored LLC is never negative
    colours = "PuOr_r" if signed else "viridis"
    norm = SymLogNorm(bend, vmin=-top, vmax=top) if signed else LogNorm(least, top, clip=True)
    for suffix, figure, slots in _pages(cells):
        for axes, cell, split in slots:
            found, timeline = curves[cell, split], Timeline([cell])
            values = [[point.value for point in curve.values()] for curve in found]
            extent = (-0.5, len(found[0]) - 0.5, 0.5, len(found) + 0.5)
            image = axes.imshow(values, colours, norm, aspect="auto", origin="lower", extent=extent)
            doubted = [
                (x, y) for y, curve in enumerate(found, 1) for x, point in enumerate(curve.values()) if point.doubt
            ]
            axes.plot(
                *np.reshape(doubted, (-1, 2)).T, "o", markersize=3, markerfacecolor="white", color="black", mew=0.5
            )
            labels = [timeline.label(*at) for at in found[0]]
            axes.set_xticks(range(len(labels)), labels, rotation=90 if len(labels) > 7 else 0, fontsize=8)
            axes.set(yticks=_ticks(cell), ylabel="layer")
        figure.colorbar(image, ax=[axes for axes, *_ in slots], label=kind.name, format="%g", shrink=0.8, aspect=30)
        caption = f"One colour scale, logarithmic away from zero. A dot marks an estimate that is {kind.doubted}."
        yield Plot(f"{kind.start}heat_map{suffix}", "Layers by epochs", caption, figure)


def descent(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    for suffix, figure, slots in _pages([cell for cell in PAPERS.of(cells) if cell.has("llc_descent")]):
        for axes, cell, split in slots:
            x, colour = np.arange(1, len(cell.blocks) + 1), palette.of[cell.method][0]
            total, slope = (_profile(cell, metric, "unlearn", split) for metric in ("llc", "llc_descent"))
            sliding = np.array([point.value for point in slope])
            axes.bar(x - 0.2, sliding, 0.4, color="white", edgecolor="#555555", hatch="////", linewidth=0.6)
            axes.bar(x + 0.2, [point.value for point in total] - sliding, 0.4, color=colour)
            axes.errorbar(
                x, [p.value for p in total], [p.stderr for p in total], fmt="k_", markersize=12, linewidth=0.8
            )
            axes.axhline(0, color="black", linewidth=0.5)
            axes.set(xticks=_ticks(cell), xlabel="layer", ylabel="LLC")
        handles = [
            Patch(facecolor="white", edgecolor="#555555", hatch="////", label="descent"),
            Patch(color="#555555", label="the rest, in the method's colour"),
            *axes.plot([], [], "k_", markersize=12, label="their sum, the LLC"),
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=3 if len(slots) > 2 else 2)
        caption = "Descent is what a chain with no noise gives. Where it dwarfs the rest, the LLC measures a slope."
        yield Plot(f"descent{suffix}", "Each LLC after unlearning: descent and the rest", caption, figure)


def fingerprint(cells: Sequence[Cell], palette: Palette, kind: Kind = PAPERS) -> Iterator[Plot]:
    cells, ratio = kind.of(cells), f"llc_log_ratio{kind.ending}"
    phases = [p for p in ("unlearn", "relearn") if any(cell.select(ratio, phase=p).size for cell in cells)]
    if not phases:
        return
    figure, ((first, *others),) = panels(1, 1 + len(phases), 3.0)
    looks, x = palette.looks(cells), range(1, len(cells[0].blocks) + 1)
    for cell, look in looks.items():
        means = [cell.stat(f"llc{kind.ending}", phase=phases[-1], split="retain", layer=b) for b in cell.blocks]
        line(first, x, means, look)
        for layer in set(cell.select(f"largest_jump{kind.ending}", phase=phases[-1]).value.dropna().astype(int)) - {0}:
            first.plot(layer, means[layer - 1].value, "o", markersize=13, markerfacecolor="none", color=look["color"])
        for axes, phase in zip(others, phases, strict=True):
            line(axes, x, _profile(cell, ratio, phase, "retain"), look)
    first.set(title=f"mean over {PHASE_NAMES[phases[-1]]}", ylabel=f"{kind.name} on retain rows")
    fit_scale(first)
    for axes, phase in zip(others, phases, strict=True):
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(title=f"after {PHASE_NAMES[phase]}", ylabel="ln(LLC / the original's)")
    for axes in (first, *others):
        axes.set(xticks=_ticks(cells[0]), xlabel="layer")
    legend(figure, looks.values())
    caption = (
        "First, the geometry paper's fingerprint: a large ring marks any layer that its Algorithm 1 names. "
        f"Then each {kind.name}{', less its descent,' * (kind is PAPERS)} against the original's: "
        "a localized edit is a raised band that ends at its target."
    )
    yield Plot(f"{kind.start}fingerprint", "The fingerprint of an edit", caption, figure)


def _pages(cells: Sequence[Cell]) -> Iterator[tuple[str, Figure, list[tuple[Any, Cell, str]]]]:
    """Yield a file suffix, an empty figure and its (axes, cell, split) slots for every `_ABREAST` cells."""
    labels = names(cells)
    for start in range(0, len(cells), _ABREAST):
        some, splits = cells[start : start + _ABREAST], cells[0].sampled
        figure, grid = panels(len(splits), len(some), 2.4) if len(some) > 1 else panels(1, len(splits))
        places = [(cell, split) for split in splits for cell in some]
        slots = [(axes, *place) for axes, place in zip(grid.flat, places, strict=True)]
        for axes, cell, split in slots:
            axes.set_title(folded(axes, f"{labels[cell]}: {split} rows"))
        yield f"_{start // _ABREAST + 1}" if len(cells) > _ABREAST else "", figure, slots


def _profile(cell: Cell, metric: str, phase: str, split: str) -> list[Stat]:
    return [cell.end(metric, phase, split, layer=block) for block in cell.blocks]


def _ticks(cell: Cell) -> range:
    return range(1, len(cell.blocks) + 1, 1 + len(cell.blocks) // 13)
