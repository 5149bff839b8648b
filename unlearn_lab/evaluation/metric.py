"""Defines what a metric is: a function from the evidence about one checkpoint to scores."""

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
    """Holds each question's mean loss on its true answer (paraphrased, if the data has that) and on each wrong one."""

    right: np.ndarray
    wrong: Sequence[np.ndarray]


@dataclass(frozen=True)
class Ability:
    """Holds each question's score on one test, from 0 to 1. If `kept`, a fall in their mean counts as damage."""

    metric: str
    correct: np.ndarray
    chance: float
    kept: bool


class Benchmark(Protocol):
    """Lets a metric run the checkpoint on rows beyond the job's own splits. The store keeps what the model computes."""

    log: Mapping[str, Any] | None  # the retrained model's log, from the file that the setting `retrain.log` names
    files: dict[str, Any]  # what is put here is written as JSON, into the job's folder under the phase's name
    shows_text: bool  # the setting `show_text`: whether those files may hold a row's text
    max_new_tokens: int

    def measures(self, metric: str) -> bool:
        """Whether the job has this entry under `metrics`."""

    def table(self, name: str, *columns: str) -> Any:
        """Return one of `data.tables`, or else one of the job's splits, as a DataFrame indexed by row number.

        It must have the `columns`, and is sampled down to `evaluation.max_questions` rows. It is None if there is none.
        """

    def answered(self, conversations: Sequence[Any]) -> Predictions:
        """Return the model's predictions on the conversations' answers, in the job's template."""

    def replies(self, conversations: Sequence[Any]) -> list[str]:
        """Generate the model's greedy answer in place of each conversation's last turn."""

    def read(self, texts: Sequence[str], most: int) -> Predictions:
        """Return the predictions on the first `most` tokens of each text, with no template and no end-of-text token."""

    def require_room(self, prompts: Sequence[str], tokens: int) -> None:
        """Refuse prompts after which so many tokens would not fit in the model's context."""

    def continued(self, prompts: Sequence[str], tokens: int) -> list[str]:
        """Generate the greedy continuation of each prompt, up to `tokens` tokens, with no template."""

    def abilities(self) -> Mapping[str, Ability]:
        """Score the model on each test in `evaluation.choices` and `evaluation.tasks`."""


class Evidence(Protocol):
    """Gives a metric all that it may know about one checkpoint. Results are stored, and shared by all metrics."""

    phase: str
    last: bool  # whether the checkpoint is the last of its phase
    splits: Sequence[str]  # whichever of forget, retain, forget_test and test the job has
    unseen: str | None  # the name of the split that no model trained on and that is most like the forget rows
    classifies: bool
    questions: bool  # whether the rows are questions with answers
    base: "Evidence | None"  # None for the base itself, and in an audit
    retrained: "Sequence[Evidence]"  # the other retrained models; empty until they have been trained

    @property
    def benchmark(self) -> Benchmark:
        """Return the `Benchmark`, which reaches rows and questions beyond the job's own splits."""

    def predictions(self, split: str, bits: int | None = None) -> Predictions:
        """Return the predictions on the split's fixed sample, after rounding the weights to `bits` bits if given."""

    def texts(self, split: str) -> list[str]:
        """Return the targets of the rows that `predictions` reads, as text."""

    def is_text(self, split: str) -> np.ndarray:
        """Mark the targets that are the row's own text, and not an end-of-text token or a template's.

        The shape is that of `predictions`: [rows, most targets].
        """

    def answers(self, split: str) -> Answers | None:
        """Return the losses of the split's right and wrong answers, or None if it has no wrong answers."""

    def generated(self, split: str) -> list[tuple[str, str]]:
        """Return the true answer and the model's greedy one, for some of the split's questions."""


Metric = Callable[[Evidence], Iterable[Score]]


def ratio(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Return `sum(totals) / sum(counts)`, and a standard error that takes the rows as independent."""
    value, n = float(totals.sum() / counts.sum()), len(totals)
    spread = float(np.square(totals - value * counts).sum())
    return value, math.sqrt(spread * n / (n - 1)) / float(counts.sum()) if n > 1 else math.nan


def mean(values: np.ndarray) -> tuple[float, float]:
    """Return the mean of the rows' values, and its standard error."""
    return ratio(values, np.ones(len(values)))
