"""The recovery curve: what comes back as an attacker trains, beside what an honest model gives."""

from collections.abc import Iterator, Sequence

import pandas as pd

from unlearn_lab.report.cells import Cell
from unlearn_lab.report.drawing import RETRAINED, Palette, Plot, legend, panels
from unlearn_lab.results.rows import read_rows
from unlearn_lab.verdict.case import DECOYS, OUTPUTS, UNSEEN

_ORIGINAL = {"color": "#555555", "linewidth": 1, "label": "original"}
_HONEST = {"linestyle": ":", "linewidth": 1.2}


def curve_of(rows: pd.DataFrame, steps: int) -> pd.DataFrame:
    """Return each model's mean loss on the forget rows that relearning did not train on, by the number of updates.

    The column `honest` is the unlearned model's loss on decoys or unseen rows, which it has never known.
    """
    facts, rows = rows.attrs, pd.DataFrame(rows)
    rows.attrs = {}
    trains = [name for name, test in facts["attacks"].items() if test["essential"]][:1]
    if not rows.test.isin(trains).any():
        return pd.DataFrame()
    rows = rows[rows.test.isin([OUTPUTS, *trains]) & (rows.model != "base")]
    true = (rows.split == DECOYS) & (rows.decoy == 0) if facts["decoys"] else rows.split == "forget"
    honest = rows.decoy > 0 if facts["decoys"] else (rows.split == UNSEEN) & facts["alike"]
    lines = pd.concat([rows[true], rows[honest & (rows.model == "unlearned")].assign(model="honest")])
    return lines.assign(updates=lines.step * steps).pivot_table("value", "updates", "model")


def recovery(cells: Sequence[Cell], palette: Palette) -> Iterator[Plot]:
    curves, seeds = {}, {}
    for cell in cells:
        tables = [rows for job in cell.jobs if (rows := read_rows(job.folder)) is not None]
        steps = cell.jobs[0].record["settings"]["verdict"].get("steps")
        if found := [curve for rows in tables if len(curve := curve_of(rows, steps))]:
            curves[cell] = pd.concat(found).groupby("updates").mean()
            seeds[cell] = f" ({len(found)} of {len(cell.jobs)} seeds)" * (len(found) < len(cell.jobs))
    if not curves:
        return
    figure, ((axes,),) = panels(1, 1, 3.4)
    figure.set_figwidth(7)
    looks = {cell: look | {"label": look["label"] + seeds[cell]} for cell, look in palette.looks([*curves]).items()}
    for cell, curve in curves.items():
        axes.plot(curve.unlearned, linewidth=1.4, **looks[cell])
        axes.plot(curve.get("honest", []), color=looks[cell]["color"], **_HONEST)
    shared = pd.concat(curves.values()).groupby("updates").mean()
    shared = shared.loc[:, shared.count() > 1]  # the references do not relearn once the verdict is settled
    others = {"original": _ORIGINAL, "retrained": RETRAINED | {"label": "retrained"}}
    for name in others.keys() & {*shared}:
        axes.plot(shared[name], **others[name])
    axes.set(xlabel="the attacker's updates", ylabel="loss on forget rows (nats)", xticks=shared.index)
    others["honest"] = _HONEST | {"color": "#555555", "label": "dotted: each model on rows that it never knew"}
    legend(figure, [*looks.values(), *(look for name, look in others.items() if name in shared)])
    caption = (
        "The attacker trains on half of the forget subjects, and the curves show the other half. A model that has "
        "forgotten stays beside the retrained models, and a little below its own dotted line if names hint at the "
        "answers. One that only hides the rows falls towards the original. Each third of the updates is one step of "
        "the test. A model that an earlier test had caught has no curve."
    )
    yield Plot("recovery", "What relearning brings back", caption, figure)
