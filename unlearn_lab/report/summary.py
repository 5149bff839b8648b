"""The short table that is printed at the end of a sweep."""

import math

import pandas as pd

from unlearn_lab.report.cells import shown_health
from unlearn_lab.report.health import health_of
from unlearn_lab.report.labels import describe, telling
from unlearn_lab.report.table_formats import MARKS, shown
from unlearn_lab.results.table import AXES, at_phase_end

_COMPARED = ("finetune", "unlearn")


def summarise(results: pd.DataFrame) -> tuple[dict[str, list[str]], list[str]]:
    """Return the table's columns, with a row for each job, and the notes that go under it."""
    jobs = [rows.assign(last=at_phase_end, health=shown_health) for _, rows in results.groupby("job", sort=False)]
    columns = {
        name: [shown(rows[name].dropna().iloc[0]) if rows[name].notna().any() else "-" for rows in jobs]
        for name in _telling(results)
    }
    relearned = bool((results.phase == "relearn").any())
    cells = [_cells(rows, relearned) for rows in jobs]
    for header in dict.fromkeys(header for row in cells for header in row):
        columns[header] = [row.get(header, "-") for row in cells]
    if (results.status != "finished").any():
        columns["status"] = [rows.status.iloc[0] for rows in jobs]
    return columns, _notes(results)


def labels_of(results: pd.DataFrame) -> dict[str, str]:
    """Give each job a short name, such as `rmu, seed=1`."""
    keys, jobs = _telling(results), results.drop_duplicates("job")
    return {
        row["job"]: describe({key: row[key] for key in keys if pd.notna(row[key])}, keys)
        for row in jobs.to_dict("records")
    }


def _telling(results: pd.DataFrame) -> list[str]:
    """Choose the columns that label the jobs: the method, and the other settings that tell them apart."""
    jobs = results.drop_duplicates("job")
    settings = [*AXES, *jobs.columns[jobs.columns.get_loc("status") + 1 :]]
    return telling(jobs[settings].to_dict("records"), ["method"])


def _cells(rows: pd.DataFrame, relearned: bool) -> dict[str, str]:
    def ends(metric: str, split: str, *phases: str, layer: str | None = None) -> str:
        return " → ".join(_number(_last(rows, metric, phase, split, layer)) for phase in phases or _COMPARED)

    metric = "accuracy" if {"accuracy", "f1"} <= set(rows.metric) else "loss"
    kept = "test" if metric == "accuracy" and (rows.split == "test").any() else "retain"
    cells = {f"forget {metric},\nbefore → after": ends(metric, "forget")}
    if (rows.phase == "retrain").any():
        cells["if\nretrained"] = ends(metric, "forget", "retrain")
    if relearned:
        cells["once\nrelearned"] = ends(metric, "forget", "relearn")
    cells[f"{kept} {metric},\nbefore → after"] = ends(metric, kept)
    if (rows.metric == "majority_share").any():
        cells["largest\nclass"] = f"{rows.value[rows.metric == 'majority_share'].item():.0%}"
    if (anchored := rows.metric == "llc_anchored").any():
        split, whole = rows.split[anchored].min(), "head" if (rows.layer[anchored] == "head").any() else "all"
        cells[f"anchored LLC,\n{split} rows"] = ends("llc_anchored", split, layer=whole)
    elif (rows.metric == "llc").any():
        whole = rows.layer[rows.metric == "llc"].iloc[-1]
        split = rows.split[rows.metric == "llc"].min()
        cells[f"{split} LLC,\nbefore → after"] = ends("llc", split, layer=whole)
    return cells


def _last(
    rows: pd.DataFrame, metric: str, phase: str, split: str | None = None, layer: str | None = None
) -> pd.DataFrame:
    """Select the metric's rows at the end of the phase. There may be none if the phase diverged."""
    rows = rows[(rows.metric == metric) & (rows.phase == phase) & rows["last"]]
    for column, wanted in (("split", split), ("layer", layer)):
        rows = rows if wanted is None else rows[rows[column] == wanted]
    return rows


def _number(rows: pd.DataFrame) -> str:
    if (rows.health == "diverged").any():
        return "diverged"
    value = rows.value.mean()
    if math.isnan(value):
        return "-"
    plain = 0.1 <= abs(value) < 10 or (rows.metric == "accuracy").all()
    text = f"{value:.2f}" if plain else f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    return text + "".join(MARKS.get(health, "").strip() for health in rows.health.dropna().unique())


def _notes(results: pd.DataFrame) -> list[str]:
    notes = ["Before and after are the original and the unlearned model."]
    for pretrained, kind in ((True, "Published base weights"), (False, "Base pretrained on the spot")):
        if models := list(
            results.model[(results["model.pretrained"] == pretrained) & (results.phase == "base")].unique()
        ):
            notes.append(f"{kind}: {', '.join(models)}.")
    if (results.metric == "majority_share").any():
        notes.append("Largest class: its share of the forget set.")
    if (results.health == "selected_on_test").any():
        notes.append("t: biased, since the forget set was chosen by its influence on the test rows.")
    if results.metric.isin(["llc", "llc_anchored"]).any():
        notes.append("LLC is the Local Learning Coefficient of the whole model.")
    return notes + health_of(results)
