"""Measures a checkpoint. Each measurement is a store entry of its own, so a new one needs no new training."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from unlearn_lab import terminal
from unlearn_lab.config import LLCSettings
from unlearn_lab.evaluation.compare import js_divergence, weight_cosines, weight_distances
from unlearn_lab.evaluation.predictions import Predictions, predict
from unlearn_lab.geometry.estimate import Estimate, load_estimates, save_estimates
from unlearn_lab.geometry.llc import block_targets, estimate_targets, whole_target
from unlearn_lab.job.setup import LOADING, Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.methods.method import Probe
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.models.patching import row_losses
from unlearn_lab.models.rounding import round_weights
from unlearn_lab.models.rows import Rows
from unlearn_lab.models.speedups import accelerate
from unlearn_lab.store.entries import Entry, Step
from unlearn_lab.store.files import digest, write_json


@dataclass(frozen=True)
class Subject:
    """A subject is the model that is measured: a checkpoint, perhaps under a probe.

    A probe is a temporary change that a method makes to the model. `probe_key` identifies it in store keys.
    """

    checkpoint: Checkpoint
    probe: Probe | None = None
    probe_key: Any = None


def measure_predictions(setup: Setup, subject: Subject, rows: Rows, bits: int | None = None) -> Predictions:
    def compute(folder: Path) -> None:
        with _rounded(setup, subject, bits) as model:
            predict(model, setup.inputs.task, rows).save(folder / "predictions.npz")

    key = {"rows": rows.digest, "bits": bits, "code": setup.code(predict.__module__, round_weights.__module__)}
    return Predictions.load(stored(setup, "evaluation", subject, key, compute).file("predictions.npz"))


def measure_losses(setup: Setup, subject: Subject, parts: Sequence[Rows], bits: int | None = None) -> list[np.ndarray]:
    """Return each part's losses, [rows]. This takes a third of the time that `measure_predictions` does."""

    def compute(folder: Path) -> None:
        with _rounded(setup, subject, bits) as model:
            np.savez(folder / "losses.npz", *(row_losses(model, setup.inputs.task, rows) for rows in parts))

    code = setup.code(row_losses.__module__, round_weights.__module__)
    key = {"parts": [rows.digest for rows in parts], "bits": bits, "code": code}
    return arrays_in(stored(setup, "evaluation", subject, key, compute).file("losses.npz"))


def measure_accuracy(setup: Setup, subject: Subject, rows: Rows) -> np.ndarray:
    """Return the share of each row's targets that are the model's first guess, as [rows]."""

    def compute(folder: Path) -> None:
        with _rounded(setup, subject, None) as model:
            found = predict(model, setup.inputs.task, rows)
        np.savez(folder / "accuracy.npz", ((found.guess == found.target) & found.real).sum(1) / found.counts)

    key = {"parts": ["accuracy", rows.digest], "code": setup.code(predict.__module__)}
    return arrays_in(stored(setup, "evaluation", subject, key, compute).file("accuracy.npz"))[0]


def measure_patches(
    setup: Setup, host: Checkpoint, donor: Checkpoint, parts: Sequence[Rows], blocks: Sequence[int]
) -> list[np.ndarray]:
    """Return each part's losses, [blocks, rows], when one block's output in `host` is replaced by that in `donor`."""

    def compute(folder: Path) -> None:
        task, model, other = setup.inputs.task, setup.load(host), setup.load(donor)
        found = (np.stack([row_losses(model, task, rows, other, block) for block in blocks]) for rows in parts)
        np.savez(folder / "losses.npz", *found)

    key = {"parts": [rows.digest for rows in parts], "donor": donor.digest, "blocks": list(blocks)}
    key["code"] = setup.code(row_losses.__module__)
    return arrays_in(stored(setup, "evaluation", Subject(host), key, compute).file("losses.npz"))


def arrays_in(path: Path) -> list[np.ndarray]:
    with np.load(path, allow_pickle=False) as arrays:
        return list(arrays.values())


