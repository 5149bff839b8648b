"""Runs the functions under the setting `metrics`, which may be a user's own."""

from collections.abc import Iterable, Iterator, Sequence

from unlearn_lab.errors import UserError
from unlearn_lab.evaluation.metric import Score
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.evidence import StoredEvidence
from unlearn_lab.measure.measurer import Measurer, Moment
from unlearn_lab.results.table import Measurement, is_ours
from unlearn_lab.store.files import write_json


class Metrics(Measurer):
    def __init__(self, splits: Splits) -> None:
        super().__init__(splits)
        self.owners: dict[tuple[str | None, ...], str] = {}  # which of the job's metrics yields each score
        self.base: StoredEvidence | None = None
        self.retrained: list[StoredEvidence] = []

    def epoch(self, moment: Moment) -> Iterator[Measurement]:
        moment.evidence.base, moment.evidence.retrained = self.base, self.retrained
        for name in () if any(row.metric == "loss" and row.health for row in moment.rows) else self.setup.metrics:
            with moment.unless_pruned():
                yield from list(self._metric(name, moment))
        self.base = self.base if moment.stage else moment.evidence

    def references(self, original: Moment, retrained: Sequence[Moment]) -> Iterator[Measurement]:
        """Run the metrics again at these models' ends, for those that need retrained models."""
        self.retrained = [moment.evidence for moment in retrained]
        for moment in (original, *retrained):
            moment.evidence.retrained = [other for other in self.retrained if other is not moment.evidence]
            known = {(row.metric, row.split, row.against) for row in moment.rows}
            rows = (row for name in self.setup.metrics for row in self._metric(name, moment))
            yield from (row for row in rows if (row.metric, row.split, row.against) not in known)

    def _metric(self, name: str, moment: Moment) -> Iterator[Measurement]:
        found, at, files = self.setup.metrics[name](moment.evidence), moment.at, moment.evidence.benchmark.files
        for score in found if isinstance(found, Iterable) else [found]:
            if not isinstance(score, Score):
                raise UserError(f"metrics.{name} must yield Scores, and gave a {type(score).__name__}.")
            owner = self.owners.setdefault((score.metric, score.split, score.against), name)
            if owner != name or is_ours(score.metric, self.setup.inputs.task.scores):
                other = "the pipeline" if owner == name else f"metrics.{owner}"
                raise UserError(f"metrics.{name} yields a score named {score.metric}, and so does {other}. Rename it.")
            yield moment.row(score)
        while files:
            file, content = files.popitem()
            (folder := self.job.folder / f"{at.phase}{f'_{at.repeat}' if at.repeat else ''}").mkdir(exist_ok=True)
            write_json(folder / file, content)
