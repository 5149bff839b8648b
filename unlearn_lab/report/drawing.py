"""What the figures share: colours, axes, and the timeline of phases."""

import itertools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from unlearn_lab.report.cells import Cell
from unlearn_lab.report.labels import names
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results.table import PHASES

STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a dollar sign in a user's name is text
}
# Paul Tol's muted scheme, then Okabe and Ito's: both are made for colour-blind readers. The markers differ too.
_METHODS = {
    "ga": ("#332288", "o"),
    "rmu": ("#CC6677", "s"),
    "npo": ("#44AA99", "^"),
    "kga": ("#117733", "D"),
    "graddiff": ("#88CCEE", "v"),
    "simnpo": ("#999933", "P"),
    "undial": ("#AA4499", "X"),
    "retain_finetune": ("#DDCC77", "<"),
    "none": ("#888888", ">"),
}
_OTHERS = [("#882255", "h"), ("#E69F00", "p"), ("#0072B2", "d"), ("#D55E00", "8"), ("#56B4E9", "H")]
_OTHERS = [(colour, _OTHERS[(at + turn) % 5][1]) for turn in range(5) for at, (colour, _) in enumerate(_OTHERS)]
_DASHES = ["-", (0, (5, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (2, 2)), (0, (8, 2)), (0, (3, 1, 1, 1, 1, 1))]
RETRAINED: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
PHASE_NAMES = {"base": "base", "finetune": "fine-tuning", "unlearn": "unlearning", "relearn": "relearning"}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    figure: Figure
    table: Table | None = None  # its values, which the page shows beside it


class Palette:
    """Gives each method one colour and marker in a report. Those in `_METHODS` have the same in every report."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        others = sorted({cell.method for cell in cells} - set(_METHODS))
        self.of = _METHODS | dict(zip(others, itertools.cycle(_OTHERS)))

    def looks(self, cells: Sequence[Cell]) -> dict[Cell, dict[str, Any]]:
        """Return each cell's line style and label. Variants of one method differ in their dashes."""
        looks = {}
        for cell, label in names(cells).items():
            variant = [other for other in cells if other.method == cell.method].index(cell)
            colour, marker = self.of[cell.method]
            looks[cell] = {
                "color": colour,
                "marker": marker,
                "linestyle": _DASHES[variant % len(_DASHES)],
                "label": label,
            }
        return looks


def panels(rows: int, columns: int, height: float = 2.7, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(min(1.4 + 3.6 * columns, 10.5), height * rows + 0.6), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def folded(axes: Any, text: str) -> str:
    """Wrap the text to the width of one panel. Matplotlib's own wrapping uses the width of the whole figure."""
    inches = axes.figure.get_figwidth() / axes.get_gridspec().ncols
    return textwrap.fill(text, int(11 * inches), break_on_hyphens=False)


def legend(figure: Figure, looks: Iterable[Mapping[str, Any]]) -> None:
    handles = [Line2D([], [], **look) for look in looks]
    room = int(figure.get_figwidth() / (0.7 + 0.07 * max(len(str(handle.get_label())) for handle in handles)))
    figure.legend(handles=handles, loc="outside lower center", ncols=max(min(len(handles), room), 1), handlelength=2.6)


def line(axes: Any, x: Sequence[float], points: Iterable[Stat], look: Mapping[str, Any], band: bool = True) -> None:
    """Draw a line with a band of one standard error. A descending, nonlocal or unsettled point is drawn hollow."""
    points = list(points)
    y, error = np.array([p.value for p in points]), np.array([p.stderr for p in points])
    axes.plot(x, y, **{"linewidth": 1.4, **look})
    if band and len(x) > 1:
        axes.fill_between(x, y - error, y + error, color=look["color"], alpha=0.15, linewidth=0)
    elif band:
        axes.errorbar(x, y, error, color=look["color"], linestyle="")
    hollow = np.array([p.doubt in ("descending", "nonlocal", "unsettled") for p in points], dtype=bool)
    if hollow.any():
        marks = {
            "linestyle": "",
            "color": look["color"],
            "marker": look.get("marker"),
            "markersize": look.get("markersize"),
        }
        axes.plot(np.array(x)[hollow], y[hollow], markerfacecolor="white", **marks)


def fit_scale(axes: Any, which: str = "y") -> None:
    """Make the axis logarithmic if a few large values would flatten the others, or symmetric-log if need be."""
    values = np.concatenate([[], *(np.ravel(getattr(drawn, f"get_{which}data")()) for drawn in axes.lines)])
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    axis = getattr(axes, f"{which}axis")
    if len(sizes) and np.nanmin(values) > 0 and sizes.max() > 12 * sizes.min():
        getattr(axes, f"set_{which}scale")("log")
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if sizes.max() < 300 * sizes.min() else (1,)))
    elif len(sizes) and sizes.max() > 12 * (typical := np.percentile(sizes, 40)):
        bend = 10 ** np.round(np.log10(typical))
        getattr(axes, f"set_{which}scale")("symlog", linthresh=bend, subs=(1, 3) if sizes.max() < 100 * bend else (1,))
        axis.set_major_locator(axis.get_minor_locator())
        axis.set_minor_locator(NullLocator())
    else:
        return
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
    axes.autoscale_view()


class Timeline:
    """An x axis of epochs since the base. Each phase is as wide as its longest run among the cells."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        rows = [cell.select("loss") for cell in cells]
        lengths = {phase: max(max(r.epoch[r.phase == phase], default=0) for r in rows) for phase in PHASES[1:]}
        self.lengths = {phase: length for phase, length in lengths.items() if length}
        self.starts = {"base": 0} | dict(
            zip(self.lengths, itertools.accumulate(self.lengths.values(), initial=0), strict=False)
        )
        self.given = not any((r.phase == "base").any() for r in rows)  # whether the job was given its original

    def x(self, points: Iterable[tuple[str, int]]) -> list[int]:
        return [self.starts[phase] + epoch for phase, epoch in points]

    def label(self, phase: str, epoch: int) -> str:
        if self.given and (phase == "finetune" or sum(self.lengths.values()) == 2):
            return "original" if phase == "finetune" else "unlearned"
        return {"base": "base", "finetune": f"FT{epoch}", "unlearn": f"UL{epoch}", "relearn": f"RL{epoch}"}[phase]

    def decorate(self, axes: Any) -> None:
        every = sum(self.lengths.values()) <= 7
        points = [(p, e) for p, n in self.lengths.items() for e in (range(1, n + 1) if every else [n])]
        points = points if self.given else [("base", 0), *points]
        axes.set_xticks(self.x(points), [self.label(*point) for point in points])
        if sum(self.lengths.values()) > 2 or not self.given:
            start = self.starts["unlearn"]
            axes.axvspan(start, start + self.lengths["unlearn"], color="#f1f1f1", zorder=0, linewidth=0)
