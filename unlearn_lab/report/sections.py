"""Which figures and tables a set of jobs gets, and in which of the page's chapters."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from unlearn_lab.report import curves, layers, predictors, retraining, signatures, tables
from unlearn_lab.report.cells import OF_THE_METHOD, Cell, all_but, grouped, only
from unlearn_lab.report.drawing import Palette, Plot
from unlearn_lab.report.error_rates import error_rates
from unlearn_lab.report.labels import names, titles
from unlearn_lab.report.leaderboard import leaderboard
from unlearn_lab.report.price import price
from unlearn_lab.report.recovery import recovery
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results.load import StoredJob
from unlearn_lab.results.table import ANCHORED
from unlearn_lab.verdict.sentences import Verdict

Draw = Callable[[Sequence[Cell], Palette], Iterable[Plot]]
Verdicts = Mapping[StoredJob, Verdict]
_SAMPLE_ROWS, _SAMPLE_SETS = 5, 12


@dataclass(frozen=True)
class Section:
    """Some tables, and the figures that `draws` make of the `cells`. `chapter` is a part of page.html."""

    chapter: str
    title: str
    tables: Sequence[Table] = ()
    draws: Sequence[Draw] = ()
    cells: Sequence[Cell] = ()
    note: str = ""


def sections_of(jobs: Sequence[StoredJob], cells: Sequence[Cell], verdicts: Verdicts) -> Iterator[Section]:
    for title, alike in _comparisons(cells):
        yield Section("ranking", title, [*leaderboard(alike, verdicts)], [partial(price, verdicts=verdicts)], alike)
    yield from _measurements(cells)
    yield Section("measurements", "Error rates", [*error_rates(verdicts)])
    yield from _geometry(cells)
    yield Section("jobs", "", [*_job_tables(jobs, cells, verdicts)])


def leaderboards(cells: Sequence[Cell], verdicts: Verdicts) -> Iterator[Table]:
    return (table for _, alike in _comparisons(cells) for table in leaderboard(alike, verdicts))


def _measurements(cells: Sequence[Cell]) -> Iterator[Section]:
    section, charted = partial(Section, "measurements"), set[Cell]()
    for title, alike in _comparisons([cell for cell in cells if cell.has("forget_rows")], "forget", "influence", "llc"):
        yield section(f"Forget sets: {title}", (), [retraining.by_size, retraining.influence], alike)
        charted |= set(alike) if len(grouped(alike, only("forget"))) > 4 else set()
    for title, alike in _comparisons(cells):
        # Without this condition, a large grid of forget sets would get a page of figures for each set.
        if alike[0].sampled or alike[0] not in charted:
            yield section(f"Curves: {title}", (), [curves.loss, recovery, retraining.trade_off], alike)
    yield section("What the models do", [*tables.behaviour(cells)])
    groups = grouped(cells, bound := all_but(*(key for key in OF_THE_METHOD if key != "relearn")))
    for title, alike in zip(titles(groups, bound, ("model", "data")), groups, strict=True):
        yield section(f"Recovery: {title}", [*predictors.prediction(alike)])


def _geometry(cells: Sequence[Cell]) -> Iterator[Section]:
    section, by_layer = partial(Section, "geometry"), (curves.whole_llc, layers.by_epoch, layers.fingerprint)
    for title, alike in _comparisons([cell for cell in cells if cell.has("llc_anchored")]):
        draws: list[Any] = [layers.profiles, layers.scales, *(partial(draw, kind=layers.OURS) for draw in by_layer)]
        found = [*signatures.anchored(alike), *signatures.of_profiles(alike, ANCHORED)]
        yield section(f"The anchored LLC: {title}", found, draws, alike)
    sampled = [cell for cell in cells if cell.has("llc")]
    for title, alike in _comparisons(sampled):
        yield section(f"The paper's LLC: {title}", (), [*by_layer, curves.traces, layers.descent], alike)
    for title, alike in _comparisons(sampled, "model", "pretrain", "finetune", "data.content"):
        if len(grouped(alike, only("model"))) > 1:
            yield section(f"Scaling: {title}", (), [curves.scaling], alike)
    budgets = grouped(sampled, only("llc"))
    note = "LLCs from unequal sampling budgets do not compare, so each budget has tables and figures of its own."
    for title, alike in zip(titles(budgets, only("llc"), ()), budgets, strict=True):
        found = [*signatures.of_the_paper(alike), *predictors.detection(alike)]
        yield section(f"The paper's signatures: {title}".removesuffix(": "), found, note=note * (len(budgets) > 1))
    yield section("Detected edits", [*predictors.detection([cell for cell in cells if cell not in sampled])])


def _comparisons(cells: Sequence[Cell], *free: str) -> Iterator[tuple[str, list[Cell]]]:
    """Group the cells that differ only in their methods and in the `free` settings, and give each group a title."""
    bound = all_but(*OF_THE_METHOD, *free)
    groups = grouped(cells, bound)
    return zip(titles(groups, bound, ("model", "data")), groups, strict=True)


def _job_tables(jobs: Sequence[StoredJob], cells: Sequence[Cell], verdicts: Verdicts) -> Iterator[Table]:
    rows = [{"job": job.name, "status": job.record["status"], "cause": job.record.get("error")} for job in jobs]
    rows = [
        row | ({"verdict": v.word, "because": v.because} if (v := verdicts.get(job)) else {})
        for job, row in zip(jobs, rows, strict=True)
    ]
    yield Table("jobs", "All jobs", "A failed or unfinished job has at most its verdict here.", rows)
    sets = [alike[0] for alike in grouped((c for c in cells if c.has("forget_rows")), only("model", "data", "forget"))]
    labels, samples = names(sets, ("forget",)), []
    for cell in sets[:_SAMPLE_SETS]:
        if (path := cell.jobs[0].folder / "forget_set.jsonl").exists():
            with path.open(encoding="utf-8") as file:
                for row in map(json.loads, itertools.islice(file, _SAMPLE_ROWS)):
                    samples.append({"set": labels[cell], "row": row["row"]})
                    if "text" in row and cell.jobs[0].record["settings"]["show_text"]:
                        text = row["text"][:300] + "..." * (len(row["text"]) > 300)
                        samples[-1] |= {"label": row.get("label"), "text": text}
    if samples:
        yield Table(
            "forget_rows",
            "Forget rows",
            "The first rows of some forget sets, by their numbers from 0. Each job's folder lists all of its own.",
            samples,
        )
