"""Turns each epoch's checkpoint into result rows, and sends them to the job's folder, W&B and the terminal."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from unlearn_lab import terminal
from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.comparison import Comparison, Snapshot
from unlearn_lab.geometry.estimate import Estimate, standard_error
from unlearn_lab.geometry.study import Point, Study
from unlearn_lab.lab import Lab
from unlearn_lab.measurements import Subject, measure_llc, measure_scores
from unlearn_lab.methods.method import Method
from unlearn_lab.mirror import Mirror
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.results import JobFolder, Row
from unlearn_lab.selection import save_forget_set
from unlearn_lab.stages import Stage, checkpoint_of

SPLITS = ("forget", "retain", "forget_test", "test")
SAMPLED = ("forget", "retain")


class Recorder:
    def __init__(self, lab: Lab, folder: JobFolder, mirror: Mirror) -> None:
        self.lab, self.folder, self.mirror = lab, folder, mirror
        self.splits = [split for split in SPLITS if lab.has(split)]
        self.study = Study(lab.job.llc.skip_last_block)
        self.traces: dict[str, str] = {}
        self.latest: dict[Stage | None, Snapshot] = {}
        self.comparison: Comparison | None = None

    def forget_set(self) -> None:
        facts = save_forget_set(self.lab, self.folder.path / "forget_set.jsonl")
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
        self._epoch(None, EpochEnd(0, checkpoint, {}, last=True))

    def follow(self, stage: Stage) -> None:
        """Run the stage, or read it from the store, and record each of its epochs."""
        stage.run(partial(self._epoch, stage))
        if stage.diverged:
            epoch = len(stage.epochs) + 1
            terminal.say(f"  {stage.label} diverged in epoch {epoch}. Try a lower {stage.phase}.lr.", "yellow")
            lost = Row(phase=stage.phase, epoch=epoch, metric="", value=math.nan, health="diverged")
            metrics = ("loss", "accuracy", "f1") if self.lab.inputs.task.classifies else ("loss",)
            self._add([replace(lost, split=split, metric=metric) for split in self.splits for metric in metrics])
            for curve in self.study.curves.values():
                curve[:] = [point for point in curve if point.phase != stage.phase]

    def compare_with(self, original: Stage, retrained: Iterable[Stage]) -> None:
        """From here on, each epoch is compared with the ends of these stages."""
        # A stage that was measured as it trained has since moved to its place in the store.
        first, *others = (replace(self.latest[s], checkpoint=checkpoint_of(s)) for s in (original, *retrained))
        self.comparison = Comparison(self.lab, first, others)
        self._summarise(self.comparison.reference_rows())

    def signatures(self) -> None:
        self._summarise(
            Row(
                phase=s.at.phase,
                epoch=s.at.epoch,
                split=s.split,
                metric=s.metric,
                value=s.value,
                stderr=s.stderr,
                health=s.health,
                dof=s.dof,
            )
            for s in self.study.signatures()
        )

    def _epoch(self, stage: Stage | None, end: EpochEnd) -> None:
        phase, repeat, label = (stage.phase, stage.repeat, stage.label) if stage else ("base", None, "base")
        at = Row(phase=phase, epoch=end.epoch, repeat=repeat, metric="", value=math.nan)
        rows = [replace(at, metric=metric, value=value) for metric, value in end.notes.items()]
        when, profiles = self.lab.job.llc.when, {}
        sampled = when != "never" and (end.last or (when == "epochs" and phase != "retrain"))
        for split in self.splits:
            for suffix, subject in _subjects(stage, end.checkpoint, split):
                scores = measure_scores(self.lab, subject, split)
                for score in scores:
                    row = replace(at, split=split, metric=score.metric + suffix, health="diverged")
                    finite = math.isfinite(score.value)
                    rows.append(replace(row, value=score.value, stderr=score.stderr, health=None) if finite else row)
                if not (sampled and split in SAMPLED):
                    continue
                estimates, traces = measure_llc(self.lab, subject, split, f"LLC, {label}, {split}", self.lab.job.llc)
                self.traces[f"{label}/{end.epoch}/{split}{suffix}"] = traces.relative_to(self.lab.store.root).as_posix()
                for layer, estimate in estimates.items():
                    rows += _llc_rows(replace(at, split=split, layer=layer), estimate, suffix)
                if not suffix:
                    profiles[split] = estimates
                if not suffix and phase != "retrain":
                    self.study.curves.setdefault(split, []).append(Point(phase, end.epoch, scores[0].value, estimates))
        self.latest[stage] = Snapshot(at, end.checkpoint, profiles)
        self._add([*rows, *(self.comparison.rows(self.latest[stage]) if self.comparison else ())])
        if end.last:
            shown = "accuracy" if self.lab.inputs.task.classifies else "loss"
            values = ", ".join(f"{row.split} {row.value:.3f}" for row in rows if row.metric == shown)
            terminal.say(f"  {label:<11} {shown}: {values}")

    def _add(self, rows: Iterable[Row]) -> None:
        self.mirror.log(self._keep(rows))

    def _summarise(self, rows: Iterable[Row]) -> None:
        self.mirror.summarise(self._keep(rows))

    def _keep(self, rows: Iterable[Row]) -> list[Row]:
        kept = [replace(row, health="selected_on_test") if self._biased(row) else row for row in rows]
        self.folder.rows += kept
        self.folder.save(traces=self.traces)
        return kept

    def _biased(self, row: Row) -> bool:
        """Whether this is a test figure of a model whose forget set was chosen by its effect on the test rows."""
        after_choosing = row.phase not in ("base", "finetune") or row.against is not None
        return self.lab.job.selects_on_test and row.split == "test" and after_choosing and row.health is None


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
