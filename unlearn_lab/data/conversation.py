"""Turns a question with its answer, or a longer conversation, into the text that a model is given."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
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
        return " ".join(filter(None, _texts_in([self.message.get(name) for name in _SAID])))

    def changed(self, change: Callable[[str], str]) -> "Turn":
        """Apply `change` to all of the turn's own text."""
        fields = json.dumps(_with_texts(json.loads(self.fields), change))
        return self._replace(content=change(self.content), fields=fields)


Turns = tuple[Turn, ...]  # the last is the assistant's


def exchange(question: str, answer: str) -> Turns:
    return Turn("user", question), Turn("assistant", answer)


def with_answer(turns: Turns, answer: str) -> Turns:
    return *turns[:-1], Turn("assistant", answer, options=turns[-1].options)


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for own in (value.values() if isinstance(value, dict) else value) for text in _texts_in(own)]
    return [] if value is None else [str(value)]


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_texts(own, change) for name, own in value.items()}
    if isinstance(value, list):
        return [_with_texts(own, change) for own in value]
    if type(value) is int and (other := change(str(value))).lstrip("-").isdecimal():
        return int(other)
    return change(value) if isinstance(value, str) else value


@lru_cache(maxsize=8)
def _dated(template: str) -> str:
    """Write `TEMPLATE_DATE` into a chat template wherever it asks for today's date."""
    asking = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(asking, lambda found: json.dumps(TEMPLATE_DATE.strftime(found[2])), template)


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
            if turns[0].content == self.system_prompt:
                raise UserError(
                    "The model's chat template drops the system prompt. Set data.system_prompt='', or "
                    "data.template=plain."
                )
            notify("The model's chat template drops the system turn of some rows, as it does in transformers.")
        return text

    def drops_reasoning(self, turns: Turns) -> bool:
        """Tell whether the text lacks the reasoning of any turn that is a target."""
        said = _texts_in([turn.message.get(name) for turn in turns if not turn.given for name in _SAID[:-1]])
        text = self.text(turns) if said else ""
        return any(own.strip() not in text for own in said)

    def marked(self, turns: Turns) -> list[int] | None:
        """Return transformers' mask of the assistant's tokens, or None if the template does not mark any."""
        if self.tokenizer is None or self.ends:
            return None
        if not re.search(r"\{%-?\s*generation\s*-?%\}", self._source(turns)):
            return None
        found = self._applied(self._with_system(turns), return_dict=True, return_assistant_tokens_mask=True)
        return found["assistant_masks"] if any(found["assistant_masks"]) else None

    def answer_spans(self, turns: Turns, whole: str) -> list[tuple[int, int]]:
        """Find the start and end of each assistant's turn in the text `whole`, with the template's end-of-turn mark."""
        spans = []
        for number in (number for number, turn in enumerate(turns) if turn.role == "assistant"):
            find = self._span_of_several_parts if self.tokenizer is not None and turns[number].beside else self._span
            spans.append(find(turns, number, self.text(turns[:number]), whole))
        return spans

    def _span(self, turns: Turns, number: int, prompt: str, whole: str) -> tuple[int, int]:
        before, after = self._around(turns, number)
        start = shared_length(prompt, whole) if before.startswith(prompt) else len(before)
        return start, len(whole) - len(after) + len(after if number == len(turns) - 1 else self._ending(after))

    def _span_of_several_parts(self, turns: Turns, number: int, prompt: str, whole: str) -> tuple[int, int]:
        """Find a turn with reasoning or tool calls.

        It starts where the text parts from that with a bare turn, and ends with the last end mark before the next turn.
        """
        start = len(prompt)
        if not whole.startswith(prompt):
            later = itertools.dropwhile(lambda turn: turn.role != "user", turns[number + 1 :])
            start = shared_length(whole, self.text([*with_answer(turns[: number + 1], _MARK), *later]))
        if whole.startswith(so_far := self.text(turns[: number + 1])):
            return start, len(so_far)
        following = [*turns[: number + 1], turns[number + 1]._replace(content=_MARK), *turns[number + 2 :]]
        limit = shared_length(whole, self.text(following))
        usual = self._ending(self._around((*exchange("Why?", ""), *exchange("How?", "So.")), 1)[1])
        endings = {usual, *(mark for mark in self._marks if so_far.endswith(mark))}
        ends = [at + len(one) for one in endings if one.strip() and (at := whole.rfind(one, start, limit)) >= 0]
        if not ends or limit == len(whole):
            raise UserError("Cannot tell where a turn ends in the chat template. Mark it with {% generation %}.")
        return start, max(ends)

    def _ending(self, after: str) -> str:
        """Take the mark that ends an earlier turn from what follows its text. A last turn may have another mark."""
        shared = after[: shared_length(after, self.frame[1])]
        return max([shared, *(mark for mark in self._marks if after.startswith(mark))], key=len)

    @cached_property
    def _marks(self) -> list[str]:
        return [] if self.tokenizer is None else [*filter(str.strip, self.tokenizer.get_added_vocab())]

    def _with_system(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        lacks = self.system_prompt and turns[0].role != "system"
        return [Turn("system", self.system_prompt or ""), *turns] if lacks else turns

    def _in_form(self, turns: Sequence[Turn]) -> str:
        head, middle, tail = re.split(r"\{question\}|\{answer\}", self.form)
        text = ""
        for turn in turns:
            if turn.role == "tool" or "tool_calls" in turn.message:
                raise UserError("A row has tool calls, which only a chat template that knows tools can write out.")
            if turn.options != "{}":
                notify("With no chat template, the model is not given the rows' tools or template arguments.")
            if turn.role == "assistant":
                text += middle + turn.content + tail
            else:
                text += (
                    "\n" * bool(text and not (tail.endswith("\n") and text.endswith(tail)))
                    + head * (turn.role == "user")
                    + turn.content
                )
        return text if turns[-1].role == "assistant" else text + middle.rstrip(" ")

    def _source(self, turns: Sequence[Turn]) -> str:
        return _dated(self.tokenizer.get_chat_template(tools=json.loads(turns[-1].options).get("tools")))

    def _applied(self, turns: Sequence[Turn], **options: Any) -> Any:
        options = {"chat_template": self._source(turns), **self.arguments} | json.loads(turns[-1].options) | options
        try:
            return self.tokenizer.apply_chat_template([turn.message for turn in turns], **options)
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(turn.role for turn in turns[:6])
            raise UserError(
                f"The model's chat template refuses a row with the turns {roles}: {first_line(error)}. "
                "Mend or remove such rows, unset data.system_prompt, or for rows with no tools set data.template=plain."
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
