"""The price of forgetting: the trace that each method leaves against its cost, beside retraining stopped early."""

import math
from collections.abc import Iterator, Mapping, Sequence
from string import ascii_lowercase

import numpy as np

from unlearn_lab.report.cells import Cell
from unlearn_lab.report.drawing import RETRAINED, Palette, Plot, fit_scale, legend, panels
from unlearn_lab.report.leaderboard import cost_of
from unlearn_lab.report.stat import Stat
from unlearn_lab.results.load import StoredJob
from unlearn_lab.verdict.case import STATISTICS
from unlearn_lab.verdict.sentences import Verdict

_EARLY = RETRAINED | {"marker": "*", "markersize": 8, "label": "retraining, stopped early"}


def trace_of(cell: Cell, verdicts: Mapping[StoredJob, Verdict]) -> Stat:
    """Return the largest share of the original's advantage on the forget rows that any voting test finds."""
    shares = []
    for decision in (verdicts[job].decision for job in cell.jobs):
        found = [f.share for f in decision.voting if f.test not in STATISTICS] if decision else []
        shares.append(np.clip(max(filter(math.isfinite, found), default=math.nan), 0, 1))
    return Stat.over_seeds(np.array(shares), None)


def price(cells: Sequence[Cell], palette: Palette, verdicts: Mapping[StoredJob, Verdict]) -> Iterator[Plot]:
    points = {cell: (cost_of(cell), trace_of(cell, verdicts)) for cell in cells}
    looks = {c: look for c, look in palette.looks(cells).items() if all(stat.known for stat in points[c])}
    if len(cells) < 2 or not looks:
        return
    first = max(looks, key=lambda cell: len(cell.jobs))
    measure, kept = first.measure, first.kept
    figure, ((left, right),) = panels(1, 2, 3.2 + len(looks) / 25, sharex=True)
    epochs = np.unique(first.select(measure, phase="retrain", split=kept).epoch.to_numpy(int))
    if len(epochs):
        costs = epochs / epochs[-1]
        left.plot(costs, 0 * costs, **_EARLY)
        right.plot(costs, [first.stat(measure, phase="retrain", split=kept, epoch=e).value for e in epochs], **_EARLY)
    for at, (cell, look) in enumerate(looks.items()):
        letter = ascii_lowercase[at % 26] * (1 + at // 26)  # a number would be read as a rank
        look |= {"linestyle": "", "markersize": 7, "label": f"{letter}: {look['label']}"}
        cost, trace = points[cell]
        for axes, y in ((left, trace), (right, cell.end(measure, "unlearn", kept))):
            axes.plot([cost.value], [y.value], **look)
            axes.annotate(letter, (cost.value, y.value), (5, 3), textcoords="offset points", fontsize=7)
            axes.vlines(cost.value, y.value - y.stderr, y.value + y.stderr, look["color"], linewidth=0.8)
    left.set(ylabel="trace that is left", ylim=(-0.05, 1.05))
    right.set(ylabel=f"{kept} {measure}")
    for axes in (left, right):
        axes.set_xlabel("cost, as a share of one retraining")
        fit_scale(axes, "x")
    if measure == "loss":
        fit_scale(right)
    legend(figure, [*looks.values(), *[_EARLY] * bool(len(epochs))])
    caption = (
        "The trace is the largest share of the original's advantage on the forget rows that any of the verdict's tests "
        "finds, so noise alone gives a little. It may be higher than shown where a test settled the verdict, since the "
        "later ones did not run. The stars are the retrained models after each epoch, which never saw the forget rows "
        f"and so have no trace. To beat them, a method needs no trace and a better {kept} {measure} at the same cost."
    )
    yield Plot("price", "The price of forgetting", caption, figure)
