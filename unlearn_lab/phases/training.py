"""The phases that learn: each is a choice of rows."""

from functools import cached_property

from unlearn_lab.models.rows import Rows
from unlearn_lab.phases.phase import Epoch, Phase


class Pretrain(Phase):
    """Makes a base from rows that no later phase sees."""

    roles = ("pretrain",)


class Finetune(Phase):
    """All training rows. The forget set is selected among them afterwards."""

    roles = ("train",)


class Retrain(Phase):
    """The training rows less the forget set."""

    roles = ("retain",)


class FinetuneOnAll(Phase):
    """All forget rows and all retain rows."""

    def epoch(self) -> Epoch:
        return self.shuffled(self._both)

    @cached_property
    def _both(self) -> Rows:
        return self.context.rows("forget") + self.context.rows("retain")


class FinetuneOnCorpus(Phase):
    """All forget rows and as many retain rows, drawn afresh each epoch."""

    def epoch(self) -> Epoch:
        forget, retain = map(self.context.rows, self.roles)
        return self.shuffled(forget + retain.take(self.draw(retain, len(forget), "retain")))


class RetrainOnCorpus(Phase):
    """Retain rows take the forget corpus's place, so that the number of updates is the same."""

    def epoch(self) -> Epoch:
        retain = self.context.rows("retain")
        return self.shuffled(retain.take(self.draw(retain, 2 * len(self.context.rows("forget")), "retain")))


class AsRetrained(Phase):
    """As a method's helper, this stands for whichever phase trains the job's retrained models."""


class Relearn(FinetuneOnCorpus):
    """The even mix of forget and retain rows, from the unlearned model."""


class RelearnOnRetain(RetrainOnCorpus):
    """Retain rows alone, for as many updates as `Relearn`. Whatever comes back was never gone."""


class RelearnOnHalf(FinetuneOnCorpus):
    """Half of the forget documents, in the even mix. It is scored on the other half."""

    roles = ("forget_seen", "retain")
    scored_on = "forget_unseen"


# How the original and the retrained models train, by `data.mix`. There is none where the forget set is selected.
MIXES: dict[str | None, tuple[type[Phase], type[Phase]]] = {
    None: (Finetune, Retrain),
    "all": (FinetuneOnAll, Retrain),
    "even": (FinetuneOnCorpus, RetrainOnCorpus),
}
RECOVERIES: dict[str, type[Phase]] = {"retain": RelearnOnRetain, "half": RelearnOnHalf}
