"""Grouping jobs into cells, whose jobs may be averaged, and cells into groups that may be compared."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab.report.stat import Stat, by_job
from unlearn_lab.results.load import StoredJob
from unlearn_lab.results.record import ENDED, flat_settings
from unlearn_lab.results.revisions import outdated
from unlearn_lab.results.table import ANCHORED, PHASES, at_phase_end
from unlearn_lab.store.files import digest

# The settings, and groups of settings, that may differ within one comparison, since they are tuned with the method.
OF_THE_METHOD = ("method", "unlearn", "relearn", "recovery", "metrics", "verdict", "audit", "model.rmu_layer", "status")
# The range in which a metric can lie, by a pattern for its name. An interval is cut to it.
_LIMITS = {
    (0.0, 1.0): r"accuracy|f1|mia_(loss|zlib|min_k(_plus_plus)?|reference)|answer_probability|truth_score|rouge_l"
    r"|exact_memorization|extraction_strength|forget_quality|majority_share|model_utility|(tofu|muse)_.+"
    r"|(choice|task)_accuracy",
    (-100.0, math.inf): "privleak",
    (-1.0, 1.0): "rho(_anchored)?",
    (0.0, math.inf): r"loss(_\dbit)?|truth_ratio|js_divergence|(llc_)?gap(_do_nothing|_floor)?|sigma|epochs_to_recover"
    r"|(llc|sigma)_anchored|anchored_entropy",
}


def shown_health(rows: pd.DataFrame) -> pd.Series:
    """Return the rows' health, with `unconverged` renamed to `unsettled` for the anchored estimates.

    That makes them a doubt, which is marked. The paper's estimates of the Local Learning Coefficient (LLC) are nearly
    all unconverged, so the report says that once and does not mark each.
    """
    return rows.health.mask(
        (rows.health == "unconverged") & rows.metric.str.contains(f"{ANCHORED}|llc_slope|llc_quadratic"), "unsettled"
    )


@dataclass(frozen=True, eq=False)
class Cell:
    """A group of jobs that have the same status and differ only in their seeds, so that they may be averaged."""

    settings: dict[str, Any]
    jobs: list[StoredJob]

    @property
    def method(self) -> str:
        return self.settings["method"]

    @cached_property
    def rows(self) -> pd.DataFrame:
        rows = pd.concat([job.rows.assign(job=job.name, last=at_phase_end) for job in self.jobs], ignore_index=True)
        return rows.assign(health=shown_health)

    @cached_property
    def partial_metrics(self) -> list[str]:
        """List the metrics that some seeds lack or have by another definition. They are left out of all means."""
        each = [{(metric, bool(outdated(job.record, [metric]))) for metric in job.metrics} for job in self.jobs]
        return sorted({metric for metric, _ in set().union(*each) - set.intersection(*each)}) if each else []

    def has(self, metric: str) -> bool:
        return metric in self._by_metric

    def select(self, metric: str, **wanted: Any) -> pd.DataFrame:
        """Return the metric's rows whose columns have the `wanted` values. `None` matches an empty value."""
        return self.rows.take(self._places(metric, **wanted))

    def stat(self, metric: str, **wanted: Any) -> Stat:
        limits = next((ends for ends, pattern in _LIMITS.items() if re.fullmatch(pattern, metric)), Stat.limits)
        return replace(Stat.of(self._at(self._places(metric, **wanted))), limits=limits)

    def end(self, metric: str, phase: str, split: str | None = None, **wanted: Any) -> Stat:
        """Return the metric at the end of a phase. If the phase diverged, no earlier epoch stands in for its end."""
        found = self.stat(metric, phase=phase, split=split, last=True, **wanted)
        lost = not found.known and len(self._places("loss", phase=phase, health="diverged"))
        return Stat(doubt="diverged") if lost else found

    def difference(self, metric: str, split: str, phase: str, other: str) -> Stat:
        """Subtract the metric at the end of `other` from that at the end of `phase`, paired by seed.

        With a single job, the difference has no standard error.
        """
        ends = [self.end(metric, name, split) for name in (phase, other)]
        if not all(end.known for end in ends):
            return Stat()
        a, b = (by_job(self._at(self._places(metric, phase=name, split=split, last=True))) for name in (phase, other))
        return Stat.over_seeds(a - b, ends[0].doubt or ends[1].doubt)

    def curve(self, metric: str, split: str, layer: str | None = None) -> dict[tuple[str, int], Stat]:
        """Return the metric by (phase, epoch). Seeds that stop at different epochs all end at the latest of them."""
        points = {}
        for phase in PHASES:
            places = self._places(metric, phase=phase, split=split, layer=layer, against=None)
            epochs = self._columns["epoch"][places]
            epochs = np.where(self._columns["last"][places], epochs.max(initial=0), epochs)
            for epoch in np.unique(epochs).tolist():
                if len(found := places[epochs == epoch]) == len(self.jobs):
                    points[phase, epoch] = Stat.of(self._at(found))
        return points

    # A report asks for tens of thousands of values, and pandas takes a millisecond for each, so NumPy finds them.
    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        plain = self.rows.select_dtypes(["float64", bool]).columns
        return {
            name: column.to_numpy() if name in (*plain, "epoch") else column.to_numpy(object, na_value=None)
            for name, column in self.rows.items()
        }

    @cached_property
    def _by_metric(self) -> dict[str, np.ndarray]:
        places = self.rows.groupby("metric").indices
        return {metric: places[metric] for metric in places if metric not in self.partial_metrics}

    def _places(self, metric: str, **wanted: Any) -> np.ndarray:
        places = self._by_metric.get(metric, np.arange(0))
        for column, value in wanted.items():
            places = places[self._columns[column][places] == value]
        return places

    def _at(self, places: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self._columns[name][places] for name in ("job", "value", "stderr", "dof", "health")}

    @cached_property
    def blocks(self) -> list[str]:
        return sorted({layer for layer in self._of_llcs("layer") if layer.isdigit()}, key=int)

    @property
    def sampled(self) -> list[str]:
        """List the splits on which LLCs were estimated."""
        return sorted(self._of_llcs("split"))

    def _of_llcs(self, column: str) -> set[str]:
        return {*self._columns[column][self._places("llc")], *self._columns[column][self._places("llc_anchored")]}

    @property
    def whole(self) -> str:
        """Return the value of the `layer` column that stands for the whole model."""
        return "head" if self.settings["model.frozen"] else "all"

    @property
    def scores(self) -> tuple[str, ...]:
        """Return the metrics by which this kind of model is shown, with the main one first."""
        return ("accuracy", "f1") if self.settings["model.kind"] == "classifier" else ("loss",)

    @property
    def measure(self) -> str:
        return self.scores[0]

    @property
    def kept(self) -> str:
        """Return the split on which the cost of unlearning is shown: a classifier's test rows, or else retain."""
        return "test" if self.measure == "accuracy" and len(self.select("accuracy", split="test")) else "retain"


