"""Turns a question with its answer, or a longer conversation, into the text that a model is given."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from unlearn_lab.errors import UserError, first_line, notify

# Some chat templates write today's date into the prompt, which would change every store key each night.
# So the date is fixed, to the one that the TOFU benchmark uses.
TEMPLATE_DATE = datetime(2025, 4, 10)
TOFU_PROMPT = "You are a helpful assistant."
PLAIN = "Question: {question}\nAnswer: {answer}"
_SAID = ("reasoning_content", "reasoning", "thinking", "tool_calls")  # the fields in which an assistant says more
_MARK = "Xq7Mark7qX"  # stands in for a turn's text, to find where a template puts it


class Turn(NamedTuple):
    """One turn. Its `fields` and its row's `options` are JSON, so that turns can be hashed and compared."""

    role: str
    content: str
    fields: str = "{}"  # the message's other fields, such as `reasoning_content` and `tool_calls`
    options: str = "{}"  # the row's arguments for the chat template, such as `tools`
    given: bool = False  # whether it is an assistant's turn that is only context, and no target

    @property
    def message(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content} | json.loads(self.fields)

    @property
    def beside(self) -> str:
        """What the turn says outside its content: its reasoning, and its tool calls."""
        message, texts = self.message, list[str]()
        _with_texts([message.get(name) for name in _SAID], lambda text: texts.append(text))
        return " ".join(filter(None, texts))

    def changed(self, change: Callable[[str], str]) -> "Turn":
        """Apply `change` to all of the turn's own text."""
        fields = json.dumps(_with_texts(json.loads(self.fields), change))
        return self._replace(content=change(self.content), fields=fields)


Turns = tuple[Turn, ...]  # the last is the assistant's


def exchange(question: str, answer: str) -> Turns:
    return Turn("user", question), Turn("assistant", answer)


def with_answer(turns: Turns, answer: str) -> Turns:
    return *turns[:-1], Turn("assistant", answer, options=turns[-1].options)


def _with_texts(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _with_texts(own, change) for name, own in value.items()}
    if isinstance(value, list):
        return [_with_texts(own, change) for own in value]
    return change(value) if isinstance(value, str) else value


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of the two sequences' common prefix."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@dataclass(frozen=True)
class Template:
    """Formats turns with the tokenizer's chat template and its `arguments`, or with no `tokenizer` in the `form`."""

    tokenizer: Any = None
    system_prompt: str | None = None
    ends: bool = False  # whether every chat must end with the end-of-text token, as in TOFU
    form: str = PLAIN
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def text(self, turns: Sequence[Turn]) -> str:
        """Join the turns into one text. If the last is not the assistant's, it ends where the answer would begin."""
        turns = self._with_system(turns)
        if self.tokenizer is None:
            return self._in_form(turns)
        text = self._applied(turns, tokenize=False, add_generation_prompt=turns[-1].role != "assistant")
        if turns[0].role == "system" and turns[0].content.strip() not in text:
            raise UserError("The model's chat template drops the system prompt. Unset it, or set data.template=plain.")
        return text

    def marked(self, turns: Turns) -> list[int] | None:
        """Return transformers' mask of the assistant's tokens, or None if the template does not mark any."""
        if self.tokenizer is None or self.ends:
            return None
        source = self.tokenizer.get_chat_template(tools=json.loads(turns[-1].options).get("tools"))
        if not re.search(r"\{%-?\s*generation\s*-?%\}", source):
            return None
        found = self._applied(self._with_system(turns), return_dict=True, return_assistant_tokens_mask=True)
        return found["assistant_masks"] if any(found["assistant_masks"]) else None

    def answer_spans(self, turns: Turns, whole: str) -> list[tuple[int, int]]:
        """Find the start and end of each assistant's turn in the text `whole`, with the template's end-of-turn mark."""
        spans = []
        for number in (number for number, turn in enumerate(turns) if turn.role == "assistant"):
            prompt = self.text(turns[:number])
            if self.tokenizer is not None and turns[number].beside:
                spans.append(self._span_of_several_parts(turns, number, prompt, whole))
                continue
            before, after = self._around(turns, number)
            start = len(prompt) if before.startswith(prompt) else len(before)
            ending = after if number == len(turns) - 1 else after[: shared_length(after, self.frame[1])]
            spans.append((start, len(whole) - len(after) + len(ending)))
        return spans

    def _span_of_several_parts(self, turns: Turns, number: int, prompt: str, whole: str) -> tuple[int, int]:
        """Find a turn with reasoning or tool calls. It starts where the text parts from that with a bare turn."""
        start = len(prompt)
        if not whole.startswith(prompt):
            later = itertools.dropwhile(lambda turn: turn.role != "user", turns[number + 1 :])
            start = shared_length(whole, self.text([*with_answer(turns[: number + 1], _MARK), *later]))
        if whole.startswith(so_far := self.text(turns[: number + 1])):
            return start, len(so_far)
        # The template writes a last turn differently, so this one ends with the first mark that ends an earlier turn.
        after = self._around((*exchange("Why?", ""), *exchange("How?", "So.")), 1)[1]
        ending = after[: shared_length(after, self.frame[1])]
        if not ending.strip() or (end := whole.find(ending, start)) < 0:
            raise UserError("Cannot tell where a turn ends in the chat template. Mark it with {% generation %}.")
        return start, end + len(ending)

    def _with_system(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        lacks = self.system_prompt and turns[0].role != "system"
        return [Turn("system", self.system_prompt or ""), *turns] if lacks else turns

    def _in_form(self, turns: Sequence[Turn]) -> str:
        head, middle, tail = re.split(r"\{question\}|\{answer\}", self.form)
        text = ""
        for turn in turns:
            if turn.role == "tool" or "tool_calls" in turn.message:
                raise UserError(
                    "A row has tool calls, which need a model with a chat template, and data.template=auto."
                )
            if turn.beside or turn.options != "{}":
                notify("With no chat template, the model is given neither the rows' reasoning nor their tools.")
            if turn.role == "assistant":
                text += middle + turn.content + tail
            else:
                text += "\n" * (text[-1:] not in ("", "\n")) + head * (turn.role == "user") + turn.content
        return text if turns[-1].role == "assistant" else text + middle.rstrip(" ")

    def _applied(self, turns: Sequence[Turn], **options: Any) -> Any:
        options = {"strftime_now": TEMPLATE_DATE.strftime, **self.arguments} | json.loads(turns[-1].options) | options
        try:
            return self.tokenizer.apply_chat_template([turn.message for turn in turns], **options)
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(turn.role for turn in turns[:6])
            raise UserError(
                f"The model's chat template refuses a row with the turns {roles}: {first_line(error)}. "
                "Mend the row, unset data.system_prompt, or set data.template=plain."
            ) from None

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What the template writes between the prompt and an answer, and after an answer."""
        turns = exchange("Why?", _MARK)
        (before, after), prompt = self._around(turns, 1), self.text(turns[:1])
        return before.removeprefix(prompt) if before.startswith(prompt) else "", after

    def _around(self, turns: Turns, number: int) -> tuple[str, str]:
        marked = [*turns[:number], turns[number]._replace(content=_MARK), *turns[number + 1 :]]
        before, found, after = self.text(marked).partition(_MARK)
        if not found:
            raise UserError("The model's chat template leaves out an assistant's turn. Set data.template=plain.")
        return before, after
