"""What a metric is: a function from the evidence about one checkpoint to scores."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from unlearn_lab.evaluation.predictions import Predictions


@dataclass(frozen=True)
class Score:
    metric: str
    split: str | None
    value: float
    stderr: float = math.nan
    against: str | None = None


@dataclass(frozen=True)
class Answers:
    """For each question, the mean loss of its true answer (paraphrased, if the data has that) and of each wrong one."""

    right: np.ndarray
    wrong: Sequence[np.ndarray]


@dataclass(frozen=True)
class Ability:
    """Each question's score, from 0 to 1. If it is to be `kept`, a fall in their mean counts as damage."""

    metric: str
    correct: np.ndarray
    chance: float
    kept: bool


class Benchmark(Protocol):
    """What a benchmark's metric may ask beyond the job's own splits. All that the model computes is kept in the
    store."""

    log: Mapping[str, Any] | None  # the content of `retrain.log`
    files: dict[str, Any]  # what is put here is written as JSON, into the job's folder under the phase's name
    max_new_tokens: int

    def measures(self, metric: str) -> bool:
        """Whether the job has this entry under `metrics`."""

    def table(self, name: str, *columns: str) -> Any:
        """The DataFrame of one of `data.tables`, or else of one of the job's roles, by row number; or None."""

    def answered(self, conversations: Sequence[Any]) -> Predictions:
        """On the answers, in the job's template."""

    def replies(self, conversations: Sequence[Any]) -> list[str]:
        """The model's greedy answer in place of each conversation's last."""

    def read(self, texts: Sequence[str], most: int) -> Predictions:
        """On the first `most` tokens of each text, with no template and no end-of-text token."""

    def require_room(self, prompts: Sequence[str], tokens: int) -> None:
        """Refuse prompts after which so many tokens would not fit in the model's context."""

    def continued(self, prompts: Sequence[str], tokens: int) -> list[str]:
        """The greedy continuation of each text, with no template."""

    def abilities(self) -> Mapping[str, Ability]:
        """On `evaluation.choices` and `evaluation.tasks`."""


class Evidence(Protocol):
    """One checkpoint. What it computes is kept in the store and shared by all metrics."""

    phase: str
    last: bool  # whether it ends its phase
    splits: Sequence[str]  # those that the job has of forget, retain, forget_test and test
    unseen: str | None  # the rows most like the forget rows that no model trained on
    classifies: bool
    questions: bool  # whether the rows are questions with answers
    base: "Evidence | None"  # None for the base itself, and in an audit
    retrained: "Sequence[Evidence]"  # the other retrained models; empty until they have been trained

    @property
    def benchmark(self) -> Benchmark:
        """Rows and questions beyond the job's own splits."""

    def predictions(self, split: str, bits: int | None = None) -> Predictions:
        """On the split's fixed sample. With `bits`, after the weights are rounded to that many."""

    def texts(self, split: str) -> list[str]:
        """The targets of the same rows, as text."""

    def is_text(self, split: str) -> np.ndarray:
        """[rows, most targets]: which of the predicted targets are the row's own text, and not EOS or a template's."""

    def answers(self, split: str) -> Answers | None:
        """None if the split has no wrong answers."""

    def generated(self, split: str) -> list[tuple[str, str]]:
        """For some of the split's questions, the true answer and the model's greedy one."""


Metric = Callable[[Evidence], Iterable[Score]]


def ratio(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """`sum(totals) / sum(counts)`, and a standard error that takes the rows as independent."""
    value, n = float(totals.sum() / counts.sum()), len(totals)
    spread = float(np.square(totals - value * counts).sum())
    return value, math.sqrt(spread * n / (n - 1)) / float(counts.sum()) if n > 1 else math.nan


def mean(values: np.ndarray) -> tuple[float, float]:
    """Over rows, with its standard error."""
    return ratio(values, np.ones(len(values)))