def seed_of(job: StoredJob) -> int | str:
    """Return the job's seed, such as 0, or `0/2` for the unlearning seed 2 on the original of seed 0."""
    seed, own = job.record["settings"]["seed"], job.record["settings"]["unlearn"].get("seed")
    return seed if own in (None, seed) else f"{seed}/{own}"


def cells_of(jobs: Iterable[StoredJob], statuses: Sequence[str] = ENDED) -> list[Cell]:
    alike: dict[str, list[Cell]] = {}
    for job in (job for job in jobs if job.record["status"] in statuses):
        settings, seed = _settings(job), seed_of(job)
        twins = alike.setdefault(digest(settings), [])
        lacking = (cell for cell in twins if all(seed_of(other) != seed for other in cell.jobs))
        if (cell := next(lacking, None)) is None:
            twins.append(cell := Cell(settings, []))
        cell.jobs.append(job)
    cells = [cell for twins in alike.values() for cell in twins]
    return sorted(cells, key=lambda cell: [_order(cell.settings.get(key)) for key in _SORTED])


_SORTED = ("data", "model.shape.width", "model", "forget", "forget.fraction", "forget.count", "method", "method.layer")


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value or ""))


def _settings(job: StoredJob) -> dict[str, Any]:
    """Return what jobs must have in common to share a cell: their settings, apart from the seeds.

    It adds what equal settings can hide, such as the status, the code, the inputs' content, the device and n_beta.
    """
    settings, provenance = flat_settings(job.record, additions=False), job.record["provenance"]
    used = job.rows.n_beta[job.rows.metric == "llc"]
    lost = job.rows.phase[(job.rows.metric == "loss") & (job.rows.health == "diverged")]
    del settings["seed"]
    settings.pop("unlearn.seed", None)
    if not any(override.startswith("llc.seed=") for override in job.record["overrides"]):  # it follows `seed`
        del settings["llc.seed"]
    if settings["forget.kind"] in ("corpus", "random", "ids"):  # these rank no rows, so the tail is unused
        del settings["forget.tail"]
    return {key: value for key, value in settings.items() if not key.startswith(("calibration.", "llc.memory_gb"))} | {
        "status": f"diverged in {lost.iloc[0]}" if len(lost) else job.record["status"],
        "method.code": provenance["code"]["method"][:8],
        "code.content": provenance["code"]["rest"][:8],
        "code.corrections": ", ".join(provenance.get("corrections", ())) or None,
        "trainer.precision": provenance["precision"],
        "model.content": digest([provenance["base"], provenance["published"]])[:8],
        "data.content": digest(provenance["data"])[:8],
        "evaluation.content": (provenance.get("questions") or "")[:8] or None,
        "data.holdout_used": provenance.get("holdout"),
        "forget.content": provenance["requested"][:8],
        "trainer.device": provenance["device"],
        "llc.n_beta_used": ", ".join(f"{own:.6g}" for own in sorted({*used}))
        if settings["llc.n_beta"] == "by_size"
        else None,
    }


def grouped(cells: Iterable[Cell], bound: Callable[[str], bool]) -> list[list[Cell]]:
    """Group the cells that agree in every setting whose key `bound` accepts."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        fixed = {key: value for key, value in cell.settings.items() if bound(key) and value is not None}
        groups.setdefault(digest(fixed), []).append(cell)
    return list(groups.values())


def all_but(*free: str) -> Callable[[str], bool]:
    return lambda key: key not in free and key.partition(".")[0] not in free


def only(*groups: str) -> Callable[[str], bool]:
    return lambda key: key.partition(".")[0] in groups
