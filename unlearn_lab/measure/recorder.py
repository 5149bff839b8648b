"""Runs the measurers at each epoch's end, and hands their rows to the job's folder, W&B and the terminal."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unlearn_lab import terminal
from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.evaluation.scores import scores
from unlearn_lab.job.selection import save_forget_set
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.anchored_llc import AnchoredLLC
from unlearn_lab.measure.comparison import Comparison
from unlearn_lab.measure.edits import EditedLayers
from unlearn_lab.measure.evidence import SPLITS, StoredEvidence
from unlearn_lab.measure.llc import PaperLLC
from unlearn_lab.measure.losses import Losses
from unlearn_lab.measure.measurer import Measurer, Moment
from unlearn_lab.measure.metrics import Metrics
from unlearn_lab.measure.stored import Measured
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.results.folder import JobFolder
from unlearn_lab.results.table import Measurement, table_of
from unlearn_lab.tracking.run import WandbRun
from unlearn_lab.training.stage import Stage


class Recorder:
    """Records a job's results as the pipeline reports each epoch and each stage's end, in order. It trains nothing."""

    def __init__(self, splits: Splits, folder: JobFolder, wandb: WandbRun) -> None:
        self.splits, self.setup, self.job, self.folder, self.wandb = splits, splits.setup, folder.job, folder, wandb
        # The results are saved after each round, so that the quick ones do not wait for the slow.
        rounds = (Losses, PaperLLC, Metrics, Comparison), (AnchoredLLC, EditedLayers)
        self.rounds: list[list[Measurer]] = [[kind(splits) for kind in kinds] for kinds in rounds]
        self.measurers = [*itertools.chain(*self.rounds)]
        self.checkpoints: dict[str, Any] = {}
        self.latest: dict[Stage | None, Moment] = {}
        self.failed = False  # whether a measurer has raised an error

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

    def epoch(self, stage: Stage | None, end: EpochEnd) -> None:
        """Measure everything at the end of one of the stage's epochs. With no stage, the checkpoint is the base."""
        moment = self.latest[stage] = self._moment(stage, end)
        for measurers in self.rounds:
            known = len(moment.rows)
            for measurer in measurers:
                moment.rows.extend(self._measured(partial(measurer.epoch, moment)))
            for _, rows in itertools.groupby(moment.rows[known:], lambda row: (row.phase, row.epoch)):
                self._add(rows)
            if end.last and not known:
                shown = self.setup.inputs.task.scores[0]
                values = ", ".join(f"{row.split} {row.value:.3f}" for row in moment.rows if row.metric == shown)
                terminal.say(f"  {moment.label:<11} {shown}: {values}")

    def recovery_epoch(self, stage: Stage, end: EpochEnd) -> None:
        """Score an epoch of one of `recovery.tests`, on the rows that it does not train on. Epoch 0 is its start."""
        moment, split = self._moment(stage, end), stage.module.scored_on
        with moment.unless_pruned():
            self._add(map(moment.row, scores(moment.evidence.predictions(split), split, self.setup.inputs.task.scores)))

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
        splits = [stage.module.scored_on] if stage.name else [*filter(self.splits.has, SPLITS)]
        self._add(
            [replace(lost, split=split, metric=name) for split in splits for name in self.setup.inputs.task.scores]
        )
        for measurer in self.measurers:
            measurer.diverged.add(phase)

    def compare_with(self, original: Stage, retrained: Sequence[Stage]) -> None:
        """Compare every later epoch with the last checkpoints of these stages."""
        ends = []
        for stage in (original, *retrained):  # one that was measured as it trained has since moved to its place
            before, now = self.latest[stage], self._moment(stage, stage.epochs[-1])
            now.evidence.base = before.evidence.base
            ends.append(replace(now, rows=before.rows, llc=before.llc))
        for measurer in self.measurers:
            self._summarise(self._measured(partial(measurer.references, ends[0], ends[1:])))

    def conclude(self) -> None:
        for measurer in self.measurers:
            self._summarise(measurer.summary(table_of(self.folder.measurements)))

    def _measured(self, measure: Callable[[], Iterable[Measurement]]) -> list[Measurement]:
        self.failed = True
        rows, self.failed = list(measure()), False
        return rows

    def _moment(self, stage: Stage | None, end: EpochEnd) -> Moment:
        phase, repeat = (stage.name or stage.phase, stage.repeat) if stage else ("base", None)
        evidence = StoredEvidence(self.splits, Measured(end.checkpoint), phase, end.last)
        return Moment(stage, end, Measurement(phase=phase, epoch=end.epoch, repeat=repeat), evidence)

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
        root, files = self.setup.store.root, (pair for one in self.measurers for pair in one.traces.items())
        traces = {name: path.relative_to(root).as_posix() for name, path in files}
        self.folder.save(traces=traces, checkpoints=self.checkpoints)
        return kept

    def _biased(self, row: Measurement) -> bool:
        """Whether this is a test figure of a model whose forget set was chosen by its effect on the test rows."""
        after_choosing = row.phase not in ("base", "finetune") or row.against is not None
        return self.job.selects_on_test and row.split == "test" and after_choosing and row.health is None
