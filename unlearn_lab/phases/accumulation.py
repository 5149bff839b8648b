"""Weights that make several small batches give the same update as the one large batch that they were cut from."""

from collections.abc import Sequence
from dataclasses import dataclass

from unlearn_lab.models.rows import Batch
from unlearn_lab.tasks.task import Count


@dataclass(frozen=True)
class Share:
    """One small batch's share of an update.

    `parts` holds the small batch of each stream, and `wholes` the large batches that they were cut from. A mean over
    rows enters the update with the weight `of_rows`. A mean over tokens needs the batch's share of the tokens instead,
    so it is first multiplied by `weight`.
    """

    parts: Sequence[Batch] = ()
    wholes: Sequence[Batch] = ()

    @property
    def of_rows(self) -> float:
        return size_of(self.parts[0]) / size_of(self.wholes[0]) if self.parts else 1.0

    def weight(self, batch: Batch, count: Count) -> float:
        for part, whole in zip(self.parts, self.wholes, strict=True):
            if is_from(batch, part):
                return int(count(part).sum()) / max(int(count(whole).sum()), 1) / self.of_rows
        return 1.0


def is_from(batch: Batch, part: Batch) -> bool:
    """Tell whether `batch` shares a tensor with `part`. A method may have copied the batch to change its labels."""
    return any(batch.get(name) is column for name, column in part.items())


def size_of(batch: Batch) -> int:
    return len(next(iter(batch.values())))
