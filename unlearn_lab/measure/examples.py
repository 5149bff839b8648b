"""Picks a few forget rows and gets each model's answers to them, for the report to show side by side."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from unlearn_lab.job.judged import Judged
from unlearn_lab.job.setup import LOADING, Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import write_json

COUNT, TOKENS, CHARACTERS = 4, 40, 400


def shown_rows(splits: Splits) -> Judged:
    """Pick a row of each of the first few units in the half that the first relearning run never trains on."""
    half = splits.judged("forget").half(1)
    return half.take(np.flatnonzero(~half.about.unit.duplicated())[:COUNT])


def prompts_and_truths(setup: Setup, shown: Judged) -> list[dict[str, str]]:
    """Split each row into a prompt and a truth: a question and its answer, a text and its label, or its halves."""
    about, decode = shown.about, setup.inputs.tokenizer.decode
    pairs: list[Any]
    if setup.inputs.task.classifies:
        pairs = [*zip(about.text, about.label, strict=True)]
    elif setup.job.data.answers:
        pairs = [*zip(about.question, about.answer, strict=True)]
    else:
        pairs = [[decode(part, skip_special_tokens=True) for part in parts] for parts in _halved(shown)]
    return [{"prompt": prompt[:CHARACTERS], "truth": truth[:CHARACTERS]} for prompt, truth in pairs]


@torch.no_grad()
def answers_of(setup: Setup, checkpoint: Checkpoint, shown: Judged) -> list[str]:
    """Return the model's likeliest class for each row, or its greedy answer or continuation."""
    inputs, model = setup.inputs, setup.load_plain(checkpoint)
    if inputs.classes:
        guesses = shown.rows.map(lambda batch: inputs.task.logits(model, batch)[:, 0].argmax(1), setup.device)
        return [inputs.classes[guess] for guess in guesses]
    if setup.job.data.answers:
        prompts, limits = inputs.encoding.prompts([*shown.about.turns]), [TOKENS] * len(shown.rows)
    else:
        prompts, limits = [start for start, _ in _halved(shown)], [len(rest) for _, rest in _halved(shown)]
    found = greedy_answers(model, prompts, limits, inputs.stops, inputs.context)
    return [text.strip() for text in inputs.tokenizer.batch_decode(found, skip_special_tokens=True)]


def measure_examples(setup: Setup, checkpoint: Checkpoint, shown: Judged) -> list[str]:
    """Return what `answers_of` gives, and keep it in the store."""

    def compute(folder: Path) -> None:
        write_json(folder / "answers.json", answers_of(setup, checkpoint, shown))

    key: dict[str, Any] = {"checkpoint": checkpoint.digest, "examples": shown.rows.digest, "device": setup.device.type}
    key |= {
        "classes": setup.inputs.classes,
        "code": setup.code(greedy_answers.__module__, *LOADING, callers=[__name__]),
    }
    return setup.store.get(Step("evaluation", key, compute)).json("answers.json")


def _halved(shown: Judged) -> list[tuple[list[int], list[int]]]:
    columns = shown.rows.columns
    rows = [
        ids[mask.bool()][: 2 * TOKENS].tolist()
        for ids, mask in zip(columns["input_ids"], columns["attention_mask"], strict=True)
    ]
    return [(row[: len(row) // 2], row[len(row) // 2 :]) for row in rows]
