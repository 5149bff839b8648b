"""Measurements of a checkpoint, kept in the store apart from training."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from unlearn_lab import terminal
from unlearn_lab.code_digest import code_digest
from unlearn_lab.config import LLCSettings
from unlearn_lab.evaluation.compare import js_divergence, weight_cosines, weight_distances
from unlearn_lab.evaluation.predictions import Predictions, predict
from unlearn_lab.geometry.estimate import Estimate, load_estimates, save_estimates
from unlearn_lab.geometry.llc import block_targets, estimate_targets
from unlearn_lab.geometry.passes import Target
from unlearn_lab.lab import LOADING, Lab
from unlearn_lab.methods.method import Probe
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.models.rounding import round_weights
from unlearn_lab.models.rows import Rows
from unlearn_lab.models.speedups import accelerate
from unlearn_lab.store import Entry, Step, write_json


@dataclass(frozen=True)
class Subject:
    """What is measured: a checkpoint, perhaps under one of a method's probes, which `probe_key` then identifies."""

    checkpoint: Checkpoint
    probe: Probe | None = None
    probe_key: Any = None


def measure_predictions(lab: Lab, subject: Subject, rows: Rows, bits: int | None = None) -> Predictions:
    def compute(folder: Path) -> None:
        with _model(lab, subject) as model:
            model = accelerate(round_weights(model, bits) if bits else model)
            predict(model, lab.inputs.task, rows).save(folder / "predictions.npz")

    key = {"rows": rows.digest, "bits": bits, "code": code_digest(predict.__module__, round_weights.__module__)}
    return Predictions.load(_stored(lab, "evaluation", subject, key, compute).file("predictions.npz"))


def measure_answers(lab: Lab, subject: Subject, rows: Rows) -> list[list[int]]:
    """The tokens of the greedy answer to each row's question."""

    def compute(folder: Path) -> None:
        with _model(lab, subject) as model:
            write_json(folder / "answers.json", greedy_answers(model, rows, lab.inputs.tokenizer.eos_token_id))

    key = {"questions": rows.digest, "code": code_digest(greedy_answers.__module__)}
    return _stored(lab, "evaluation", subject, key, compute).json("answers.json")


def measure_llc(
    lab: Lab, subject: Subject, split: str, label: str, settings: LLCSettings, by_block: bool = True
) -> tuple[dict[str, Estimate], Path]:
    """The LLC of each block and of the whole model, or of a frozen encoder's head, and the file of their traces."""
    rows = lab.rows(split)
    sampler = settings.sampler(len(rows) / math.log(len(rows)) if settings.n_beta == "by_size" else settings.n_beta)
    rows = lab.inputs.task.shorten(rows, settings.max_length) if settings.max_length else rows

    def compute(folder: Path) -> None:
        with _model(lab, subject) as model, terminal.progress(label, 1) as advance:
            whole = Target("head" if lab.inputs.encoder else "all", tuple(dict(model.named_parameters())))
            targets = [*block_targets(model), whole] if by_block else [whole]
            estimates = estimate_targets(model, rows, sampler, targets, engine=settings.engine, progress=advance)
        save_estimates(estimates, folder / "traces.npz")

    engine_code = ["unlearn_lab.geometry.devinterp_engine"] if settings.engine == "devinterp" else []
    key = {
        "code": code_digest(estimate_targets.__module__, *engine_code),
        "rows": rows.digest,
        "by_block": by_block,
        "engine": settings.engine,
        "sampler": {name: value for name, value in asdict(sampler).items() if name != "memory_gb"},
    }
    traces = _stored(lab, "llc", subject, key, compute).file("traces.npz")
    return load_estimates(traces), traces


def measure_distances(lab: Lab, a: Checkpoint, b: Checkpoint) -> dict[str, Any]:
    """`js`: the Jensen-Shannon divergence and its error, by split. `cosine`, `distance`: of the weights."""
    task, most = lab.inputs.task, lab.job.evaluation.max_compared_targets
    splits = {split: lab.sample(split, most) for split in ("forget", "test") if lab.has(split)}

    def compute(folder: Path) -> None:
        pair = lab.load(a), lab.load(b)
        js = {split: js_divergence(*pair, task, rows) for split, rows in splits.items()}
        write_json(
            folder / "distances.json", {"js": js, "cosine": weight_cosines(*pair), "distance": weight_distances(*pair)}
        )

    digests = {split: rows.digest for split, rows in splits.items()}
    key = {"other": b.digest, "rows": digests, "code": code_digest(js_divergence.__module__)}
    return _stored(lab, "evaluation", Subject(a), key, compute).json("distances.json")


def _stored(lab: Lab, kind: str, subject: Subject, key: dict[str, Any], compute: Callable[[Path], None]) -> Entry:
    common = {
        "checkpoint": subject.checkpoint.digest,
        "probe": subject.probe_key,
        "device": lab.device.type,
        "loading": code_digest(*LOADING),
    }
    return lab.store.get(Step(kind, key | common, compute))


@contextmanager
def _model(lab: Lab, subject: Subject) -> Iterator[nn.Module]:
    model = lab.load_plain(subject.checkpoint)
    with subject.probe(model) if subject.probe else nullcontext():
        yield model
