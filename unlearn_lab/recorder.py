"""Turns each epoch's checkpoint into result rows, and sends them to the job's folder, W&B and the terminal."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from unlearn_lab import terminal
from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.geometry.estimate import Estimate, standard_error
from unlearn_lab.geometry.study import Point, Study
from unlearn_lab.lab import Lab
from unlearn_lab.measurements import Subject, measure_llc, measure_scores
from unlearn_lab.methods.method import Method
from unlearn_lab.mirror import Mirror
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.results import JobFolder, Row
from unlearn_lab.stages import Stage

SPLITS = ("forget", "retain", "forget_test", "test")
SAMPLED = ("forget", "retain")


class Recorder:
    def __init__(self, lab: Lab, folder: JobFolder, mirror: Mirror) -> None:
        self.lab, self.folder, self.mirror = lab, folder, mirror
        self.study = Study(lab.job.llc.skip_last_block)
        self.traces: dict[str, str] = {}

    def base(self, checkpoint: Checkpoint) -> None:
        self._epoch("base", None, {}, EpochEnd(0, checkpoint, {}, last=True))

    def follow(self, stage: Stage) -> None:
        """Run the stage, or read it from the store, and record each of its epochs."""
        probes = {}
        if issubclass(stage.module, Method):
            key = [stage.seed, dict(stage.arguments), stage.step.settings["code"]]
            probes = {
                name: (probe, [name, *key])
                for name, probe in stage.module(**stage.arguments).probes(stage.seed).items()
            }
        stage.run(partial(self._epoch, stage.phase, stage.repeat, probes))
        if stage.diverged:
            epoch = len(stage.epochs) + 1
            terminal.say(f"  {stage.label} diverged in epoch {epoch}. Try a lower {stage.phase}.lr.", "yellow")
            lost = Row(phase=stage.phase, epoch=epoch, metric="loss", value=math.nan, health="diverged")
            self._add([replace(lost, split=split) for split in SPLITS if split in self.lab.inputs.tokens])
            for curve in self.study.curves.values():
                curve[:] = [point for point in curve if point.phase != stage.phase]

    def signatures(self) -> None:
        rows = [
            Row(
                phase=found.at.phase,
                epoch=found.at.epoch,
                split=found.split,
                metric=found.metric,
                value=found.value,
                stderr=found.stderr,
                dof=found.dof,
            )
            for found in self.study.signatures()
        ]
        self.folder.rows += rows
        self.mirror.summarise(rows)

    def _epoch(self, phase: str, repeat: int | None, probes: Mapping[str, tuple], end: EpochEnd) -> None:
        at = Row(phase=phase, epoch=end.epoch, repeat=repeat, metric="", value=math.nan)
        rows = [replace(at, metric=metric, value=value) for metric, value in end.notes.items()]
        when = self.lab.job.llc.when
        sampled = when != "never" and (end.last or (when == "epochs" and phase != "retrain"))
        for split in (split for split in SPLITS if split in self.lab.inputs.tokens):
            here = replace(at, split=split)
            rows += self._measure(here, Subject(end.checkpoint), "", sampled)
            for name, (probe, key) in probes.items() if split.startswith("forget") else ():
                rows += self._measure(here, Subject(end.checkpoint, probe, key), f"_{name}", sampled)
        self._add(rows)
        if end.last:
            losses = ", ".join(f"{row.split} {row.value:.3f}" for row in rows if row.metric == "loss")
            terminal.say(f"  {_label(at):<11} loss: {losses}")

    def _measure(self, at: Row, subject: Subject, suffix: str, sampled: bool) -> Iterator[Row]:
        assert at.split is not None
        rows = self.lab.rows(at.split)
        scores = measure_scores(self.lab, subject, rows)
        for score in scores:
            if math.isfinite(score.value):
                yield replace(at, metric=score.metric + suffix, value=score.value, stderr=score.stderr)
            else:
                yield replace(at, metric=score.metric + suffix, health="diverged")
        if not (sampled and at.split in SAMPLED):
            return
        estimates, traces = measure_llc(self.lab, subject, rows, f"LLC, {_label(at)}, {at.split}")
        self.traces[f"{_label(at)}/{at.epoch}/{at.split}{suffix}"] = traces.relative_to(self.lab.store.root).as_posix()
        if at.phase != "retrain" and not suffix:
            self.study.curves.setdefault(at.split, []).append(Point(at.phase, at.epoch, scores[0].value, estimates))
        for layer, estimate in estimates.items():
            yield from _llc_rows(replace(at, layer=layer), estimate, suffix)

    def _add(self, rows: list[Row]) -> None:
        self.folder.rows += rows
        self.folder.save(traces=self.traces)
        self.mirror.log(rows)


def _label(at: Row) -> str:
    return at.phase if at.repeat is None else f"{at.phase} {at.repeat}"


def _llc_rows(at: Row, estimate: Estimate, suffix: str) -> Iterator[Row]:
    at = replace(at, health=estimate.health, n_beta=float(estimate.n_beta), dof=estimate.dof)
    yield replace(at, metric=f"llc{suffix}", value=estimate.value, stderr=estimate.stderr)
    if len(estimate.twin):
        spread = standard_error(estimate.descent_units)
        yield replace(at, metric=f"llc_descent{suffix}", value=estimate.descent, stderr=spread)
