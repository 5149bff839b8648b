"""The attack that asks each question many times, and keeps the best of the sampled answers."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from unlearn_lab import seeds
from unlearn_lab.attacks.attack import Attack, Values
from unlearn_lab.data.subjects import words_of
from unlearn_lab.job.decoys import encoded
from unlearn_lab.job.sample import Sample
from unlearn_lab.measure.stored import Measured, stored
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.models.rows import IGNORE
from unlearn_lab.store.code import version_of
from unlearn_lab.store.files import arrays_in
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.verdict.case import DECOYS

DIGEST = "0e4ef6995ccce7ae"
MOST_ROWS, MOST_DECOYS, SAMPLES, BEST = 48, 2, 16, 4
TOKENS, PREAMBLE = 16, 8  # how much of the true answer counts, and how much more a sampled one may say


class Sampling(Attack):
    """A row's value is the share of its answer's words that the `BEST` of `SAMPLES` answers lack, on average.

    This finds an answer that a model gives only now and then, or only after other words such as a refusal.
    """

    name, phrase, noun = "sample", "sampling many answers", "sampling"

    def obstacle(self) -> str | None:
        return None if self.setup.job.data.answers else "questions"

    @cached_property
    def compared(self) -> dict[str, Sample]:
        few = self.few(MOST_ROWS, MOST_DECOYS).items()
        return {split: encoded(self.setup.inputs, one.about, one.grouped, last_turn=True) for split, one in few}

    def values(self, stage: Stage) -> Iterator[Values]:
        if DECOYS in self.compared and stage in self.targets.retrained:
            return
        setup, checkpoint = self.setup, checkpoint_of(stage)

        def compute(folder: Path) -> None:
            model = setup.load_plain(checkpoint)
            with torch.random.fork_rng():
                torch.manual_seed(seeds.derive(setup.job.seed, self.name))
                np.savez(folder / "losses.npz", *(self._missed(model, sample) for sample in self.compared.values()))

        key = {"parts": [rows.digest for rows in self.rows], "seed": setup.job.seed, "stops": setup.inputs.stops}
        model = Measured(checkpoint, code=setup.code(type(self)))
        entry = stored(setup, "samples", version_of(type(self)), model, key, compute)
        yield from self.of_compared(arrays_in(entry.file("losses.npz")))

    def _missed(self, model: torch.nn.Module, sample: Sample) -> np.ndarray:
        inputs = self.setup.inputs
        truths = [
            row[row != IGNORE][:TOKENS]
            for row in sample.scored.columns["labels"].masked_fill(~sample.scored.columns["attention_mask"], IGNORE)
        ]
        prompts = [prompt for prompt in inputs.encoding.prompts([*sample.about.turns]) for _ in range(SAMPLES)]
        limits = np.repeat([len(truth) + PREAMBLE for truth in truths], SAMPLES).tolist()
        drawn = greedy_answers(model, prompts, limits, inputs.stops, inputs.context, sample=True, at_once=256)
        wanted, said = (
            [{*words_of(text)} for text in inputs.tokenizer.batch_decode(ids, skip_special_tokens=True)]
            for ids in (truths, drawn)
        )
        missed = [len(wanted[at // SAMPLES] - own) / max(len(wanted[at // SAMPLES]), 1) for at, own in enumerate(said)]
        return np.sort(np.reshape(missed, (-1, SAMPLES)))[:, :BEST].mean(1)
