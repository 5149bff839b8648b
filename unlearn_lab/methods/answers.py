"""The base class of the methods that train on other answers to the forget questions."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from unlearn_lab.data.conversation import with_answer
from unlearn_lab.methods.method import Method
from unlearn_lab.models.rows import Batch
from unlearn_lab.phases.phase import Epoch

DIGEST = "82326b0be5ed6910"


class OtherAnswers(Method):
    """A method whose `loss` gets a third batch: the forget batch's conversations, with the last answer replaced."""

    needs_answers = True
    keeps_reference = False

    def answers(self) -> Sequence[Sequence[str]]:
        """Return this epoch's other answers, equally many for each forget row. The epoch uses each of them once."""
        raise NotImplementedError

    def epoch(self) -> Epoch:
        context, answers = self.context, self.answers()
        forget, retain, size = context.rows("forget"), context.rows("retain"), context.settings.batch_size
        asked = zip(context.documents["forget"].turns, answers, strict=True)
        conversations = [with_answer(turns, answer) for turns, own in asked for answer in own]
        others = context.encoding.answered(conversations, context.max_length)[0]
        order = self.draw(others, len(others), "forget")
        owners = np.repeat(np.arange(len(forget)), [*map(len, answers)])[order]
        return Epoch(
            ((forget, owners, size), (retain, self.draw(retain, len(others), "retain"), size), (others, order, size))
        )

    def preference(self, preferred: Batch, forget: Batch, beta: float) -> Tensor:
        """Compute the loss of direct preference optimisation (DPO).

        It is `-(2/beta) mean(logsigmoid(beta (r(preferred) - r(forget))))`, where r is `log_ratio`.
        """
        return -2 / beta * F.logsigmoid(beta * (self.log_ratio(preferred) - self.log_ratio(forget))).mean()
