"""Alternate preference optimisation (Mekala et al. 2025)."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unlearn_lab import seeds
from unlearn_lab.config import NonNegative, Positive
from unlearn_lab.config.base import Count
from unlearn_lab.data.conversation import exchange
from unlearn_lab.errors import UserError, notify
from unlearn_lab.methods.answers import OtherAnswers
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.models.limits import context_length
from unlearn_lab.models.rows import Batch

DIGEST = "2478040a3dba6f7b"
PROMPT = (
    "Here is a question, and its true answer.\n{question}\n{answer}\n"
    "Write another answer in the same style, in which every fact is changed. Give only that answer."
)


class AltPO(OtherAnswers):
    """Minimises the direct preference (DPO) loss of a plausible false answer over the true one, plus the retain loss.

    The original writes `samples` false answers to each question, at temperature 1. Where it writes nothing, or repeats
    the true answer, the answer to another forget question stands in.
    """

    a_mean = True

    def __init__(
        self,
        beta: Positive = 0.1,
        retain_weight: NonNegative = 1.0,
        samples: Count = 5,
        max_new_tokens: Count = 200,
        prompt: str | None = None,
    ) -> None:
        super().__init__()
        self.beta, self.retain_weight, self.samples = beta, retain_weight, samples
        self.max_new_tokens, self.prompt = max_new_tokens, prompt or PROMPT
        self.false: list[list[str]] = []

    def loss(self, forget: Batch, retain: Batch, false: Batch) -> Tensor:  # type: ignore[override]
        return self.with_retain(self.preference(false, forget, self.beta), retain, self.retain_weight)

    def answers(self) -> Sequence[Sequence[str]]:
        if not self.false:
            rows = self.context.documents["forget"]
            pairs = [*zip(rows.question, rows.answer, strict=True)]
            found = self._false_answers([*dict.fromkeys(pairs)])
            self.false = [found[pair] for pair in pairs]
        return self.false

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["false answers"] = self.false

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.false = checkpoint["false answers"]

    def _false_answers(self, pairs: list[tuple[str, str]]) -> dict[tuple[str, str], list[str]]:
        written, found, repeats = iter(self._written(pairs)), {}, 0
        for number, (question, true) in enumerate(pairs):
            own = [next(written) for _ in range(self.samples)]
            useless = [not text or true.casefold() in text.casefold() for text in own]
            others = [answer for _, answer in pairs if answer != true] or ["That is not so."]
            drawn = seeds.draw(len(others), len(own), self.context.seed, "stand-ins", number)
            found[question, true] = [
                others[at] if bad else text for text, bad, at in zip(own, useless, drawn, strict=True)
            ]
            repeats += sum(useless)
        if repeats:
            notify(
                f"{repeats:,} of AltPO's {len(pairs) * self.samples:,} false answers were empty or held the true one, "
                "so other questions' answers stand in. The model may be too small to follow method.prompt."
            )
        return found

    def _written(self, pairs: list[tuple[str, str]]) -> list[str]:
        assert self.context.load_saved
        model, encoding = self.context.load_saved().to(self.device), self.context.encoding
        filled = [re.sub(r"\{(question|answer)\}", lambda m: pair[m[1] == "answer"], self.prompt) for pair in pairs]  # noqa: B023
        prompts = [
            ids for ids in encoding.prompts([exchange(text, "") for text in filled]) for _ in range(self.samples)
        ]
        if (context := context_length(model)) and max(map(len, prompts)) >= context:
            raise UserError(f"AltPO's prompt leaves no room in the model's {context} positions. Shorten method.prompt.")
        with torch.random.fork_rng(devices=[self.device.index] if self.device.type == "cuda" else []):
            torch.manual_seed(seeds.derive(self.context.seed, "false answers"))
            found = greedy_answers(
                model, prompts, [self.max_new_tokens] * len(prompts), encoding.stops, context, sample=True
            )
        return [text.strip() for text in self.tokenizer.batch_decode(found, skip_special_tokens=True)]
