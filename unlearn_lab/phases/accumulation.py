"""Weights that make several small batches give the same update as the one large batch that they were cut from."""

from collections.abc import Sequence
from dataclasses import dataclass

from unlearn_lab.models.rows import Batch
from unlearn_lab.models.tasks import Count


@dataclass(frozen=True)
class Share:
    """One batch's share of an update. `parts` are its streams' batches, and `wholes` the rows of the whole update.

    A mean over rows enters the update with the weight `of_rows`. A mean over tokens needs the batch's share of the
    tokens instead, so it is first multiplied by `weight`.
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
    """A method may have copied a batch, to change its labels, so it is known by any tensor that it shares."""
    return any(batch.get(name) is column for name, column in part.items())


def size_of(batch: Batch) -> int:
    return len(next(iter(batch.values())))
