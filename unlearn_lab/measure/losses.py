"""Measures each split's loss, a classifier's accuracy and F1, and how soon relearning brings the loss back."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from unlearn_lab.evaluation.recovery import epochs_to_recover
from unlearn_lab.evaluation.scores import scores
from unlearn_lab.measure.measurer import Measurer, Moment
from unlearn_lab.results.table import Measurement, at_phase_end


class Losses(Measurer):
    def epoch(self, moment: Moment) -> Iterator[Measurement]:
        yield from (replace(moment.at, metric=metric, value=value) for metric, value in moment.end.notes.items())
        for split in moment.evidence.splits:
            for suffix, model in moment.models(split):
                with moment.unless_pruned():
                    evidence = replace(moment.evidence, subject=model) if suffix else moment.evidence
                    for score in scores(evidence.predictions(split), split, self.setup.inputs.task.scores):
                        yield moment.row(replace(score, metric=score.metric + suffix))

    def summary(self, table: pd.DataFrame) -> Iterator[Measurement]:
        """Yield the epochs of relearning until the forget loss is the original's again, if no epoch is missing."""
        is_loss = (table.metric == "loss") & (table.split == "forget")
        relearned, ends = table[is_loss & (table.phase == "relearn")], table[is_loss & at_phase_end(table)]
        if len(relearned) == relearned.epoch.max() and not math.isnan(relearned.value.iloc[-1]):
            original, unlearned = (ends.value[ends.phase == phase].item() for phase in ("finetune", "unlearn"))
            epochs = epochs_to_recover(original, [unlearned, *relearned.value], self.job.recovery.tolerance)
            at = Measurement(phase="relearn", epoch=len(relearned), split="forget", metric="epochs_to_recover")
            yield replace(at, health="not_reached") if epochs is None else replace(at, value=epochs)
