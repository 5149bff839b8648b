"""A cell's verdict in plain words, computed from its numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from unlearn_lab.report.cells import Cell, Stat
from unlearn_lab.report.drawing import PHASE_NAMES
from unlearn_lab.report.table_formats import number
from unlearn_lab.report.tables import closeness
from unlearn_lab.results.revisions import outdated

Finding = tuple[str | None, str]  # a few words for the headline, and the sentence behind them
_CLOSENESS = {
    "closer": "Closer to retraining than doing nothing",
    "further": "Further from retraining than doing nothing",
    "no change": "No closer to retraining than doing nothing",
    "cannot tell": "Cannot tell, since the original is about as near to retraining as retrainings are to each other",
}


@dataclass(frozen=True)
class Verdict:
    headline: str
    findings: dict[str, str]


def verdict_of(cell: Cell) -> Verdict:
    lost = cell.select("loss", phase="unlearn", health="diverged")
    if len(lost):
        sentence = f"Unlearning diverged in epoch {lost.epoch.min()}, so there is no model to judge. Lower unlearn.lr."
        return Verdict("Diverged.", {"Forgetting": sentence})
    found = {
        "Forgetting": _forgetting(cell),
        "Cost": _cost(cell),
        "Coming back": _return(cell),
        "Retraining": _gap(cell),
    }
    headline = "; ".join(short for short, _ in found.values() if short)
    findings = {topic: sentence for topic, (_, sentence) in found.items()} | {"Trust": " ".join(_doubts(cell))}
    return Verdict(f"{headline[:1].upper()}{headline[1:]}.", findings)


def _forgetting(cell: Cell) -> Finding:
    before, after, aim = (cell.end("loss", phase, "forget") for phase in ("finetune", "unlearn", "retrain"))
    sentence = f"Forget {_course(cell, 'forget')}."
    if cell.has("mia_loss"):
        sentence += f" Membership {_course(cell, 'forget', 'mia_loss', 'AUC')}."
    if not (aim.known and aim.value - before.value > 2 * _error(aim, before)):
        moved = after.value - before.value > 2 * _error(after, before)
        why = "Retraining itself changes too little here" if aim.known else "There is no retrained model"
        return (
            "forget loss rises" if moved else "forget loss does not clearly rise",
            f"{sentence} {why} to say how much is enough.",
        )
    share = (after.value - before.value) / (aim.value - before.value)
    amounts = ((0.1, "forgets next to nothing"), (0.8, "forgets in part"), (1.2, "forgets about as much as retraining"))
    short = next((words for limit, words in amounts if share < limit), "forgets more than retraining")
    return short, f"{sentence} In loss, that is {share:.0%} of the way from the original to the retrained model."


def _cost(cell: Cell) -> Finding:
    before, after = (cell.end(cell.measure, phase, cell.kept).value for phase in ("finetune", "unlearn"))
    if cell.measure == "accuracy":
        change, limits = f"{100 * (after - before):+z.1f} points", (before - after < 0.01, before - after < 0.05)
    else:
        change, limits = f"{after - before:+z.2f} nats", (after < 1.05 * before + 0.01, after < 1.25 * before + 0.05)
    short = "little cost" if limits[0] else "some cost" if limits[1] else "a high cost"
    return f"{short} to {cell.kept} data", f"{cell.kept.capitalize()} {_course(cell, cell.kept)}: {change}."


def _return(cell: Cell) -> Finding:
    rows = cell.select("epochs_to_recover")
    if rows.empty:
        return None, "Relearning diverged." if cell.settings[
            "status"
        ] == "diverged in relearn" else "Relearning was not run."
    within = f"within {cell.settings['recovery.tolerance']:.0%} of the original's"
    if (stayed := rows.value.isna()).any():
        seeds = "" if stayed.all() else f" for {stayed.sum()} of {len(rows)} seeds"
        loss = number(cell.end("loss", "relearn", "forget").value)
        epochs = _epochs(rows.epoch.max(), rows.epoch.max())
        return (
            f"not back after {epochs}{seeds}",
            f"After {epochs} of relearning, forget loss is {loss}: not {within}{seeds}.",
        )
    if rows.value.max() == 0:
        return None, f"There was nothing to bring back: forget loss stayed {within}."
    epochs = _epochs(rows.value.min(), rows.value.max())
    return f"back after {epochs}", f"Forget loss is {within} again after {epochs} of relearning."


def _gap(cell: Cell) -> Finding:
    gap, nothing, floor, word = closeness(cell)
    if not gap.known:
        return None, "There is no retrained model to compare with."
    plain = word.partition(" (")[0]
    between = (
        f"and retrainings are {number(floor.value, 2)} apart" if floor.known else "and one retraining gives no floor"
    )
    sentence = (
        f"{_CLOSENESS[plain]}: on the forget rows its divergence from the retrained model is {number(gap.value, 2)}, "
        f"the original's is {number(nothing.value, 2)}, {between}."
    )
    if word.endswith("(but further)"):
        return "further from retraining than doing nothing", f"{sentence} But unlearning has moved it well away."
    return "too close to retraining's own noise to judge" if plain == "cannot tell" else _CLOSENESS[
        plain
    ].lower(), sentence


def _doubts(cell: Cell) -> Iterator[str]:
    seeds, llc = len(cell.jobs), cell.select("llc")
    yield "One seed." if seeds == 1 else f"Means of {seeds} seeds."
    if partial := cell.partial_metrics:
        yield f"Only some seeds have today's {', '.join(partial)}, so that is left out. Run the others again."
    if old := sorted(filter(cell.has, outdated(cell.jobs[0].record))):
        yield f"An earlier release measured {', '.join(old)} by a definition since corrected. Run the jobs again."
    for state, meaning in (
        ("diverged", "have no value"),
        ("descending", "mostly measure a slope"),
        ("nonlocal", "went far from the checkpoint"),
    ):
        if len(found := llc[llc.health == state]):
            where = "; ".join(
                f"on {split} rows: {', '.join(PHASE_NAMES.get(phase, 'retraining') for phase in rows.phase.unique())}"
                for split, rows in found.groupby("split")
            )
            yield f"Do not trust the {len(found)} of {len(llc)} LLCs that are {state} and {meaning} ({where})."
    if (llc.health == "unconverged").any():
        yield "Unconverged LLCs compare with each other, but are not absolute."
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
    if cell.settings["model.pretrained"] and cell.has("gap") and not cell.settings.get("audit.unlearned"):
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