def measure_answers(
    setup: Setup, subject: Subject, prompts: list[list[int]], limits: list[int]
) -> tuple[list[list[int]], int]:
    """Return the tokens of the greedy answer to each prompt, and how many answers were cut before their end."""
    stops = setup.inputs.stops

    def compute(folder: Path) -> None:
        with _model(setup, subject) as model:
            write_json(folder / "answers.json", greedy_answers(model, prompts, limits, stops, setup.inputs.context))

    key = {"questions": digest([prompts, limits, stops]), "code": setup.code(greedy_answers.__module__)}
    found = stored(setup, "evaluation", subject, key, compute).json("answers.json")
    answers = [[token for token in tokens if token not in stops] for tokens in found]
    return answers, sum(len(whole) == len(bare) for whole, bare in zip(found, answers, strict=True))


def measure_llc(
    splits: Splits, subject: Subject, split: str, label: str, settings: LLCSettings, by_block: bool = True
) -> tuple[dict[str, Estimate], Path]:
    """Estimate the Local Learning Coefficient of each block and the whole model, or of a frozen encoder's head.

    Return the estimates by layer, and the file that holds their chains' traces.
    """
    setup, rows = splits.setup, llc_rows(splits, split, settings)
    sampler = settings.sampler(len(rows) / math.log(len(rows)) if settings.n_beta == "by_size" else settings.n_beta)

    def compute(folder: Path) -> None:
        with _model(setup, subject) as model, terminal.progress(label, 1) as advance:
            whole = whole_target(model, bool(setup.inputs.encoder))
            targets = [*block_targets(model), whole] if by_block else [whole]
            bounded = replace(sampler, memory_gb=setup.llc_memory_gb)
            estimates = estimate_targets(model, rows, bounded, targets, engine=settings.engine, progress=advance)
        save_estimates(estimates, folder / "traces.npz")

    engine_code = ["unlearn_lab.geometry.devinterp_engine"] if settings.engine == "devinterp" else []
    key = {
        "code": setup.code(estimate_targets.__module__, *engine_code),
        "rows": rows.digest,
        "by_block": by_block,
        "engine": settings.engine,
        "sampler": {name: value for name, value in asdict(sampler).items() if name != "memory_gb"},
    }
    traces = stored(setup, "llc", subject, key, compute).file("traces.npz")
    return load_estimates(traces), traces


def llc_rows(splits: Splits, split: str, settings: LLCSettings) -> Rows:
    rows = splits.rows(split)
    return splits.inputs.task.shorten(rows, settings.max_length) if settings.max_length else rows


def measure_distances(splits: Splits, a: Checkpoint, b: Checkpoint) -> dict[str, Any]:
    """Measure how far apart two checkpoints are.

    `js` has the Jensen-Shannon divergence of their predictions and its standard error, by split. `cosine` and
    `distance` compare their weights, by layer.
    """
    setup, task, most = splits.setup, splits.inputs.task, splits.setup.job.evaluation.max_compared_targets
    samples = {split: splits.sample(split, most) for split in ("forget", "test") if splits.has(split)}

    def compute(folder: Path) -> None:
        pair = setup.load(a), setup.load(b)
        js = {split: js_divergence(*pair, task, rows) for split, rows in samples.items()}
        write_json(
            folder / "distances.json", {"js": js, "cosine": weight_cosines(*pair), "distance": weight_distances(*pair)}
        )

    digests = {split: rows.digest for split, rows in samples.items()}
    key = {"other": b.digest, "rows": digests, "code": setup.code(js_divergence.__module__)}
    return stored(setup, "evaluation", Subject(a), key, compute).json("distances.json")


def stored(setup: Setup, kind: str, subject: Subject, key: dict[str, Any], compute: Callable[[Path], None]) -> Entry:
    common = {
        "checkpoint": subject.checkpoint.digest,
        "probe": subject.probe_key,
        "device": setup.device.type,
        "loading": setup.code(*LOADING, callers=[__name__]),
    }
    return setup.store.get(Step(kind, key | common, compute))


@contextmanager
def _rounded(setup: Setup, subject: Subject, bits: int | None) -> Iterator[nn.Module]:
    with _model(setup, subject) as model:
        yield accelerate(round_weights(model, bits) if bits else model)


@contextmanager
def _model(setup: Setup, subject: Subject) -> Iterator[nn.Module]:
    model = setup.load_plain(subject.checkpoint, shared=subject.probe is None)
    with subject.probe(model) if subject.probe else nullcontext():
        yield model
