"""Which jobs may be averaged, and which may be drawn as one comparison."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from unlearn_lab.results.load import StoredJob
from unlearn_lab.results.record import ENDED, flat_settings
from unlearn_lab.results.revisions import outdated
from unlearn_lab.results.table import ANCHORED, PHASES, at_phase_end
from unlearn_lab.store.files import digest

# A setting is freed by its own name or by its group's. These are tuned with the method, and so differ between methods.
OF_THE_METHOD = ("method", "unlearn", "relearn", "recovery", "metrics", "verdict", "audit", "model.rmu_layer", "status")
DOUBTS = (
    "diverged",
    "descending",
    "nonlocal",
    "unsettled",
    "undefined",
    "not_reached",
    "selected_on_test",
)  # worst first
_FIRST = ("method", "model", "data", "forget", "forget.fraction", "forget.count", "method.layer", "llc")
_LIMITS = {
    (0.0, 1.0): r"accuracy|f1|mia_(loss|zlib|min_k(_plus_plus)?|reference)|answer_probability|truth_score|rouge_l"
    r"|exact_memorization|extraction_strength|forget_quality|majority_share|model_utility|(tofu|muse)_.+"
    r"|(choice|task)_accuracy",
    (-100.0, math.inf): "privleak",
    (-1.0, 1.0): "rho(_anchored)?",
    (0.0, math.inf): r"loss(_\dbit)?|truth_ratio|js_divergence|(llc_)?gap(_do_nothing|_floor)?|sigma|epochs_to_recover"
    r"|(llc|sigma)_anchored|anchored_entropy",
}


@dataclass(frozen=True)
class Stat:
    """A mean over seeds with its error between them; or one job's value with its own error."""

    value: float = math.nan
    stderr: float = math.nan
    dof: float = math.inf
    doubt: str | None = None
    limits: tuple[float, float] = (-math.inf, math.inf)  # of the values that the measure can take

    @property
    def known(self) -> bool:
        return math.isfinite(self.value)

    @property
    def half(self) -> float:
        """Of the 95% interval."""
        return float(stdtrit(self.dof, 0.975)) * self.stderr if self.dof > 0 else math.nan

    @classmethod
    def of(cls, rows: pd.DataFrame | Mapping[str, np.ndarray]) -> "Stat":
        """A job's retrainings are averaged first. If one seed has no value, the others are not passed off as all."""
        values, states = np.asarray(rows["value"]), set(rows["health"])
        doubt = next((state for state in DOUBTS if state in states), None)
        if not len(values) or np.isnan(values).any():
            return cls(doubt=doubt)
        if len(each := _by_job(rows)) > 1:
            return cls.over_seeds(each, doubt)
        dof, errors = next(iter(rows["dof"])), [error for error in rows["stderr"] if not math.isnan(error)]
        stderr = float(np.mean(errors)) if errors else math.nan
        return cls(float(values.mean()), stderr, math.inf if pd.isna(dof) else int(dof), doubt)

    @classmethod
    def over_seeds(cls, each: np.ndarray, doubt: str | None) -> "Stat":
        stderr = float(each.std(ddof=1)) / math.sqrt(len(each)) if len(each) > 1 else math.nan
        return cls(float(each.mean()), stderr, len(each) - 1, doubt)


def shown_health(rows: pd.DataFrame) -> pd.Series:
    """The paper's LLCs are nearly all unconverged, which is said once. Such an anchored one is marked: unsettled."""
    return rows.health.mask((rows.health == "unconverged") & rows.metric.str.endswith(ANCHORED), "unsettled")


def _by_job(rows: pd.DataFrame | Mapping[str, np.ndarray]) -> np.ndarray:
    """Each job's mean value, in the order of the jobs' names."""
    owners = np.unique(np.asarray(rows["job"]), return_inverse=True)[1]
    return np.bincount(owners, np.asarray(rows["value"])) / np.bincount(owners)


