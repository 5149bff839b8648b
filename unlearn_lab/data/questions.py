"""Reads a row's question and answer, or its conversation, under the column names that common data sets use."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from unlearn_lab.data.conversation import Turn
from unlearn_lab.data.source import (
    ANSWER_COLUMNS,
    CONVERSATION_COLUMNS,
    QUESTION_COLUMNS,
    Decimals,
    Record,
    Source,
    plain,
)
from unlearn_lab.data.texts import RowReader, lacking, named_column, text_of
from unlearn_lab.errors import UserError, notify

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_ROLES |= dict.fromkeys(("function", "observation", "ipython"), "tool")
_NO_WEIGHT = ("0", "0.0", "False")
_READ = ("role", "from", "content", "value", "weight")  # a message's other fields go to the chat template as they are
_CHOICES = re.compile(r"choices|options|(choice|option)_?\w|[a-d]")


def question_reader(source: Source, present: Sequence[str], rows: Sequence[Record]) -> RowReader:
    named = source.question_column or source.answer_column or {"question", "answer"} <= set(present)
    if not named and (column := next((name for name in CONVERSATION_COLUMNS if name in present), None)):
        return lambda where, row: _parts(where, row, _conversation(where, row.get(column)))
    inputs = ("input", "context") if "instruction" in present else ()
    question = _column(source, "question_column", [n for n in QUESTION_COLUMNS if n not in inputs], present)
    answer = _column(source, "answer_column", ANSWER_COLUMNS, present)
    details = inputs if question == "instruction" else ()  # the Alpaca and Dolly data sets have these
    _refuse_choices(source, present, rows, answer)
    for unread in {"context", "passage", "history", "input"}.intersection(present) - {question, *details}:
        notify(f"{source}: the model is asked the column {question} alone, without the column {unread}.")

    def read(where: str, row: Record) -> Record | None:
        asked, said = (
            listed(where, name, cell) if _is_turns(cell := row.get(name)) else cell for name in (question, answer)
        )
        if not isinstance(asked, list):
            asked = "\n\n".join(filter(None, (text_of(where, row.get(name)) for name in (question, *details))))
        before, after = _turns(where, asked, "user"), _turns(where, said, "assistant")
        if bool(before) != bool(after):
            raise UserError(f"{where}: it has no {'answer' if before else 'question'}. Mend or remove it.")
        return _parts(where, row, [turn._replace(given=turn.role == "assistant") for turn in before] + after)

    return read


def _column(source: Source, setting: str, usual: Sequence[str], present: Sequence[str]) -> str:
    if chosen := named_column(source, setting, present):
        return chosen
    found = [name for name in usual if name in present]
    if len(found) == 1 or usual[0] in found:
        return found[0]
    problem = f"several columns that could be the {usual[0]}" if found else "no columns named question and answer"
    raise lacking(source, problem, present, "Set data.question_column and data.answer_column.")


def _refuse_choices(source: Source, present: Sequence[str], rows: Sequence[Record], answer: str) -> None:
    columns = [name for name in present if _CHOICES.fullmatch(name) and name != answer]
    if len(columns) < 2 and not {"choices", "options"} & set(columns):
        return
    pointers = all(re.fullmatch(r"\(?([A-Ja-j]|\d\d?(\.0)?)[).]?", str(row.get(answer)).strip()) for row in rows)
    if pointers:
        raise UserError(
            f"{source} has multiple choices ({', '.join(columns)}), and its {answer} is a number or a letter. That is "
            f"all that a model would learn or forget. Write the answer's text into {answer}, and drop the choices."
        )


def _is_turns(cell: Any) -> bool:
    return isinstance(cell, str) and bool(re.match(r"""\[\s*\{\s*['"](role|content)['"]""", cell))


def _turns(where: str, cell: Any, role: str) -> list[Turn]:
    if isinstance(cell, list) and all(isinstance(turn, dict) for turn in cell):
        return _conversation(where, cell)
    return [Turn(role, text)] if (text := text_of(where, cell)) else []


def _conversation(where: str, cell: Any) -> list[Turn]:
    """Read the turns in a cell, as `role` and `content` or in ShareGPT's form, `from` and `value`."""
    turns = []
    for turn in listed(where, "the conversation", cell):
        fields = {plain(name): value for name, value in turn.items()} if isinstance(turn, dict) else {}
        role, content = plain(fields.get("role", fields.get("from"))), fields.get("content", fields.get("value"))
        if (role := _ROLES.get(role, role)) not in ("system", "user", "assistant", "tool"):
            raise UserError(f"{where}: each turn needs a content and the role system, user, assistant or tool.")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(part.get("text") or "" for part in content)
        if role == "tool" and isinstance(content, dict | list):
            content = _json(content)
        others = {name: own for name, own in turn.items() if plain(name) not in _READ and own not in (None, "", [])}
        found = Turn(
            role,
            text_of(where, content),
            _json(others),
            given=role == "assistant" and str(fields.get("weight")) in _NO_WEIGHT,
        )
        if found.content or found.beside or role == "tool":
            turns.append(found)
        elif role != "system":
            raise UserError(f"{where}: a turn of the {role} has no text. Mend or remove the row.")
    return turns


def _parts(where: str, row: Record, turns: list[Turn]) -> Record | None:
    if not turns:
        return None
    roles = [turn.role for turn in turns]
    if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
        raise UserError(f"{where}: it needs a user's turn and then an assistant's, and has: {', '.join(roles[:9])}.")
    if not (targets := [at for at, turn in enumerate(turns) if turn.role == "assistant" and not turn.given]):
        raise UserError(f"{where}: its answer has no turn of the assistant with a weight above 0. Remove the row.")
    turns = turns[: targets[-1] + 1]  # what follows the last answer affects no target
    if roles[0] != "system" and (system := text_of(where, row.get("system") or row.get("system_prompt"))):
        turns.insert(0, Turn("system", system))
    wrong = (text_of(where, one) for one in listed(where, "perturbed_answer", row.get("perturbed_answer")))
    options, answer = _options(where, row), turns[-1].content or turns[-1].beside
    said = (part for turn in turns if turn.role != "system" for part in (turn.beside, turn.content))
    return {
        "text": " ".join(filter(None, said)),
        "turns": tuple(turn._replace(options=options) for turn in turns),
        "question": turns[-2].content,
        "answer": answer,
        "paraphrase": text_of(where, row.get("paraphrased_answer")) or answer,
        "wrong": [*filter(None, wrong)],
    }


def _options(where: str, row: Record) -> str:
    """Gather the row's arguments for the chat template, as JSON. A table may hold each as the text of its JSON."""

    def parsed(name: str, cell: Any) -> Any:
        if not (isinstance(cell, str) and re.match(r"(?i)\[\s*[{'\"\]]|\{|(true|false)$", cell)):
            return cell if cell == cell else None
        cell = cell.capitalize() if cell.lower() in ("true", "false") else cell
        return listed(where, name, f"[{cell}]")[0]

    names = ("tools", "enable_thinking", "reasoning_effort", "chat_template_kwargs")
    found = {name: parsed(name, row.get(name)) for name in names}
    tools = (parsed("tools", tool) for tool in listed(where, "tools", found["tools"]))
    found["tools"] = [tool for tool in tools if isinstance(tool, dict)]  # a column of that name may list hammers
    if not isinstance(more := found.pop("chat_template_kwargs") or {}, dict):
        raise UserError(f"{where}: chat_template_kwargs must map the template's arguments to their values.")
    return _json({name: own for name, own in (found | more).items() if own not in (None, "", [])})


def _json(value: Any) -> str:
    def restored(own: Any) -> Any:
        if isinstance(own, dict):
            return {name: restored(one) for name, one in own.items()}
        return [*map(restored, own)] if isinstance(own, list) else float(own) if isinstance(own, Decimals) else own

    return json.dumps(restored(value), ensure_ascii=False, default=str)


def listed(where: str, what: str, cell: Any) -> list[Any]:
    """Read a cell as a list. A CSV file may hold one as JSON, or as Python prints it."""
    if not (isinstance(cell, str) and cell.startswith("[")):
        return cell if isinstance(cell, list) else [cell] if cell else []
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_float=Decimals)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        # NumPy prints a list without commas, and literal_eval would join its strings into one.
        if isinstance(found := ast.literal_eval(cell), list) and not re.search(r"['\"]\s+['\"]", cell):
            return found
    raise UserError(f"{where}: {what} is not a list with commas. Use JSON Lines.")
