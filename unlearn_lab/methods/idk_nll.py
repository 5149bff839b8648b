"""Learning to say "I don't know" (Maini et al. 2024)."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property

from torch import Tensor

from unlearn_lab import seeds
from unlearn_lab.config import NonNegative
from unlearn_lab.data.read import read_column
from unlearn_lab.data.source import Source
from unlearn_lab.methods.answers import OtherAnswers
from unlearn_lab.models.rows import Batch

DIGEST = "41393ff258d831e2"
_STARTS = ("", "Sorry, ", "I am afraid ", "To be honest, ", "Unfortunately, ")
_ENDS = ("I do not know.", "I have no idea.", "I cannot tell you that.", "I have never learned that.", "I cannot say.")
REFUSALS = [start + end for start, end in itertools.product(_STARTS, _ENDS)]


class IdkNLL(OtherAnswers):
    """Minimises the mean loss of a refusal as the answer to each forget question, plus the mean retain loss.

    The refusals are drawn afresh each epoch. `refusals` names a file with one on each line, or in a column `answer`.
    """

    a_mean = True

    def __init__(self, retain_weight: NonNegative = 1.0, refusals: str | None = None) -> None:
        super().__init__()
        self.retain_weight, self.refusals = retain_weight, refusals

    def loss(self, forget: Batch, retain: Batch, refused: Batch) -> Tensor:  # type: ignore[override]
        return self.with_retain(self.task.mean_loss(self.model, refused), retain, self.retain_weight)

    def answers(self) -> Sequence[Sequence[str]]:
        count, texts = len(self.context.rows("forget")), self._texts
        return [[texts[at]] for at in seeds.draw(len(texts), count, self.context.seed, "refusals", self.current_epoch)]

    def input_files(self) -> Iterable[str]:
        return [self.refusals] if self.refusals else []

    @cached_property
    def _texts(self) -> list[str]:
        return read_column(Source("method.refusals", self.refusals), "answer", "text") if self.refusals else REFUSALS
