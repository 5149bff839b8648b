"""Turns each epoch's checkpoint into result rows, and sends them to the job's folder, W&B and the terminal."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import findings, sheets, terminal
from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.comparison import Comparison, Snapshot
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation.metric import Score
from unlearn_lab.evaluation.scores import scores
from unlearn_lab.evidence import Measured
from unlearn_lab.geometry.estimate import Estimate, standard_error
from unlearn_lab.geometry.study import Point, Study
from unlearn_lab.lab import Lab
from unlearn_lab.measurements import Subject, measure_llc
from unlearn_lab.methods.method import Method
from unlearn_lab.mirror import Mirror
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.results import JobFolder, Row
from unlearn_lab.selection import save_forget_set
from unlearn_lab.stages import Stage, checkpoint_of
from unlearn_lab.store import write_text


class Recorder:
    def __init__(self, lab: Lab, folder: JobFolder, mirror: Mirror) -> None:
        self.lab, self.folder, self.mirror = lab, folder, mirror
        self.study = Study(lab.job.llc.skip_last_block)
        self.traces: dict[str, str] = {}
        self.checkpoints: dict[str, Any] = {}
        self.latest: dict[Stage | None, Snapshot] = {}
        self.comparison: Comparison | None = None
        self.of_base: Measured | None = None
        self.of_retrained: list[Measured] = []

    def forget_set(self) -> None:
        facts = save_forget_set(self.lab, self.folder.path)
        self.folder.save(forget_set=facts)
        numbers, words = {"forget_rows": facts["rows"]}, f"{facts['rows']:,} of {facts['of']:,} rows"
        if classes := facts.get("classes"):
            numbers["majority_share"] = max(classes.values()) / facts["rows"]
            words += "; by label: " + ", ".join(f"{label}: {count}" for label, count in list(classes.items())[:8])
            words += ", ..." * (len(classes) > 8)
        if "influence_residual" in facts:
            numbers["influence_residual"] = facts["influence_residual"]
            words += f"; influence residual {facts['influence_residual']:.2g}"
        terminal.say(f"  forget set: {words}")
        at = Row(phase="finetune", epoch=self.lab.job.finetune.epochs, split="forget", metric="", value=math.nan)
        self._summarise(replace(at, metric=metric, value=value) for metric, value in numbers.items())

    def base(self, checkpoint: Checkpoint) -> None:
        self._locate("base/0", checkpoint)
        self._epoch(None, EpochEnd(0, checkpoint, {}, last=True))
        self.of_base = Measured(self.lab, Subject(checkpoint), "base", True)

    def follow(self, stage: Stage) -> None:
        """Run the stage, or read it from the store, and record each of its epochs."""
        stage.run(partial(self._epoch, stage))
        for end in stage.epochs:
            self._locate(f"{stage.label}/{end.epoch}", end.checkpoint)
        if stage.diverged:
            self._diverged(stage, stage.phase, self._evidence(stage.phase, checkpoint_of(stage.start)).splits)
            for curve in self.study.curves.values():
                curve[:] = [point for point in curve if point.phase != stage.phase]

    def compare_with(self, original: Stage, retrained: Sequence[Stage]) -> None:
        """From here on, each epoch is compared with the ends of these stages."""
        # A stage that was measured as it trained has since moved to its place in the store.
        first, *others = ends = [replace(self.latest[s], checkpoint=checkpoint_of(s)) for s in (original, *retrained)]
        self.comparison = Comparison(self.lab, first, others)
        self._summarise(self.comparison.reference_rows())
        evidence = [self._evidence(end.at.phase, end.checkpoint) for end in ends]
        self.of_retrained = evidence[1:]
        known = set(map(_place, self.folder.rows))
        for end, own in zip(ends, evidence, strict=True):  # the metrics that had no retrained model to read before
            own.retrained = [other for other in self.of_retrained if other is not own]
            self._summarise(row for row in self._metrics(end.at, own) if _place(row) not in known)

    def recovery(self, stage: Stage) -> None:
        """A test of whether forgetting lasts: its scores on the rows that it never trains on, from epoch 0."""
        phase, split = str(stage.name), stage.module.scored_on

        def measure(end: EpochEnd) -> None:
            at = Row(phase=phase, epoch=end.epoch, repeat=stage.repeat, metric="", value=math.nan)
            self._add(_row(at, score) for score in scores(self._evidence(phase, end.checkpoint), split))

        measure(EpochEnd(0, checkpoint_of(stage.start), {}, last=False))
        stage.run(measure)
        for end in stage.epochs:
            self._locate(f"{stage.label}/{end.epoch}", end.checkpoint)
        if stage.diverged:
            self._diverged(stage, phase, [split])

    def conclude(self) -> None:
        self._summarise(findings.signature_rows(self.study))
        self._summarise(findings.edit_rows(self.folder.rows))
        self._summarise(findings.recovery_rows(self.folder.rows, self.lab.job.recovery.tolerance))
        if self.study.curves:
            write_text(self.folder.path / "traces.csv", sheets.to_csv(_whole_model_traces(self.study)))

    def _epoch(self, stage: Stage | None, end: EpochEnd) -> None:
        phase, repeat, label = (stage.phase, stage.repeat, stage.label) if stage else ("base", None, "base")
        at = Row(phase=phase, epoch=end.epoch, repeat=repeat, metric="", value=math.nan)
        rows = [replace(at, metric=metric, value=value) for metric, value in end.notes.items()]
        profiles: dict[str, dict[str, Estimate]] = {}
        when, evidence = self.lab.job.llc.when, self._evidence(phase, end.checkpoint, end.last)
        sampled = when != "never" and (end.last or (when == "epochs" and phase != "retrain"))
        for split in evidence.splits:
            for suffix, subject in _subjects(stage, end.checkpoint, split):
                found = list(scores(replace(evidence, subject=subject) if suffix else evidence, split))
                rows += [_row(at, replace(score, metric=score.metric + suffix)) for score in found]
                if not (sampled and split in self.lab.job.llc.splits):
                    continue
                estimates, traces = measure_llc(self.lab, subject, split, f"LLC, {label}, {split}", self.lab.job.llc)
                self.traces[f"{label}/{end.epoch}/{split}{suffix}"] = traces.relative_to(self.lab.store.root).as_posix()
                for layer, estimate in estimates.items():
                    rows += _llc_rows(replace(at, split=split, layer=layer), estimate, suffix)
                if not suffix:
                    profiles[split] = estimates
                if not suffix and phase != "retrain":
                    self.study.curves.setdefault(split, []).append(Point(phase, end.epoch, found[0].value, estimates))
        if not any(row.metric == "loss" and row.health for row in rows):
            rows += self._metrics(at, evidence)
        self.latest[stage] = Snapshot(at, end.checkpoint, profiles)
        self._add([*rows, *(self.comparison.rows(self.latest[stage]) if self.comparison else ())])
        if end.last:
            shown = "accuracy" if evidence.classifies else "loss"
            values = ", ".join(f"{row.split} {row.value:.3f}" for row in rows if row.metric == shown)
            terminal.say(f"  {label:<11} {shown}: {values}")

    def _evidence(self, phase: str, checkpoint: Checkpoint, last: bool = True) -> Measured:
        return Measured(self.lab, Subject(checkpoint), phase, last, self.of_base, self.of_retrained)

    def _metrics(self, at: Row, evidence: Measured) -> Iterator[Row]:
        for name, metric in self.lab.materials.metrics.items():
            found = metric(evidence)
            for score in found if isinstance(found, Iterable) else [found]:
                if not isinstance(score, Score):
                    raise UserError(f"metrics.{name} must yield Scores, and gave a {type(score).__name__}.")
                yield _row(at, score)

    def _diverged(self, stage: Stage, phase: str, splits: Sequence[str]) -> None:
        epoch = len(stage.epochs) + 1
        terminal.say(f"  {stage.label} diverged in epoch {epoch}. Try a lower {stage.phase}.lr.", "yellow")
        lost = Row(phase=phase, epoch=epoch, repeat=stage.repeat, metric="", value=math.nan, health="diverged")
        metrics = ("loss", "accuracy", "f1") if self.lab.inputs.task.classifies else ("loss",)
        self._add([replace(lost, split=split, metric=metric) for split in splits for metric in metrics])

    def _locate(self, name: str, checkpoint: Checkpoint) -> None:
        files = [file.relative_to(self.lab.store.root).as_posix() for file in checkpoint.files]
        self.checkpoints[name] = {"seed": checkpoint.seed, "files": files}

    def _add(self, rows: Iterable[Row]) -> None:
        self.mirror.log(self._keep(rows))

    def _summarise(self, rows: Iterable[Row]) -> None:
        self.mirror.summarise(self._keep(rows))

    def _keep(self, rows: Iterable[Row]) -> list[Row]:
        kept = [replace(row, health="selected_on_test") if self._biased(row) else row for row in rows]
        self.folder.rows += kept
        self.folder.save(traces=self.traces, checkpoints=self.checkpoints)
        return kept

    def _biased(self, row: Row) -> bool:
        """Whether this is a test figure of a model whose forget set was chosen by its effect on the test rows."""
        after_choosing = row.phase not in ("base", "finetune") or row.against is not None
        return self.lab.job.selects_on_test and row.split == "test" and after_choosing and row.health is None


def _row(at: Row, score: Score) -> Row:
    row = replace(at, metric=score.metric, split=score.split, against=score.against)
    if not math.isfinite(score.value):
        return replace(row, health="diverged")
    return replace(row, value=float(score.value), stderr=float(score.stderr))


def _place(row: Row) -> tuple[Any, ...]:
    return row.phase, row.epoch, row.repeat, row.metric, row.split, row.against


def _subjects(stage: Stage | None, checkpoint: Checkpoint, split: str) -> Iterator[tuple[str, Subject]]:
    """The checkpoint as it is, then under each probe that its method has for forget data; with the metrics' suffix."""
    yield "", Subject(checkpoint)
    if stage and issubclass(stage.module, Method) and split.startswith("forget"):
        for name, probe in stage.module(**stage.arguments).probes(stage.seed).items():
            key = [name, stage.seed, dict(stage.arguments), stage.step.settings["code"]]
            yield f"_{name}", Subject(checkpoint, probe, key)


def _llc_rows(at: Row, estimate: Estimate, suffix: str) -> Iterator[Row]:
    at = replace(at, health=estimate.health, n_beta=float(estimate.n_beta), dof=estimate.dof)
    yield replace(at, metric=f"llc{suffix}", value=estimate.value, stderr=estimate.stderr)
    if len(estimate.twin):
        spread = standard_error(estimate.descent_units)
        yield replace(at, metric=f"llc_descent{suffix}", value=estimate.descent, stderr=spread)


def _whole_model_traces(study: Study) -> pd.DataFrame:
    """n_beta times each unit's rise in loss at each draw, at the ends of phases: enough to plot without the store."""
    records = []
    for split, curve in study.curves.items():
        for point in {point.phase: point for point in curve}.values():
            *_, whole = point.estimates.values()
            for (unit, draw), rise in np.ndenumerate(np.empty((0, 0)) if whole.diverged else whole.n_beta * whole.rise):
                records.append((point.phase, split, unit + 1, draw + 1, rise))
    return pd.DataFrame(records, columns=["phase", "split", "unit", "draw", "value"])
