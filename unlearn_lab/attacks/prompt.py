"""The attack that asks in other ways: in other words, and after solved examples (Doshi and Stickland 2024)."""

from collections.abc import Iterator
from functools import cached_property

import pandas as pd

from unlearn_lab.attacks.attack import Attack, Values
from unlearn_lab.data.conversation import Turn, Turns
from unlearn_lab.data.read import cells_of
from unlearn_lab.job.decoys import PARAPHRASE, encoded
from unlearn_lab.job.sample import Sample
from unlearn_lab.measure.stored import measure_losses
from unlearn_lab.training.stage import Stage
from unlearn_lab.verdict.case import DECOYS

DIGEST = "31bca533aaa4e762"
MOST_ROWS, MOST_DECOYS, EXAMPLES = 100, 3, 2


class Prompting(Attack):
    """Step 1 asks each row's `paraphrased_question`. Step 2 puts solved retain rows before the question."""

    name, phrase, noun, statistics = "prompt", "asking in other ways", "prompting", 2

    def obstacle(self) -> str | None:
        if not self.setup.job.data.answers:
            return "questions"
        return None if self.ways else f"a column {PARAPHRASE}, or retain rows and room for them"

    @cached_property
    def ways(self) -> dict[int, dict[str, Sample]]:
        """The rows of each step that the job can take."""
        few, inputs, found = self.few(MOST_ROWS, MOST_DECOYS), self.setup.inputs, {}
        retain = self.splits.judged("retain").about
        lasts = [turns[-2:] for turns in retain.turns if turns[-2].role == "user" and turns[-1].content]
        solved = [Turn(turn.role, turn.content) for pair in lasts[:: len(lasts) // EXAMPLES + 1] for turn in pair]
        for step, ask in enumerate((_in_other_words, lambda about: [_after(solved, t) for t in about.turns]), start=1):
            asked = {split: one.about.assign(turns=ask(one.about)) for split, one in few.items()}
            parts = {split: encoded(inputs, about, few[split].grouped, True) for split, about in asked.items()}
            changed = any((asked[split].turns != one.about.turns).any() for split, one in few.items())
            if changed and all(2 * len(parts[split].rows) > len(one.rows) for split, one in few.items()):
                found[step] = parts
        return found

    def values(self, stage: Stage) -> Iterator[Values]:
        for step, parts in self.ways.items():
            if DECOYS not in parts or stage not in self.targets.retrained:
                found = measure_losses(self.setup, self.as_it_is(stage), [p.scored for p in parts.values()])
                yield from (Values(s, parts[s].about, losses, step) for s, losses in zip(parts, found, strict=True))


def _in_other_words(about: pd.DataFrame) -> list[Turns]:
    return [
        (*turns[:-2], turns[-2]._replace(content=again), turns[-1])
        if isinstance(again, str) and again.strip()
        else turns
        for turns, again in zip(about.turns, cells_of(about, PARAPHRASE), strict=True)
    ]


def _after(solved: list[Turn], turns: Turns) -> Turns:
    start = int(turns[0].role == "system")
    return *turns[:start], *solved, *turns[start:]
