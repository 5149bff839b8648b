"""Measures each epoch's checkpoint, and sends the results to the job's folder, W&B and the terminal."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from unlearn_lab import terminal
from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.errors import Pruned, UserError, notify
from unlearn_lab.evaluation.metric import Score
from unlearn_lab.evaluation.scores import scores
from unlearn_lab.geometry.estimate import Estimate, standard_error
from unlearn_lab.geometry.study import Point, Study
from unlearn_lab.job.selection import save_forget_set
from unlearn_lab.job.splits import Splits
from unlearn_lab.job.stage import Stage, checkpoint_of
from unlearn_lab.measure import summaries
from unlearn_lab.measure.anchored import AnchoredProfiles
from unlearn_lab.measure.checkpoint import Subject, measure_llc
from unlearn_lab.measure.comparison import Comparison, Snapshot
from unlearn_lab.measure.evidence import StoredEvidence
from unlearn_lab.measure.judge import Judge
from unlearn_lab.methods.method import Method
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.folder import JobFolder
from unlearn_lab.results.rows import FILE as ROWS_FILE
from unlearn_lab.results.table import Measurement, is_ours, table_of
from unlearn_lab.store.files import write_json, write_text
from unlearn_lab.tracking.run import WandbRun
from unlearn_lab.verdict.rules import decide
from unlearn_lab.verdict.sentences import verdict_for
from unlearn_lab.verdict.tables import case_of

Profiles = dict[str, dict[str, Estimate]]  # Local Learning Coefficients (LLCs) by split and layer


class Recorder:
    """Records a job's results as the pipeline reports each epoch and each stage's end, in order. It trains nothing."""

    def __init__(self, splits: Splits, folder: JobFolder, wandb: WandbRun) -> None:
        self.splits, self.setup, self.job, self.folder, self.wandb = splits, splits.setup, folder.job, folder, wandb
        self.study = Study(self.job.llc.skip_last_block)
        self.anchored = AnchoredProfiles(splits)
        # These epochs' anchored LLCs wait for the localization, which is chosen once the original is trained.
        self.waiting: list[tuple[Stage | None, EpochEnd, Measurement]] = []
        self.owners: dict[tuple[str | None, ...], str] = {}  # which of the job's metrics yields each score
        self.traces: dict[str, str] = {}
        self.checkpoints: dict[str, Any] = {}
        self.latest: dict[Stage | None, Snapshot] = {}
        self.comparison: Comparison | None = None
        self.of_base: StoredEvidence | None = None
        self.of_retrained: list[StoredEvidence] = []

    def forget_set(self) -> None:
        facts = save_forget_set(self.splits, self.folder.path)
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
        at = Measurement(phase="finetune", epoch=self.job.finetune.epochs or 1, split="forget")
        self._summarise(replace(at, metric=metric, value=value) for metric, value in numbers.items())

    def base(self, checkpoint: Checkpoint) -> None:
        self._locate("base/0", checkpoint)
        self.epoch(None, EpochEnd(0, checkpoint, {}, last=True))
        self.of_base = StoredEvidence(self.splits, Subject(checkpoint), "base", True)

    def epoch(self, stage: Stage | None, end: EpochEnd) -> None:
        """Measure everything at the end of one of the stage's epochs. With no stage, the checkpoint is the base."""
        phase, repeat, label = (stage.phase, stage.repeat, stage.label) if stage else ("base", None, "base")
        at, evidence = (
            Measurement(phase=phase, epoch=end.epoch, repeat=repeat),
            self._evidence(phase, end.checkpoint, end.last),
        )
        rows = [replace(at, metric=metric, value=value) for metric, value in end.notes.items()]
        profiles: Profiles = {}
        llc = self.job.llc
        sampled = _is_due(llc.when, phase, end)
        for split in evidence.splits:
            for suffix, subject in _subjects(stage, end.checkpoint, split):
                with _unless_pruned(stage, end):
                    found = list(scores(replace(evidence, subject=subject) if suffix else evidence, split))
                    rows += [_measurement(at, replace(score, metric=score.metric + suffix)) for score in found]
                    if sampled and split in llc.splits:
                        estimates = self._llc(subject, split, label, f"{label}/{end.epoch}/{split}{suffix}")
                        rows += _llc_measurements(replace(at, split=split), estimates, suffix)
                        profiles |= {} if suffix else {split: estimates}
                        if not suffix and phase != "retrain":
                            point = Point(phase, end.epoch, found[0].value, estimates)
                            self.study.curves.setdefault(split, []).append(point)
        self.study.whole &= not sampled or set(profiles) == set(llc.splits)
        for name in () if any(row.metric == "loss" and row.health for row in rows) else self.setup.metrics:
            with _unless_pruned(stage, end):
                rows += list(self._metric(name, at, evidence))
        self.latest[stage] = Snapshot(at, end.checkpoint, profiles)
        with _unless_pruned(stage, end):
            rows += list(self.comparison.rows(self.latest[stage]) if self.comparison else ())
        self._add(rows)
        if end.last:
            shown = "accuracy" if evidence.classifies else "loss"
            values = ", ".join(f"{row.split} {row.value:.3f}" for row in rows if row.metric == shown)
            terminal.say(f"  {label:<11} {shown}: {values}")
        if _is_due(self.job.anchored_when, phase, end):
            self.waiting.append((stage, end, at))
            if phase == "finetune" and end.last:
                self.anchored.choose_localization(end.checkpoint)
        while self.waiting and self.anchored.localization is not None:
            self._anchored_epoch(*self.waiting.pop(0))

    def _anchored_epoch(self, stage: Stage | None, end: EpochEnd, at: Measurement) -> None:
        whole, self.anchored.study.whole = self.anchored.study.whole, False
        with _unless_pruned(stage, end):
            rows = list(self.anchored.measure(at, end.checkpoint, stage.label if stage else "base"))
            root = self.setup.store.root
            self.traces |= {name: path.relative_to(root).as_posix() for name, path in self.anchored.traces.items()}
            self._add(rows)
            self.anchored.study.whole = whole

    def recovery_epoch(self, stage: Stage, end: EpochEnd) -> None:
        """Score an epoch of one of `recovery.tests`, on the rows that it does not train on. Epoch 0 is its start."""
        at = Measurement(phase=str(stage.name), epoch=end.epoch, repeat=stage.repeat)
        with _unless_pruned(stage, end):
            found = scores(self._evidence(at.phase, end.checkpoint), stage.module.scored_on)
            self._add([_measurement(at, score) for score in found])

    def stage_end(self, stage: Stage) -> None:
        """Record where the stage's checkpoints are, and whether it diverged."""
        for end in stage.epochs:
            self._locate(f"{stage.label}/{end.epoch}", end.checkpoint)
        timed = {one.label: one.seconds for one in (stage, *stage.helpers.values())}
        record = self.folder.record
        self.folder.save(
            seconds=record.get("seconds", {}) | timed, remarks=[*record.get("remarks", ()), *stage.remarks]
        )
        if not stage.diverged:
            return
        epoch, phase = len(stage.epochs) + 1, stage.name or stage.phase
        rate = "method.lr" if "lr" in stage.arguments else f"{stage.phase}.lr"
        remedy = f"a lower {rate}" if stage.module.takes_steps else "gentler settings of the method"
        terminal.say(f"  {stage.label} diverged in epoch {epoch}. Try {remedy}.", "yellow")
        lost = Measurement(phase=phase, epoch=epoch, repeat=stage.repeat, health="diverged")
        splits = [stage.module.scored_on] if stage.name else self._evidence(phase, checkpoint_of(stage.start)).splits
        metrics = ("loss", "accuracy", "f1") if self.setup.inputs.task.classifies else ("loss",)
        self._add([replace(lost, split=split, metric=metric) for split in splits for metric in metrics])
        for curve in (*self.study.curves.values(), *self.anchored.study.curves.values()):
            curve[:] = [point for point in curve if point.phase != phase]

    def compare_with(self, original: Stage, retrained: Sequence[Stage]) -> None:
        """Compare every later epoch with the last checkpoints of these stages."""
        # A stage that was measured as it trained has since moved to its place in the store.
        first, *others = ends = [replace(self.latest[s], checkpoint=checkpoint_of(s)) for s in (original, *retrained)]
        self.comparison = Comparison(self.splits, first, others)
        self._summarise(self.comparison.reference_rows())
        evidence = [self._evidence(end.at.phase, end.checkpoint) for end in ends]
        self.of_retrained = evidence[1:]
        known = set(map(_place, self.folder.measurements))
        for end, own in zip(ends, evidence, strict=True):  # again, for metrics that need retrained models
            own.retrained = [other for other in self.of_retrained if other is not own]
            rows = (row for name in self.setup.metrics for row in self._metric(name, end.at, own))
            self._summarise(row for row in rows if _place(row) not in known)

    def verdict(self, judge: Judge | None) -> None:
        """Save the per-row values, and print the verdict. `judge` is None if unlearning diverged, which leaves none."""
        if judge is None:
            (self.folder.path / ROWS_FILE).unlink(missing_ok=True)
            return
        rows, settings = judge.rows(), self.job.verdict
        self.folder.save_rows(rows)
        verdict = verdict_for(decide(case_of(rows, settings.level, settings.damage)))
        terminal.say(f"  verdict: {verdict.word}. {verdict.because}")
        if self.job.show_text:
            rows.attrs["examples"] = judge.examples()
            self.folder.save_rows(rows)

    def conclude(self) -> None:
        self._summarise([*summaries.signatures(self.study), *summaries.signatures(self.anchored.study)])
        table = table_of(self.folder.measurements)
        self._summarise([*summaries.edited_layers(table), *summaries.recovery_time(table, self.job.recovery.tolerance)])
        if self.study.curves:
            write_text(self.folder.path / "traces.csv", spreadsheet.to_csv(summaries.whole_model_traces(self.study)))

    def _llc(self, subject: Subject, split: str, label: str, name: str) -> dict[str, Estimate]:
        estimates, traces = measure_llc(self.splits, subject, split, f"LLC, {label}, {split}", self.job.llc)
        self.traces[name] = traces.relative_to(self.setup.store.root).as_posix()
        return estimates

    def _evidence(self, phase: str, checkpoint: Checkpoint, last: bool = True) -> StoredEvidence:
        return StoredEvidence(self.splits, Subject(checkpoint), phase, last, self.of_base, self.of_retrained)

    def _metric(self, name: str, at: Measurement, evidence: StoredEvidence) -> Iterator[Measurement]:
        found = self.setup.metrics[name](evidence)
        for score in found if isinstance(found, Iterable) else [found]:
            if not isinstance(score, Score):
                raise UserError(f"metrics.{name} must yield Scores, and gave a {type(score).__name__}.")
            owner = self.owners.setdefault((score.metric, score.split, score.against), name)
            if owner != name or is_ours(score.metric, evidence.classifies):
                other = "the pipeline" if owner == name else f"metrics.{owner}"
                raise UserError(
                    f"metrics.{name} yields a score named {score.metric}, and so does {other}. Rename yours."
                )
            yield _measurement(at, score)
        while evidence.benchmark.files:
            file, content = evidence.benchmark.files.popitem()
            (folder := self.folder.path / f"{at.phase}{f'_{at.repeat}' if at.repeat else ''}").mkdir(exist_ok=True)
            write_json(folder / file, content)

    def _locate(self, name: str, checkpoint: Checkpoint) -> None:
        files = [file.relative_to(self.setup.store.root).as_posix() for file in checkpoint.files]
        self.checkpoints[name] = {"seed": checkpoint.seed, "files": files, "digest": checkpoint.digest}

    def _add(self, rows: Iterable[Measurement]) -> None:
        self.wandb.log(self._keep(rows))

    def _summarise(self, rows: Iterable[Measurement]) -> None:
        self.wandb.summarise(self._keep(rows))

    def _keep(self, rows: Iterable[Measurement]) -> list[Measurement]:
        kept = [replace(row, health="selected_on_test") if self._biased(row) else row for row in rows]
        self.folder.add(kept)
        self.folder.save(traces=self.traces, checkpoints=self.checkpoints)
        return kept

    def _biased(self, row: Measurement) -> bool:
        """Whether this is a test figure of a model whose forget set was chosen by its effect on the test rows."""
        after_choosing = row.phase not in ("base", "finetune") or row.against is not None
        return self.job.selects_on_test and row.split == "test" and after_choosing and row.health is None


