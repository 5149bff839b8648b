"""The phases that learn: each is a choice of rows."""

from unlearn_lab.phases.phase import Epoch, Phase


class Pretrain(Phase):
    """Makes a base from rows that no later phase sees."""

    roles = ("pretrain",)

    def epoch(self) -> Epoch:
        return self.shuffled(self.context.rows("pretrain"))


class Finetune(Phase):
    """The whole forget corpus and as many retain rows, drawn afresh each epoch."""

    def epoch(self) -> Epoch:
        forget, retain = self.context.rows("forget"), self.context.rows("retain")
        return self.shuffled(forget + retain.take(self.draw(retain, len(forget), "retain")))


class Retrain(Phase):
    """Fine-tuning with retain rows in the forget corpus's place, so that the number of updates is the same."""

    def epoch(self) -> Epoch:
        retain = self.context.rows("retain")
        return self.shuffled(retain.take(self.draw(retain, 2 * len(self.context.rows("forget")), "retain")))


class Relearn(Finetune):
    """The same mix again, from the unlearned model."""
