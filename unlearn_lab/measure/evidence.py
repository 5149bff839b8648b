"""What the metrics may ask about a checkpoint, answered through the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import seeds
from unlearn_lab.data import encode
from unlearn_lab.evaluation.metric import Answers, Evidence
from unlearn_lab.evaluation.predictions import Predictions
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.checkpoint import Subject, measure_answers, measure_predictions
from unlearn_lab.models.rows import IGNORE, Rows

SPLITS = ("forget", "retain", "forget_test", "test")


@dataclass(eq=False)
class StoredEvidence:
    """The `Evidence` about one checkpoint."""

    data: Splits
    subject: Subject
    phase: str
    last: bool
    base: Evidence | None = None
    retrained: Sequence[Evidence] = ()
    _kept: dict[Any, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._setup = setup = self.data.setup
        self.splits: Sequence[str] = [split for split in SPLITS if self.data.has(split)]
        self.classifies, self.questions = setup.inputs.task.classifies, setup.job.data.answers
        self.unseen = next(filter(self.data.has, ("holdout", "forget_test" if setup.job.corpus else "test")), None)

    def predictions(self, split: str, bits: int | None = None) -> Predictions:
        if (split, bits) not in self._kept:
            self._kept[split, bits] = measure_predictions(self._setup, self.subject, self._sample(split), bits)
        return self._kept[split, bits]

    def texts(self, split: str) -> list[str]:
        sample = self._sample(split)
        targets = self._setup.inputs.task.targets(sample.columns)
        return self._tokenizer.batch_decode([row[row != IGNORE].tolist() for row in targets], skip_special_tokens=True)

    def answers(self, split: str) -> Answers | None:
        if (split, "answers") not in self._kept:
            self._kept[split, "answers"] = self._answers(self.data.documents(split))
        return self._kept[split, "answers"]

    def generated(self, split: str) -> list[tuple[str, str]]:
        asked = _some(self.data.documents(split), self._setup.job.evaluation.max_generated)
        if asked.empty:
            return []
        found = measure_answers(self._setup, self.subject, self._encoded(asked.question, asked.answer))
        return list(zip(asked.answer, self._tokenizer.batch_decode(found, skip_special_tokens=True), strict=True))

    def _answers(self, rows: pd.DataFrame) -> Answers | None:
        if "wrong" not in rows or (rows := rows[[isinstance(w, list) and bool(w) for w in rows.wrong]]).empty:
            return None
        asked = _some(rows, self._setup.job.evaluation.max_questions)
        each = asked.explode("wrong")
        encoded = self._encoded([*asked.question, *each.question], [*asked.paraphrase, *each.wrong])
        losses = measure_predictions(self._setup, self.subject, encoded).losses
        right, *wrong = np.split(losses, np.cumsum([len(asked), *asked.wrong.map(len)])[:-1])
        return Answers(right, wrong)

    def _sample(self, split: str) -> Rows:
        return self.data.sample(split, self._setup.job.evaluation.max_targets)

    def _encoded(self, questions: Sequence[str], answers: Sequence[str]) -> Rows:
        return encode.answered(list(questions), list(answers), self._tokenizer, self._setup.job.data.max_length)[0]

    @cached_property
    def _tokenizer(self) -> Any:
        return self._setup.inputs.tokenizer


def _some(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    return rows.iloc[np.sort(seeds.draw(len(rows), min(most, len(rows)), 0, "questions"))]
