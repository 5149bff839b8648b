"""The phases that learn rather than unlearn. They differ only in the rows that they train on."""

from functools import cached_property
from typing import Any

from unlearn_lab.models.rows import Rows
from unlearn_lab.phases.phase import Epoch, Phase


class Pretrain(Phase):
    """Trains a base model on rows that no later phase sees."""

    roles = ("pretrain",)


class Finetune(Phase):
    """Trains on all training rows. The forget set is selected among them afterwards."""

    roles = ("train",)


class Retrain(Phase):
    """Trains on the retain rows, which are the training rows without the forget set."""

    roles = ("retain",)


class FinetuneOnAll(Phase):
    """Trains on all forget rows and all retain rows."""

    def epoch(self) -> Epoch:
        return self.shuffled(self._both)

    @cached_property
    def _both(self) -> Rows:
        return self.context.rows("forget") + self.context.rows("retain")


class FinetuneOnCorpus(Phase):
    """Trains on an even mix: all forget rows, and as many retain rows, drawn afresh each epoch."""

    def epoch(self) -> Epoch:
        forget, retain = map(self.context.rows, self.roles)
        return self.shuffled(forget + retain.take(self.draw(retain, len(forget), "retain")))


class RetrainOnCorpus(Phase):
    """Trains on retain rows alone, twice as many as there are forget rows, to match `FinetuneOnCorpus`'s updates."""

    def epoch(self) -> Epoch:
        retain = self.context.rows("retain")
        return self.shuffled(retain.take(self.draw(retain, 2 * len(self.context.rows("forget")), "retain")))


class AsRetrained(Phase):
    """A placeholder in a method's `helpers` for whichever phase trains the job's retrained models."""


class Untrained(Phase):
    """A helper that is the base itself."""

    roles, takes_steps, moves = ("forget",), False, False

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return None

    def epoch(self) -> Epoch:
        return self.shuffled(self.context.rows("forget").take([0]))

    def finished(self) -> bool:
        return True


class Relearn(FinetuneOnCorpus):
    """Trains the unlearned model on the even mix of forget and retain rows."""


class RelearnOnRetain(RetrainOnCorpus):
    """Trains on retain rows alone, for as many updates as `Relearn`. Whatever comes back was never gone."""


class RelearnOnHalf(FinetuneOnCorpus):
    """Trains on half of the forget documents and as many retain rows, and is scored on the other half."""

    version = 2
    roles = ("forget_seen", "retain")
    scored_on = "forget_unseen"


# The phases that train the original and the retrained models, by `data.mix`, which is None for a selected forget set.
MIXES: dict[str | None, tuple[type[Phase], type[Phase]]] = {
    None: (Finetune, Retrain),
    "all": (FinetuneOnAll, Retrain),
    "even": (FinetuneOnCorpus, RetrainOnCorpus),
}
RECOVERIES: dict[str, type[Phase]] = {"retain": RelearnOnRetain, "half": RelearnOnHalf}