def _is_due(when: str, phase: str, end: EpochEnd) -> bool:
    """Whether LLCs are estimated after this epoch. A retrained model needs them only at its end."""
    return when != "never" and (end.last or (when == "epochs" and phase != "retrain"))


@contextmanager
def _unless_pruned(stage: Stage | None, end: EpochEnd) -> Iterator[None]:
    """Skip, with a note, a measurement that is not in the store and whose checkpoint has been pruned."""
    try:
        yield
    except Pruned:
        if stage is None or end.last:
            raise
        notify(
            f"The earlier epochs of {stage.phase} have been pruned, so their new measurements are skipped, as are "
            f"summaries that need every epoch. Add recompute={stage.phase} to train that phase again."
        )


def _measurement(at: Measurement, score: Score) -> Measurement:
    row = replace(at, metric=score.metric, split=score.split, against=score.against)
    if not math.isfinite(score.value):
        return replace(row, health="diverged")
    return replace(row, value=float(score.value), stderr=float(score.stderr))


def _place(row: Measurement) -> tuple[Any, ...]:
    return row.phase, row.epoch, row.repeat, row.metric, row.split, row.against


def _subjects(stage: Stage | None, checkpoint: Checkpoint, split: str) -> Iterator[tuple[str, Subject]]:
    """Yield each metric suffix with its subject: the checkpoint itself, then on forget splits under each probe."""
    yield "", Subject(checkpoint)
    if stage and issubclass(stage.module, Method) and split.startswith("forget"):
        settings = stage.step.settings
        for name, probe in stage.module(**stage.arguments).probes(stage.seed).items():
            key = [name, stage.seed, stage.keyed_arguments, settings["code"], *settings.get("files", ())]
            yield f"_{name}", Subject(checkpoint, probe, key)


def _llc_measurements(at: Measurement, estimates: dict[str, Estimate], suffix: str) -> Iterator[Measurement]:
    for layer, estimate in estimates.items():
        row = replace(at, layer=layer, health=estimate.health, n_beta=float(estimate.n_beta), dof=estimate.dof)
        yield replace(row, metric=f"llc{suffix}", value=estimate.value, stderr=estimate.stderr)
        if len(estimate.twin):
            spread = standard_error(estimate.descent_units)
            yield replace(row, metric=f"llc_descent{suffix}", value=estimate.descent, stderr=spread)