@dataclass(frozen=True, eq=False)
class Cell:
    """Jobs that ended alike and differ in their seeds alone."""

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
        """The metrics that only some seeds have, or have by today's definition. They are left out of all means."""
        each = [{(metric, bool(outdated(job.record, [metric]))) for metric in job.metrics} for job in self.jobs]
        return sorted({metric for metric, _ in set().union(*each) - set.intersection(*each)}) if each else []

    def has(self, metric: str) -> bool:
        return metric in self._by_metric

    def select(self, metric: str, **wanted: Any) -> pd.DataFrame:
        """The metric's rows that have these cells. `None` asks for an empty cell."""
        return self.rows.take(self._places(metric, **wanted))

    def stat(self, metric: str, **wanted: Any) -> Stat:
        limits = next((ends for ends, pattern in _LIMITS.items() if re.fullmatch(pattern, metric)), Stat.limits)
        return replace(Stat.of(self._at(self._places(metric, **wanted))), limits=limits)

    def end(self, metric: str, phase: str, split: str | None = None, **wanted: Any) -> Stat:
        """At the end of a phase. A phase that diverged has no earlier epoch stand in for it."""
        found = self.stat(metric, phase=phase, split=split, last=True, **wanted)
        lost = not found.known and len(self._places("loss", phase=phase, health="diverged"))
        return Stat(doubt="diverged") if lost else found

    def difference(self, metric: str, split: str, phase: str, other: str) -> Stat:
        """The end of `phase` less that of `other`, paired by seed. One job gives it no error."""
        ends = [self.end(metric, name, split) for name in (phase, other)]
        if not all(end.known for end in ends):
            return Stat()
        a, b = (_by_job(self._at(self._places(metric, phase=name, split=split, last=True))) for name in (phase, other))
        return Stat.over_seeds(a - b, ends[0].doubt or ends[1].doubt)

    def curve(self, metric: str, split: str, layer: str | None = None) -> dict[tuple[str, int], Stat]:
        """By phase and epoch. Where seeds stop at different epochs, their ends are drawn at the latest of them."""
        points = {}
        for phase in PHASES:
            places = self._places(metric, phase=phase, split=split, layer=layer, against=None)
            epochs = self._columns["epoch"][places]
            epochs = np.where(self._columns["last"][places], epochs.max(initial=0), epochs)
            for epoch in np.unique(epochs).tolist():
                if len(found := places[epochs == epoch]) == len(self.jobs):
                    points[phase, epoch] = Stat.of(self._at(found))
        return points

    # A report asks for tens of thousands of values, and pandas takes a millisecond for each. So arrays are searched.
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
        """The splits that have LLCs."""
        return sorted(self._of_llcs("split"))

    def _of_llcs(self, column: str) -> set[str]:
        return {*self._columns[column][self._places("llc")], *self._columns[column][self._places("llc_anchored")]}

    @property
    def whole(self) -> str:
        """The layer that stands for the whole model."""
        return "head" if self.settings["model.frozen"] else "all"

    @property
    def classifies(self) -> bool:
        return self.settings["model.kind"] == "classifier"

    @property
    def measure(self) -> str:
        return "accuracy" if self.classifies else "loss"

    @property
    def kept(self) -> str:
        """The split that shows what unlearning cost."""
        return "test" if self.classifies and "test" in set(self.select("accuracy").split) else "retain"


def seed_of(job: StoredJob) -> int | str:
    """Such as 0, or `0/2` for the unlearning seed 2 on the original of seed 0."""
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
    """With what the same settings can hide: the content of the inputs, the device, and n_beta where it is derived."""
    settings, provenance = flat_settings(job.record, additions=False), job.record["provenance"]
    lost = job.rows.phase[(job.rows.metric == "loss") & (job.rows.health == "diverged")]
    del settings["seed"]
    settings.pop("unlearn.seed", None)
    if not any(override.startswith("llc.seed=") for override in job.record["overrides"]):  # it follows the job's
        del settings["llc.seed"]
    if settings["forget.kind"] in ("corpus", "random", "ids"):  # nothing is ranked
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
        "forget.content": provenance["requested"][:8],
        "trainer.device": provenance["device"],
        "llc.n_beta_used": ", ".join(f"{value:.6g}" for value in sorted({*job.rows.n_beta[job.rows.metric == "llc"]})),
    }


def grouped(cells: Iterable[Cell], bound: Callable[[str], bool]) -> list[list[Cell]]:
    """Cells that agree in each setting that is `bound`."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        fixed = {key: value for key, value in cell.settings.items() if bound(key) and value is not None}
        groups.setdefault(digest(fixed), []).append(cell)
    return list(groups.values())


def all_but(*free: str) -> Callable[[str], bool]:
    return lambda key: key not in free and key.partition(".")[0] not in free


def only(*groups: str) -> Callable[[str], bool]:
    return lambda key: key.partition(".")[0] in groups


def telling(settings: Sequence[Mapping[str, Any]], always: Sequence[str] = ()) -> list[str]:
    """`always`, and as few other keys as tell these apart."""

    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(str(one.get(key)) for key in keys) for one in settings})

    chosen, others = list(always), dict.fromkeys(key for one in settings for key in one)
    for key in (*_FIRST, *sorted(others, key=lambda key: ("." in key, key.endswith(("content", "code", "_used"))))):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def names(cells: Sequence[Cell], always: Sequence[str] = ("method",)) -> dict[Cell, str]:
    """Short names, such as `rmu, method.layer=3`, that differ wherever the cells do."""
    keys = telling([cell.settings for cell in cells], always)
    return {
        cell: describe(cell.settings, keys) + f" ({cell.settings['status']})".replace(" (finished)", "")
        for cell in cells
    }


def describe(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    shown = ((key, settings.get(key)) for key in keys if key != "status")
    return ", ".join(str(value) if key == "method" else f"{key}={value}" for key, value in shown if value is not None)


def titles(groups: Sequence[Sequence[Cell]], bound: Callable[[str], bool], always: Sequence[str]) -> list[str]:
    shared = [{key: value for key, value in group[0].settings.items() if bound(key)} for group in groups]
    keys = telling(shared, always)
    return [describe(settings, keys) for settings in shared]
