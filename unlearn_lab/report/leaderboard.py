"""The leaderboard: the methods ranked by distance from retraining, with the verdict, benchmark scores and cost."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from unlearn_lab.config.additions import added
from unlearn_lab.report.answers import GROUPS, Answer
from unlearn_lab.report.cells import Cell, all_but, grouped, seed_of
from unlearn_lab.report.labels import names
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import Table, mark_best
from unlearn_lab.results.load import StoredJob
from unlearn_lab.results.rows import read_rows
from unlearn_lab.store.files import read_json
from unlearn_lab.verdict.distance import Models
from unlearn_lab.verdict.sentences import Verdict

TUNING = "tuning"  # the folder, beside a sweep's jobs, in which `tune` keeps its trials
AIMS = {"forget_quality": 1, "model_utility": 1, "privleak": 0}  # any other score should be the retrained model's
_SAMPLES = 200


@dataclass(frozen=True)
class Standing:
    """A cell's distance from retraining: a score for each seed, and the seeds' mean in each bootstrap sample."""

    scores: np.ndarray
    samples: np.ndarray = field(default_factory=lambda: np.zeros(_SAMPLES))

    @cached_property
    def stat(self) -> Stat:
        if not np.isfinite(self.scores).all():
            return Stat(doubt="diverged")
        alone = Stat(float(self.scores[0]), float(self.samples.std()))
        return replace(Stat.over_seeds(self.scores, None) if len(self.scores) > 1 else alone, limits=(0, math.inf))

    def rank_among(self, ranked: Sequence["Standing"], place: int = 1) -> str:
        """Return its rank from `place` on, or all the ranks that it cannot be told from, as in "tied 1 to 3, 7"."""
        runs = []
        for differs, run in itertools.groupby(ranked, self.differs_from):
            first, place = place, place + len([*run])
            if not differs:
                runs.append(str(first) if first == place - 1 else f"{first} to {place - 1}")
        places = ", ".join(runs)
        return places if places.isdigit() else f"tied {places}"

    def differs_from(self, other: "Standing") -> bool:
        """Tell whether two scores differ, by Welch's test at 5%. The variances from rows and from seeds add."""
        if not (self.stat.known and other.stat.known):
            return self.stat.known != other.stat.known
        seeds = [(own.var(ddof=1) / len(own), len(own) - 1) for own in (self.scores, other.scores) if len(own) > 1]
        variance = (self.samples - other.samples).var() + sum(part for part, _ in seeds)
        dof = variance**2 / max(sum(part**2 / count for part, count in seeds), 1e-300)
        return bool(
            abs(self.scores.mean() - other.scores.mean()) > stdtrit(min(max(dof, 1), 1e6), 0.975) * variance**0.5
        )


class Entry(NamedTuple):
    """One method's line. `scores` has the value of each column with the one to aim at, and `more` the last columns."""

    answer: Answer
    standing: Standing | None
    scores: Mapping[str, tuple[Stat, float]]
    more: dict[str, Any]


def leaderboard(cells: Sequence[Cell], verdicts: Mapping[StoredJob, Verdict]) -> Iterator[Table]:
    """Rank cells that differ only in their methods. A single cell gets a table only if it has `leaderboard` set."""
    asked = cells[0].jobs[0].record["settings"].get("leaderboard")
    if len(cells) < 2 and not asked:
        return
    files = {file for cell in cells for job in cell.jobs for file in (job.folder.parent / TUNING).glob("*.json")}
    searches = [*map(read_json, files)]
    tuned, superseded = bool(searches), {name for search in searches for name in search.get("superseded", ())}
    chosen = {name: " ".join(search["overrides"]) for search in searches for name in search.get("winners", ())}
    # Join the seeds that diverged with those that finished, so that a method is not ranked by its good seeds alone.
    together = grouped((c for c in cells if {job.folder.name for job in c.jobs} - superseded), all_but("status"))
    cells = [cell for alike in together for cell in _merged(alike)]
    entries = [
        Entry(
            Answer(label, {seed_of(job): verdicts[job] for job in cell.jobs}),
            _standing(cell, tuned),
            {column: (found, aim) for column, found, aim in _columns(cell, asked)} | {"cost": (cost_of(cell), 0)},
            {"seeds": len(cell.jobs), "tuned": chosen.get(cell.jobs[0].folder.name)},
        )
        for cell, label in names(cells).items()
    ]
    caption = "The cost is the method's training time divided by that of one retraining."
    if not all(job.record["settings"]["retrain"]["repeats"] for cell in cells for job in cell.jobs):
        caption += (
            " There is no retrained model, so the cost is relative to fine-tuning, and the distance is from the "
            "original's losses on the unseen rows. Those must be like the forget rows, which TOFU's are not."
        )
    caption += " The distance uses the half of the rows that tuning did not see, and the other columns use all." * tuned
    yield ranking(entries, caption)


