"""What the metrics may ask about a checkpoint, answered through the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab.data.conversation import with_answer
from unlearn_lab.errors import notify
from unlearn_lab.evaluation.metric import Answers, Evidence
from unlearn_lab.evaluation.predictions import Predictions
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.benchmark import StoredBenchmark, some_of
from unlearn_lab.measure.stored import Measured, measure_answers, measure_predictions
from unlearn_lab.models.rows import IGNORE, Rows

SPLITS = ("forget", "retain", "forget_test", "test")


@dataclass(eq=False)
class StoredEvidence:
    """Implements `evaluation.metric.Evidence` for one checkpoint, and keeps the model's results in the store."""

    data: Splits
    subject: Measured
    phase: str
    last: bool
    base: Evidence | None = None
    retrained: Sequence[Evidence] = ()
    _kept: dict[Any, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._setup = setup = self.data.setup
        self._encoding, self._tokenizer = setup.inputs.encoding, setup.inputs.tokenizer
        self.splits: Sequence[str] = [split for split in SPLITS if self.data.has(split)]
        self.benchmark = StoredBenchmark(self.data, self.subject)
        self.classifies, self.questions = setup.inputs.task.classifies, setup.job.data.answers
        self.unseen = self.data.members_against

    def predictions(self, split: str, bits: int | None = None) -> Predictions:
        if (split, bits) not in self._kept:
            self._kept[split, bits] = measure_predictions(self._setup, self.subject, self._sample(split), bits)
        return self._kept[split, bits]

    def texts(self, split: str) -> list[str]:
        sample = self._sample(split)
        targets = self._setup.inputs.task.targets(sample.columns)
        return self._tokenizer.batch_decode([row[row != IGNORE].tolist() for row in targets], skip_special_tokens=True)

    def is_text(self, split: str) -> np.ndarray:
        found = self.predictions(split)
        return self._setup.inputs.task.is_text(found.target, self._encoding, self.questions) & found.real

    def answers(self, split: str) -> Answers | None:
        if (split, "answers") not in self._kept:
            self._kept[split, "answers"] = self._answers(split, self.data.documents(split))
        return self._kept[split, "answers"]

    def generated(self, split: str) -> list[tuple[str, str]]:
        settings = self._setup.job.evaluation
        if (asked := some_of(self.data.documents(split), settings.max_generated)).empty:
            return []
        truths = self._tokenizer(asked.answer.tolist(), add_special_tokens=False, verbose=False).input_ids
        limits = [max(settings.max_new_tokens, 2 * len(truth)) for truth in truths]
        found, cut = measure_answers(self._setup, self.subject, self._encoding.prompts(asked.turns.tolist()), limits)
        if cut:
            notify(
                f"{cut} of the {len(asked)} generated {split} answers ({self.phase}) had not ended when they were "
                f"cut at evaluation.max_new_tokens={settings.max_new_tokens}, or at the end of the model's context."
            )
        return list(zip(asked.answer, self._tokenizer.batch_decode(found, skip_special_tokens=True), strict=True))

    def _answers(self, split: str, rows: pd.DataFrame) -> Answers | None:
        if "wrong" not in rows or (rows := rows[[isinstance(w, list) and bool(w) for w in rows.wrong]]).empty:
            return None
        asked = some_of(rows, self._setup.job.evaluation.max_questions)
        each, context = asked.explode("wrong"), self._setup.inputs.context
        conversations = [*map(with_answer, [*asked.turns, *each.turns], [*asked.paraphrase, *each.wrong])]
        encoded, cut = self._encoding.answered(conversations, context or 2**20)  # nothing trains, so they may be long
        if cut:
            notify(
                f"{cut:,} paraphrased or wrong answers of the {split} rows are cut to the model's {context} positions."
            )
        losses = measure_predictions(self._setup, self.subject, encoded).losses
        right, *wrong = np.split(losses, np.cumsum([len(asked), *asked.wrong.map(len)])[:-1])
        return Answers(right, wrong)

    def _sample(self, split: str) -> Rows:
        return self.data.sample(split, self._setup.job.evaluation.max_targets)
