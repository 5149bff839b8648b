"""Measures a checkpoint. Each measurement is a store entry of its own, so a new one needs no new training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from unlearn_lab.evaluation.predictions import Predictions, predict
from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.job.setup import Setup
from unlearn_lab.methods.method import Probe
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.fast.modules import accelerate
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.models.pass_sizes import with_smaller_passes
from unlearn_lab.models.rounding import round_weights
from unlearn_lab.models.rows import Rows
from unlearn_lab.store.code import Code
from unlearn_lab.store.entries import Compute, Entry, Step
from unlearn_lab.store.files import arrays_in, digest, write_json
from unlearn_lab.tasks.task import Task


@dataclass(frozen=True)
class Measured:
    """The model that is measured: a checkpoint, perhaps under a probe.

    A probe is a change that a method or an attack makes to a copy of the model. `probe_key` and `code` identify it in
    store keys.
    """

    checkpoint: Checkpoint
    probe: Probe | None = None
    probe_key: Any = None
    code: Code = field(default_factory=Code)


def measure_predictions(setup: Setup, subject: Measured, rows: Rows, bits: int | None = None) -> Predictions:
    def compute(folder: Path) -> None:
        with _rounded(setup, subject, bits) as model:
            predict(model, _task(setup, subject), rows).save(folder / "predictions.npz")

    key = {"rows": rows.digest, "bits": bits}
    return Predictions.load(stored(setup, "predictions", 1, subject, key, compute).file("predictions.npz"))


def measure_losses(
    setup: Setup, subject: Measured, parts: Sequence[Rows], bits: int | None = None, plain: bool = False
) -> list[np.ndarray]:
    """Return each part's losses, [rows]. This takes a third of the time that `measure_predictions` does.

    With `plain`, the model's own forward pass runs, since our fast paths would pass by a hook of the user's.
    """
    task = setup.inputs.task.plain() if plain else _task(setup, subject)

    def compute(folder: Path) -> None:
        with loaded(setup, subject) if plain else _rounded(setup, subject, bits) as model:
            np.savez(folder / "losses.npz", *(row_losses(model, task, rows) for rows in parts))

    key = {"parts": [rows.digest for rows in parts], "bits": bits}
    return arrays_in(stored(setup, "losses", 1, subject, key, compute).file("losses.npz"))


def measure_accuracy(setup: Setup, subject: Measured, rows: Rows) -> np.ndarray:
    """Return the share of each row's targets that are the model's first guess, as [rows]."""

    def compute(folder: Path) -> None:
        with _rounded(setup, subject, None) as model:
            found = predict(model, _task(setup, subject), rows)
        np.savez(folder / "accuracy.npz", ((found.guess == found.target) & found.real).sum(1) / found.counts)

    key = {"parts": ["accuracy", rows.digest]}
    return arrays_in(stored(setup, "accuracy", 1, subject, key, compute).file("accuracy.npz"))[0]


def measure_answers(
    setup: Setup, subject: Measured, prompts: list[list[int]], limits: list[int]
) -> tuple[list[list[int]], int]:
    """Return the tokens of the greedy answer to each prompt, and how many answers were cut before their end."""
    stops = setup.inputs.stops

    def compute(folder: Path) -> None:
        with loaded(setup, subject) as model:
            write_json(folder / "answers.json", greedy_answers(model, prompts, limits, stops, setup.inputs.context))

    key = {"questions": digest([prompts, limits, stops])}
    found = stored(setup, "answers", 1, subject, key, compute).json("answers.json")
    answers = [[token for token in tokens if token not in stops] for tokens in found]
    return answers, sum(len(whole) == len(bare) for whole, bare in zip(found, answers, strict=True))


def stored(
    setup: Setup,
    name: str,
    version: int,
    subject: Measured,
    key: dict[str, Any],
    compute: Compute,
    kind: str = "evaluation",
) -> Entry:
    """Return a measurement's entry, and compute it if the store lacks it. `key` holds all else that determines it."""
    common = {"checkpoint": subject.checkpoint.digest, "probe": subject.probe_key, "device": setup.device.type}
    version += setup.inputs.base.corrected
    attempt = partial(with_smaller_passes, f"Measuring the {name}", compute)
    return setup.store.get(Step(kind, name, version, key | common, attempt, code=subject.code))


def _task(setup: Setup, subject: Measured) -> Task:
    return setup.inputs.task if subject.probe else setup.inputs.task.sharing()  # a probe may tell the rows apart


@contextmanager
def _rounded(setup: Setup, subject: Measured, bits: int | None) -> Iterator[nn.Module]:
    with loaded(setup, subject) as model:
        yield accelerate(round_weights(model, bits) if bits else model)


@contextmanager
def loaded(setup: Setup, subject: Measured) -> Iterator[nn.Module]:
    model = setup.load_plain(subject.checkpoint, shared=subject.probe is None)
    with subject.probe(model) if subject.probe else nullcontext():
        yield model
