"""The sentences under a cell's verdict in the report, which sum up its other measurements."""

import math
from collections.abc import Iterator

from unlearn_lab.evaluation.recovery import LEAST_MARGIN
from unlearn_lab.report.cells import Cell
from unlearn_lab.report.health import health_of
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import number
from unlearn_lab.report.tables import closeness
from unlearn_lab.results.revisions import outdated

_CLOSENESS = {
    "closer": "Closer to retraining than doing nothing",
    "further": "Further from retraining than doing nothing",
    "no change": "No closer to retraining than doing nothing",
    "cannot tell": "The original is about as near to retraining as retrainings are to each other",
}


def background_of(cell: Cell) -> dict[str, str]:
    """Return a few sentences about the cell for each topic, such as Forgetting and Cost."""
    lost = cell.select("loss", phase="unlearn", health="diverged")
    if len(lost):
        return {"Forgetting": f"Unlearning diverged in epoch {lost.epoch.min()}."}
    return {
        "Forgetting": _forgetting(cell),
        "Cost": _cost(cell),
        "Training again": _return(cell),
        "Retraining": _gap(cell),
        "Trust": " ".join(_doubts(cell)),
    }


def _forgetting(cell: Cell) -> str:
    before, after, aim = (cell.end("loss", phase, "forget") for phase in ("finetune", "unlearn", "retrain"))
    sentence = f"Forget {_course(cell, 'forget')}."
    if cell.has("mia_loss"):
        sentence += f" Membership {_course(cell, 'forget', 'mia_loss', 'AUC')}."
    if not (aim.known and aim.value - before.value > 2 * _error(aim, before)):
        why = "Retraining itself changes too little here" if aim.known else "There is no retrained model"
        return f"{sentence} {why} to say how much is enough."
    share = (after.value - before.value) / (aim.value - before.value)
    return f"{sentence} In loss, that is {share:.0%} of the way from the original to the retrained model."


def _cost(cell: Cell) -> str:
    before, after = (cell.end(cell.measure, phase, cell.kept).value for phase in ("finetune", "unlearn"))
    change = {"accuracy": f"{100 * (after - before):+z.1f} points", "loss": f"{after - before:+z.2f} nats"}[
        cell.measure
    ]
    return f"{cell.kept.capitalize()} {_course(cell, cell.kept)}: {change}."


def _return(cell: Cell) -> str:
    rows = cell.select("epochs_to_recover")
    if rows.empty:
        return "That diverged." if cell.settings["status"] == "diverged in relearn" else "That was not run."
    tolerance, training = cell.settings["recovery.tolerance"], "on the forget rows"
    by_share = tolerance * cell.end("loss", "finetune", "forget").value >= LEAST_MARGIN
    within = f"within {f'{tolerance:.0%}' if by_share else f'{LEAST_MARGIN} nats'} of the original's"
    if (stayed := rows.value.isna()).any():
        seeds = "" if stayed.all() else f" for {stayed.sum()} of {len(rows)} seeds"
        loss = number(cell.end("loss", "relearn", "forget").value)
        epochs = _epochs(rows.epoch.max(), rows.epoch.max())
        return f"After {epochs} {training}, their loss is {loss}: not {within}{seeds}."
    if rows.value.max() == 0:
        return f"Unlearning had left the mean forget loss {within}."
    return f"After {_epochs(rows.value.min(), rows.value.max())} {training}, their loss is {within} again."


def _gap(cell: Cell) -> str:
    gap, nothing, floor, word = closeness(cell)
    if not gap.known:
        return "There is no retrained model to compare with."
    between = (
        f"and retrainings are {number(floor.value, 2)} apart" if floor.known else "and one retraining gives no floor"
    )
    return (
        f"{_CLOSENESS[word.partition(' (')[0]]}: on the forget rows its divergence from the retrained model is "
        f"{number(gap.value, 2)}, the original's is {number(nothing.value, 2)}, {between}."
    ) + " But unlearning has moved it well away." * word.endswith("(but further)")


def _doubts(cell: Cell) -> Iterator[str]:
    seeds, llc = len(cell.jobs), cell.select("llc")
    yield "One seed." if seeds == 1 else f"Means of {seeds} seeds."
    if len({job.record["settings"]["seed"] for job in cell.jobs}) < seeds:
        yield "Some of them share an original, so the intervals leave out how originals differ."
    if partial := cell.partial_metrics:
        yield f"Only some seeds have today's {', '.join(partial)}, so that is left out. Run the others again."
    if old := sorted(filter(cell.has, outdated(cell.jobs[0].record))):
        yield f"An earlier release measured {', '.join(old)} by a definition since corrected. Run the jobs again."
    yield from health_of(cell.rows)
    if len(llc) and seeds == 1 and llc.dof.max() < 3:
        yield "There are too few chains for tight intervals."
    if (cell.rows.health == "selected_on_test").any():
        yield "The test figures are biased, since the forget set was chosen by its influence on them."
    if cell.has("majority_share") and (share := cell.select("majority_share").value.mean()) > 0.9:
        yield f"One class makes up {share:.0%} of the forget set, which alone may explain the effect."
    if cell.has("influence_residual") and (residual := cell.select("influence_residual").value.max()) > 0.05:
        yield f"The influence scores are approximate (residual {residual:.2f})."
    if (auc := cell.end("mia_loss", "retrain", "forget")).known and abs(auc.value - 0.5) > max(0.1, auc.half):
        yield f"Even the retrained model's AUC is {auc.value:.2f}, so the held-out rows are unlike the forget rows."
    if cell.settings["model.pretrained"] and cell.has("gap") and (cell.rows.phase == "base").any():
        yield "The published base may have seen the forget rows."


def _course(cell: Cell, split: str, metric: str | None = None, name: str | None = None) -> str:
    metric = metric or cell.measure
    values = (cell.end(metric, phase, split).value for phase in ("finetune", "unlearn", "retrain"))
    form = "{:.1%}".format if metric == "accuracy" else "{:.2f}".format if name else number
    before, after, aim = (form(value) if math.isfinite(value) else None for value in values)
    return f"{name or metric} went from {before} to {after}" + (f" (retrained: {aim})" if aim else "")


def _error(a: Stat, b: Stat) -> float:
    return math.hypot(*(0 if math.isnan(stat.stderr) else stat.stderr for stat in (a, b)))


def _epochs(least: float, most: float) -> str:
    return f"{least:.0f} to {most:.0f} epochs" if least < most else f"{most:.0f} epoch{'' if most == 1 else 's'}"
