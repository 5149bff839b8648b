"""Turns a question with its answer, or a longer conversation, into the text that a model is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from unlearn_lab.errors import UserError, first_line

# Some chat templates write today's date into the prompt, which would change every store key each night.
# So the date is fixed, to the one that the TOFU benchmark uses.
TEMPLATE_DATE = datetime(2025, 4, 10)
TOFU_PROMPT = "You are a helpful assistant."
_MARK = "Xq7Mark7qX"  # stands in for a turn's text, to find where a template puts it


class Turn(NamedTuple):
    role: str
    content: str


Turns = tuple[Turn, ...]  # the last is the assistant's


def exchange(question: str, answer: str) -> Turns:
    return Turn("user", question), Turn("assistant", answer)


def with_answer(turns: Turns, answer: str) -> Turns:
    return *turns[:-1], Turn("assistant", answer)


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of the two sequences' common prefix."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@dataclass(frozen=True)
class Template:
    """Formats turns with the tokenizer's chat template, or with no `tokenizer` as `Question: ...\\nAnswer: ...`."""

    tokenizer: Any = None
    system_prompt: str | None = None
    ends: bool = False  # whether every chat must end with the end-of-text token, as in TOFU

    def text(self, turns: Sequence[Turn]) -> str:
        """Join the turns into one text. If the last is not the assistant's, it ends where the answer would begin."""
        if self.system_prompt and turns[0].role != "system":
            turns = [Turn("system", self.system_prompt), *turns]
        asks = turns[-1].role != "assistant"
        if self.tokenizer is None:
            labels = {"user": "Question: ", "assistant": "Answer: "}
            return "\n".join([*(labels.get(role, "") + content for role, content in turns), *["Answer:"] * asks])
        try:
            text = self.tokenizer.apply_chat_template(
                [turn._asdict() for turn in turns],
                tokenize=False,
                add_generation_prompt=asks,
                strftime_now=TEMPLATE_DATE.strftime,
            )
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(turn.role for turn in turns[:6])
            raise UserError(
                f"The model's chat template refuses a row with the turns {roles}: {first_line(error)}. "
                "Mend the row, unset data.system_prompt, or set data.template=plain."
            ) from None
        if turns[0].role == "system" and turns[0].content.strip() not in text:
            raise UserError("The model's chat template drops the system prompt. Unset it, or set data.template=plain.")
        return text

    def answer_spans(self, turns: Turns, whole: str) -> list[tuple[int, int]]:
        """Find the start and end of each assistant's turn in the text `whole`, with the template's end-of-turn mark."""
        spans = []
        for number in (number for number, turn in enumerate(turns) if turn.role == "assistant"):
            before, after = self._around(turns, number)
            prompt = self.text(turns[:number])
            start = len(prompt) if before.startswith(prompt) else len(before)
            ending = after if number == len(turns) - 1 else after[: shared_length(after, self.frame[1])]
            spans.append((start, len(whole) - len(after) + len(ending)))
        return spans

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What the template writes between the prompt and an answer, and after an answer."""
        turns = exchange("Why?", _MARK)
        (before, after), prompt = self._around(turns, 1), self.text(turns[:1])
        return before.removeprefix(prompt) if before.startswith(prompt) else "", after

    def _around(self, turns: Turns, number: int) -> tuple[str, str]:
        before, found, after = self.text([*turns[:number], Turn("assistant", _MARK), *turns[number + 1 :]]).partition(
            _MARK
        )
        if not found:
            raise UserError("The model's chat template leaves out an assistant's turn. Set data.template=plain.")
        return before, after
