"""Figures of each layer's Local Learning Coefficient (LLC)."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm, SymLogNorm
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
from unlearn_lab.report.health import health_of
from unlearn_lab.report.labels import file_names, names
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results.table import ANCHORED, PHASES, scaled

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
    looks = _layer_looks(fullest)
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


def by_epoch(cells: Sequence[Cell], palette: Palette, kind: Kind = PAPERS) -> Iterator[Plot]:
    """Plot each cell's LLCs by layer and epoch, as curves above a heat map. Each figure has a table of its values."""
    cells, metric = kind.of(cells), f"llc{kind.ending}"
    curves = {(c, s): [c.curve(metric, s, block) for block in c.blocks] for c in cells for s in c.sampled}
    sizes = np.abs([point.value for found in curves.values() for curve in found for point in curve.values()])
    sizes = sizes[sizes > 0] if (sizes > 0).any() else np.ones(1)
    bend, top = 10 ** np.floor(np.log10(np.median(sizes))), sizes.max()
    signed = kind is PAPERS  # an anchored LLC is never negative
    shades = (
        ("PuOr_r", SymLogNorm(bend, vmin=-top, vmax=top)) if signed else ("viridis", LogNorm(sizes.min(), top, True))
    )
    for (cell, label), name in zip(names(cells).items(), file_names(names(cells).values()), strict=True):
        figure, grid = panels(2, len(cell.sampled), 2.3)
        looks, timeline = _layer_looks(cell), Timeline([cell])
        for (above, below), split in zip(grid.T, cell.sampled, strict=True):
            for curve, look in zip(curves[cell, split], looks.values(), strict=True):
                line(above, timeline.x(curve), curve.values(), look | {"linewidth": 1}, band=len(cell.jobs) > 1)
            timeline.decorate(above)
            above.set(title=folded(above, f"{label}: {split} rows"), ylabel=kind.name)
            fit_scale(above)
            image = _heat_map(below, curves[cell, split], timeline, shades)
            below.set(yticks=_ticks(cell), ylabel="layer")
        figure.colorbar(image, ax=grid[1], label=kind.name, format="%g").minorticks_off()
        legend(figure, [*looks.values()][:: 1 + len(looks) // 13])
        health = " ".join(health_of(cell.rows[cell.rows.metric == metric]))
        caption = (
            f"{health} FT, UL and RL are the epochs of fine-tuning, unlearning and relearning. A hollow marker or a "
            f"dot is {kind.doubted}. All methods' heat maps have the same colours, and any bands are between seeds."
        )
        title, name = f"{label}: the {kind.name} of each layer, by epoch", f"{kind.start}layers_{name}"
        yield Plot(name, title, caption, figure, Table(name, title, health, _by_epoch(cell, metric), {"method": label}))


def _heat_map(axes: Any, curves: Sequence[Mapping[Any, Stat]], timeline: Timeline, shades: tuple[str, Any]) -> Any:
    values = [[point.value for point in curve.values()] for curve in curves]
    extent = (-0.5, len(curves[0]) - 0.5, 0.5, len(curves) + 0.5)
    image = axes.imshow(values, *shades, aspect="auto", origin="lower", extent=extent)
    doubted = [(x, y) for y, curve in enumerate(curves, 1) for x, point in enumerate(curve.values()) if point.doubt]
    axes.plot(*np.reshape(doubted, (-1, 2)).T, "o", markersize=3, markerfacecolor="white", color="black", mew=0.5)
    labels = [timeline.label(*at) for at in curves[0]]
    axes.set_xticks(range(len(labels)), labels, rotation=90 if len(labels) > 7 else 0, fontsize=8)
    return image


def _by_epoch(cell: Cell, metric: str) -> list[dict[str, Any]]:
    rows: dict[tuple[str, int, str], dict[str, Any]] = {}
    for layer, split in itertools.product(cell.select(metric).layer.unique(), cell.sampled):
        for (phase, epoch), point in cell.curve(metric, split, layer).items():
            own = rows.setdefault((phase, epoch, layer), {"phase": phase, "epoch": epoch, "layer": layer})
            own[f"{split} rows"] = point
    return sorted(rows.values(), key=lambda row: (PHASES.index(row["phase"]), row["epoch"]))


def _layer_looks(cell: Cell) -> dict[str, dict[str, Any]]:
    pairs = zip(cell.blocks, colormaps["viridis"](np.linspace(0, 0.92, len(cell.blocks))), strict=True)
    return {b: {"color": colour, "marker": "o", "markersize": 3.5, "label": f"layer {b}"} for b, colour in pairs}


def descent(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    labels = names([cell for cell in PAPERS.of(cells) if cell.has("llc_descent")])
    for (cell, label), name in zip(labels.items(), file_names(labels.values()), strict=True):
        figure, (row,) = panels(1, len(cell.sampled))
        for axes, split in zip(row, cell.sampled, strict=True):
            x, colour = np.arange(1, len(cell.blocks) + 1), palette.of[cell.method][0]
            total, slope = (_profile(cell, metric, "unlearn", split) for metric in ("llc", "llc_descent"))
            sliding = np.array([point.value for point in slope])
            axes.bar(x - 0.2, sliding, 0.4, color="white", edgecolor="#555555", hatch="////", linewidth=0.6)
            axes.bar(x + 0.2, [point.value for point in total] - sliding, 0.4, color=colour)
            axes.errorbar(
                x, [p.value for p in total], [p.stderr for p in total], fmt="k_", markersize=12, linewidth=0.8
            )
            axes.axhline(0, color="black", linewidth=0.5)
            axes.set(title=folded(axes, f"{label}: {split} rows"), xticks=_ticks(cell), xlabel="layer", ylabel="LLC")
        handles = [
            Patch(facecolor="white", edgecolor="#555555", hatch="////", label="descent"),
            Patch(color="#555555", label="the rest, in the method's colour"),
            *axes.plot([], [], "k_", markersize=12, label="their sum, the LLC"),
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=1 + len(row))
        caption = "Descent is what a chain with no noise gives. Where it dwarfs the rest, the LLC measures a slope."
        yield Plot(f"descent_{name}", f"{label}: each LLC after unlearning: descent and the rest", caption, figure)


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


def _profile(cell: Cell, metric: str, phase: str, split: str) -> list[Stat]:
    return [cell.end(metric, phase, split, layer=block) for block in cell.blocks]


def _ticks(cell: Cell) -> range:
    return range(1, len(cell.blocks) + 1, 1 + len(cell.blocks) // 13)
