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
from unlearn_lab.evaluation.scores import Score, scores, subsample
from unlearn_lab.geometry.estimate import Estimate, load_estimates, save_estimates
from unlearn_lab.geometry.llc import block_targets, estimate_targets
from unlearn_lab.geometry.passes import Target
from unlearn_lab.lab import Lab
from unlearn_lab.methods.method import Probe
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.rows import Rows
from unlearn_lab.models.speedups import accelerate
from unlearn_lab.store import Entry, Step, write_json


@dataclass(frozen=True)
class Subject:
    """What is measured: a checkpoint, perhaps under one of a method's probes, which `probe_key` then identifies."""

    checkpoint: Checkpoint
    probe: Probe | None = None
    probe_key: Any = None


def measure_scores(lab: Lab, subject: Subject, rows: Rows) -> list[Score]:
    task = lab.inputs.task
    rows = subsample(task, rows, lab.job.evaluation.max_targets)

    def compute(folder: Path) -> None:
        with _model(lab, subject) as model:
            write_json(folder / "scores.json", [asdict(score) for score in scores(accelerate(model), task, rows)])

    entry = _stored(lab, "evaluation", subject, rows, {"code": code_digest(scores.__module__)}, compute)
    return [Score(**score) for score in entry.json("scores.json")]


def measure_llc(lab: Lab, subject: Subject, rows: Rows, label: str) -> tuple[dict[str, Estimate], Path]:
    """The LLC of each block and of the whole model, and the file of their traces."""
    settings = lab.job.llc
    sampler = settings.sampler(len(rows) / math.log(len(rows)) if settings.n_beta == "by_size" else settings.n_beta)
    rows = lab.inputs.task.shorten(rows, settings.max_length) if settings.max_length else rows

    def compute(folder: Path) -> None:
        with _model(lab, subject) as model, terminal.progress(label, 1) as advance:
            targets = [*block_targets(model), Target("all", tuple(dict(model.named_parameters())))]
            estimates = estimate_targets(model, rows, sampler, targets, engine=settings.engine, progress=advance)
        save_estimates(estimates, folder / "traces.npz")

    engine_code = ["unlearn_lab.geometry.devinterp_engine"] if settings.engine == "devinterp" else []
    key = {
        "code": code_digest(estimate_targets.__module__, *engine_code),
        "engine": settings.engine,
        "sampler": {name: value for name, value in asdict(sampler).items() if name != "memory_gb"},
    }
    traces = _stored(lab, "llc", subject, rows, key, compute).file("traces.npz")
    return load_estimates(traces), traces


def _stored(
    lab: Lab, kind: str, subject: Subject, rows: Rows, key: dict[str, Any], compute: Callable[[Path], None]
) -> Entry:
    common = {
        "checkpoint": subject.checkpoint.digest,
        "probe": subject.probe_key,
        "rows": rows.digest,
        "device": lab.device.type,
        "loading": code_digest("unlearn_lab.models.base", "unlearn_lab.models.speedups"),
    }
    return lab.store.get(Step(kind, key | common, compute))


@contextmanager
def _model(lab: Lab, subject: Subject) -> Iterator[nn.Module]:
    model = lab.inputs.base.load(subject.checkpoint, lab.device)
    with subject.probe(model) if subject.probe else nullcontext():
        yield model
