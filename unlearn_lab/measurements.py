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
from unlearn_lab.evaluation.compare import js_divergence, weight_cosines
from unlearn_lab.evaluation.scores import Score, scores
from unlearn_lab.geometry.estimate import Estimate, load_estimates, save_estimates
from unlearn_lab.geometry.llc import block_targets, estimate_targets
from unlearn_lab.geometry.passes import Target
from unlearn_lab.lab import LOADING, Lab
from unlearn_lab.methods.method import Probe
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.speedups import accelerate
from unlearn_lab.store import Entry, Step, write_json


@dataclass(frozen=True)
class Subject:
    """What is measured: a checkpoint, perhaps under one of a method's probes, which `probe_key` then identifies."""

    checkpoint: Checkpoint
    probe: Probe | None = None
    probe_key: Any = None


def measure_scores(lab: Lab, subject: Subject, split: str) -> list[Score]:
    task = lab.inputs.task
    rows = lab.sample(split, lab.job.evaluation.max_targets)

    def compute(folder: Path) -> None:
        with _model(lab, subject) as model:
            write_json(folder / "scores.json", [asdict(score) for score in scores(accelerate(model), task, rows)])

    entry = _stored(lab, "evaluation", subject, {"rows": rows.digest, "code": code_digest(scores.__module__)}, compute)
    return [Score(**score) for score in entry.json("scores.json")]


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
    """`js`: the Jensen-Shannon divergence and its error, by split. `cosine`: of the weights, by layer group."""
    task, most = lab.inputs.task, lab.job.evaluation.max_compared_targets
    splits = {split: lab.sample(split, most) for split in ("forget", "test") if lab.has(split)}

    def compute(folder: Path) -> None:
        pair = lab.load(a), lab.load(b)
        js = {split: js_divergence(*pair, task, rows) for split, rows in splits.items()}
        write_json(folder / "distances.json", {"js": js, "cosine": weight_cosines(*pair)})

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
    model = lab.inputs.base.load(subject.checkpoint, lab.device)
    with subject.probe(model) if subject.probe else nullcontext():
        yield model
