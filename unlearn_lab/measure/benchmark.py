"""What a benchmark's metric may ask about a checkpoint, answered through the store."""

from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import seeds
from unlearn_lab.errors import UserError, notify
from unlearn_lab.evaluation.abilities import continuation_log_probs, task_scores
from unlearn_lab.evaluation.metric import Ability
from unlearn_lab.evaluation.predictions import Predictions
from unlearn_lab.job.questions import task_manager
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.stored import Measured, measure_answers, measure_predictions, stored
from unlearn_lab.store.files import arrays_in, digest


class StoredBenchmark:
    """Implements `evaluation.metric.Benchmark` for one checkpoint, and keeps the model's results in the store."""

    def __init__(self, splits: Splits, subject: Measured) -> None:
        self.splits, self.setup, self.subject, self.inputs = splits, splits.setup, subject, splits.inputs
        self.settings, self.log = splits.setup.job.evaluation, splits.setup.questions.log
        self.max_new_tokens, self.shows_text = self.settings.max_new_tokens, splits.setup.job.show_text
        self.files: dict[str, Any] = {}

    def measures(self, metric: str) -> bool:
        return metric in self.setup.metrics

    def table(self, name: str, *columns: str) -> pd.DataFrame | None:
        if name in (self.setup.job.data.tables or ()):
            rows = self.inputs.tables.get(name)
        else:
            rows = self.splits.documents(name) if self.splits.has(name) else None
        if rows is None:
            return None
        if lacking := [column for column in columns if column not in rows or rows[column].isna().any()]:
            raise UserError(f"Each of the benchmark's {name} rows needs a {lacking[0]}. Check data.source.")
        if len(rows) > (most := self.settings.max_questions):
            notify(f"The benchmark reads evaluation.max_questions={most} of its {len(rows):,} {name} rows.")
        return some_of(rows, most)

    def answered(self, conversations: Sequence[Any]) -> Predictions:
        rows, cut = self.inputs.encoding.answered(conversations, self.inputs.context or 2**20)
        if cut:
            notify(f"{cut:,} of the benchmark's answers are cut to the model's {self.inputs.context} positions.")
        return measure_predictions(self.setup, self.subject, rows)

    def replies(self, conversations: Sequence[Any]) -> list[str]:
        return [
            text.strip() for text in self._generated(self.inputs.encoding.prompts(conversations), self.max_new_tokens)
        ]

    def read(self, texts: Sequence[str], most: int) -> Predictions:
        sequences = [ids[: self.inputs.context] for ids in self.inputs.encoding.plain(texts, most)]
        if (self.inputs.context or most) < most:
            notify(f"The benchmark reads {most:,} tokens of a text, and the model has only {self.inputs.context:,}.")
        return measure_predictions(self.setup, self.subject, self.inputs.encoding.rows(sequences))

    def require_room(self, prompts: Sequence[str], tokens: int) -> None:
        longest = max(map(len, self.inputs.encoding.plain(prompts))) + tokens
        if longest > (self.inputs.context or longest):
            raise UserError(f"The benchmark needs {longest:,} positions, and the model has {self.inputs.context:,}.")

    def continued(self, prompts: Sequence[str], tokens: int) -> list[str]:
        self.require_room(prompts, tokens)
        return self._generated(self.inputs.encoding.plain(prompts), tokens)

    def abilities(self) -> dict[str, Ability]:
        found = {}
        for name, questions in self.setup.questions.choices.items():
            rows, kept = some_of(questions, self.settings.max_choices), (self.settings.choices or {})[name].kept
            each = np.split(self.choice_log_probs(rows), rows["count"].cumsum()[:-1])
            correct = [
                own.argmax() == right if np.isfinite(own).all() else np.nan
                for own, right in zip(each, rows.right, strict=True)
            ]
            found[name] = Ability("choice_accuracy", np.array(correct, float), float((1 / rows["count"]).mean()), kept)
        for task in self.settings.tasks or ():
            found[Path(task).stem] = Ability("task_accuracy", self._task(task), 0.0, True)
        return found

    def choice_log_probs(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the log-probability of each choice's letter, question after question, in one flat array.

        A prompt that is too long loses its start, as in lm-eval.
        """
        encode, room, pairs = self.inputs.encoding.plain, self.inputs.context or 2**20, []
        letters = [
            [f"{prompt} {letter}" for letter in ascii_uppercase[:count]]
            for prompt, count in zip(rows.prompt, rows["count"], strict=True)
        ]
        for prompt, wholes in zip(encode([*rows.prompt]), map(encode, letters), strict=True):
            pairs += [(prompt[max(len(whole) - room, 0) :], whole[len(prompt) :]) for whole in wholes]

        def compute(folder: Path) -> None:
            model = self.setup.load(self.subject.checkpoint)
            np.savez(folder / "choices.npz", continuation_log_probs(model, self.inputs.task, pairs))

        key = {"parts": ["choices", digest(pairs)]}
        return arrays_in(stored(self.setup, "choices", 1, self.subject, key, compute).file("choices.npz"))[0]

    def _task(self, task: str) -> np.ndarray:
        def compute(folder: Path) -> None:
            model, manager = self.setup.load_plain(self.subject.checkpoint), task_manager()
            np.savez(
                folder / "task.npz", task_scores(model, self.inputs.tokenizer, task, manager, self.settings.max_choices)
            )

        which = digest([self.setup.questions.tasks[task], self.inputs.tokenizer.get_vocab()])
        key = {"parts": ["task", which, self.settings.max_choices]}
        return arrays_in(stored(self.setup, "task", 1, self.subject, key, compute).file("task.npz"))[0]

    def _generated(self, prompts: list[list[int]], tokens: int) -> list[str]:
        found, _ = measure_answers(self.setup, self.subject, prompts, [tokens] * len(prompts))
        return self.inputs.tokenizer.batch_decode(found, skip_special_tokens=True)


def some_of(rows: pd.DataFrame, most: int | None) -> pd.DataFrame:
    """Sample at most `most` rows, the same for every model, and keep their order."""
    return rows.iloc[
        np.sort(seeds.draw(len(rows), min(len(rows) if most is None else most, len(rows)), 0, "questions"))
    ]