def ranking(entries: Sequence[Entry], caption: str) -> Table:
    """Rank the methods by their worst verdict, and those with the same kind of verdict by their distance."""
    rows: list[dict[str, Any]] = []
    for group in sorted({GROUPS[entry.answer.worst.word] for entry in entries}):
        own = [entry for entry in entries if GROUPS[entry.answer.worst.word] == group]
        own.sort(key=lambda entry: entry.standing.scores.mean() if entry.standing else math.inf)
        ranked, place = [entry.standing for entry in own if entry.standing], len(rows) + 1
        for answer, standing, scores, more in own:
            row: dict[str, Any] = {"rank": None, "method": answer.label, "distance": None, "verdict": answer.words}
            row |= {"rank": standing.rank_among(ranked, place), "distance": standing.stat} if standing else {}
            rows.append(row | {column: stat for column, (stat, _) in scores.items()} | more)
    mark_best(rows, "distance", lambda row: row is not rows[0])
    for column, aim in {column: aim for entry in entries for column, (_, aim) in entry.scores.items()}.items():
        mark_best((row for row in rows if "damaged" not in row["verdict"]), column, partial(_miss, column, aim))
    caption = (
        "Methods that left no trace come first, then those that are undecided, that failed to forget, and that damaged "
        "the model. Each group is ordered by the distance from retraining, which is 1 for the original and near 0 for "
        "a retrained model, and to which damage adds. A tied method cannot be told from those at the places given. "
        "Bold marks the winner's distance, and in each other column the best value of an undamaged model, where the "
        f"aim is the retrained model's score. {caption}"
    )
    return Table("leaderboard", "Methods, best first", caption.strip(), rows)


def _miss(column: str, aim: float, row: dict[str, Any]) -> float:
    return abs(row[column].value - aim)


def models_of(job: StoredJob, tuned: bool) -> Models | None:
    rows = read_rows(job.folder)
    return None if rows is None else Models.of(rows, 1 if tuned and "half" in rows else None)


def _merged(alike: Sequence[Cell]) -> Sequence[Cell]:
    """Join cells that differ only in how their jobs ended, and leave apart one that would count a seed twice."""
    merged: list[list[StoredJob]] = []
    for cell in alike:
        seeds = {*map(seed_of, cell.jobs)}
        if others := next((jobs for jobs in merged if seeds.isdisjoint(map(seed_of, jobs))), None):
            others += cell.jobs
        else:
            merged.append([*cell.jobs])
    return [Cell(alike[0].settings | {"status": "finished"}, jobs) for jobs in merged]


def _diverged(cell: Cell) -> bool:
    return bool(len(cell.select("loss", phase="unlearn", health="diverged")))


def _standing(cell: Cell, tuned: bool) -> Standing | None:
    if _diverged(cell):
        return Standing(np.array([math.inf]))
    each = [models for job in cell.jobs if (models := models_of(job, tuned))]
    if len(each) < len(cell.jobs):
        return None
    return standing_of(each, cell.settings.get("verdict.damage", added()["verdict.damage"]))


def standing_of(each: Sequence[Models], damage: float) -> Standing:
    """Compute the standing from each seed's losses."""
    samples = np.mean([models.resampled(_SAMPLES).distance(damage).score for models in each], 0)
    return Standing(np.array([models.distance(damage).score for models in each]), samples)


def _columns(cell: Cell, asked: Sequence[str] | None) -> Iterator[tuple[str, Stat, float]]:
    usual = [f"{cell.measure}/forget", f"{cell.measure}/{cell.kept}", "mia_loss/forget"]
    abilities = [
        f"{m}/{split}" for m in ("choice_accuracy", "task_accuracy") for split in cell.select(m).split.unique()
    ]
    for column in (*abilities, *(asked or usual)):
        metric, _, split = column.partition("/")
        if cell.has(metric):
            found = Stat(doubt="diverged") if _diverged(cell) else cell.end(metric, "unlearn", split or None)
            yield column.replace("/", ", "), found, AIMS.get(metric, cell.end(metric, "retrain", split or None).value)


def cost_of(cell: Cell) -> Stat:
    """Divide the training time of unlearning and its helper models by that of a retraining, or else of fine-tuning."""
    shares = []
    for job in cell.jobs:
        seconds = job.record.get("seconds", {})
        whole = [value for label, value in seconds.items() if label.startswith("retrain")] or [seconds.get("finetune")]
        own = [value for label, value in seconds.items() if not label.startswith(("finetune", "retrain", "relearn"))]
        if not (own and all(whole) and None not in own):
            return Stat()
        shares.append(sum(own) / np.mean(whole))
    return replace(Stat.over_seeds(np.array(shares), None), limits=(0, math.inf))
