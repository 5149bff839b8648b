"""A method's search space, and the next settings to try in it, by Optuna."""

from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import ValidationError

from unlearn_lab import seeds
from unlearn_lab.config import Job
from unlearn_lab.config.base import explain
from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.tuning import Range
from unlearn_lab.errors import UserError
from unlearn_lab.job.plugins import build_method
from unlearn_lab.sweep.arguments import quoted

Chosen = Mapping[str, Any]  # by dotted key
_USUAL: Any = {"unlearn": {"lr": Range(factor=30)}}
_LADDER = (5 / 6, 1 / 6, 4 / 6, 2 / 6)  # where trials 2 to 5 lie in the first setting's range, on a log scale


class Space:
    """The ranges of the settings that `method._search_` names. `start` holds the job's own values of them."""

    def __init__(self, job: Job) -> None:
        now = {"unlearn": job.unlearn.model_dump(exclude={"seed"}), "method": build_method(job.method)[1]}
        self.job, self.start, self.ranges = job, dict[str, Any](), dict[str, BaseDistribution]()
        for group, names in (job.search or _USUAL).items():
            for name, given in names.items():
                if name not in now[group]:
                    raise UserError(f"method._search_ names {group}.{name}, which is not a setting of this method.")
                self.start[key := f"{group}.{name}"] = now[group][name]
                self.ranges[key] = _distribution(key, given, now[group][name])
        for key, one in self.ranges.items():
            for value in getattr(one, "choices", None) or (one.low, one.high):  # type: ignore[attr-defined]
                build_method(self.job_with({key: value}).method)

    def next(self, tried: Sequence[tuple[Chosen, float]]) -> dict[str, Any]:
        """Choose the settings of the next trial, given the (settings, score) of each trial so far.

        The first trial has the job's own settings. The next four step through the range of the first setting, if that
        is a float: it says how hard the method pushes, and most of its range does nothing or wrecks the model. Optuna's
        tree-structured Parzen estimator (TPE) chooses the rest.

        The choice depends only on the job's seed and on `tried`, so an interrupted search goes on unchanged.
        """
        key, first = next(iter(self.ranges.items()))
        if not tried:
            return self.start
        if isinstance(first, FloatDistribution) and len(tried) <= len(_LADDER):
            return self.start | {key: float(f"{first.low * (first.high / first.low) ** _LADDER[len(tried) - 1]:.3g}")}
        seed = seeds.derive(self.job.seed, "trial", len(tried)) % 2**32
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=1))
        for values, score in tried:
            params = {key: _within(one, values[key]) for key, one in self.ranges.items()}
            study.add_trial(optuna.trial.create_trial(params=params, distributions=self.ranges, value=score))
        found = study.ask(self.ranges).params
        return {
            key: float(f"{value:.3g}") if isinstance(self.ranges[key], FloatDistribution) else value
            for key, value in found.items()
        }

    def job_with(self, values: Chosen) -> Job:
        """Return the job as it would be if these values had been given as overrides."""
        job, own = self.job, {group: dict[str, Any]() for group in ("unlearn", "method")}
        for key, value in values.items():
            own[key.partition(".")[0]][key.partition(".")[2]] = value
        try:
            unlearn = type(job.unlearn)(**job.unlearn.model_dump() | own["unlearn"])
        except ValidationError as error:
            raise explain(error, ("unlearn",)) from None
        overrides = (*(o for o in job.overrides if key_of(o) not in values), *as_overrides(values))
        return job.model_copy(update={"unlearn": unlearn, "method": job.method | own["method"], "overrides": overrides})


def as_overrides(values: Chosen) -> list[str]:
    return [
        f"{key}={quoted(v) if isinstance(v, str) else str(v).lower().replace('none', 'null')}"
        for key, v in values.items()
    ]


def _distribution(key: str, given: Range | list[Any], now: Any) -> BaseDistribution:
    if isinstance(given, list):
        return CategoricalDistribution(given)
    if given.factor and not (isinstance(now, int | float) and now > 0):
        raise UserError(f"method._search_ gives {key} a factor, and its value is {now}. Give a low and a high instead.")
    low, high = (now / given.factor, now * given.factor) if given.factor else (given.low or 0, given.high or 0)
    if type(now) is int:
        return IntDistribution(max(round(low), 1), max(round(high), 1), log=True)
    return FloatDistribution(low, high, log=True)


def _within(one: Any, value: Any) -> Any:
    """Move a value into its distribution. The job's own value, or a rounded one, may lie outside it."""
    if isinstance(one, CategoricalDistribution):
        return value if value in one.choices else one.choices[0]
    return min(max(value or 0, one.low), one.high)
