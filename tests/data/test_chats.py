"""Conversations as people have them: reasoning, tools, their own prompt format, and any length."""

import json
import re

import pandas as pd
import pytest
import tiny
import transformers as hf

from unlearn_lab.data.conversation import Template, Turn
from unlearn_lab.data.encode import Encoding, train_tokenizer
from unlearn_lab.errors import UserError

# It drops the reasoning of the turns before the last question, and may pre-fill an empty one, as Qwen3's does.
MARKED = """{% if tools %}[tools]{{ tools | tojson }}{{ eos_token }}{% endif %}
{%- for m in messages %}[{{ m.role }}]
{%- if m.role != 'assistant' %}{{ m.content }}{{ eos_token }}{% else %}
{%- set last = not (messages[loop.index:] | selectattr('role', 'eq', 'user') | list) %}
{%- if last and enable_thinking is false %}(){% endif %}{% generation %}
{%- if last and enable_thinking is not false and (loop.last or m.reasoning_content) -%}
({{ m.reasoning_content }}){% endif %}
{%- if not m.tool_calls %}{{ m.content }}{% endif %}{% for call in m.tool_calls or [] %}{{ call | tojson }}{% endfor %}
{{- eos_token }}{% endgeneration %}{% endif %}{% endfor %}
{%- if add_generation_prompt %}[assistant]{% if enable_thinking is false %}(){% endif %}{% endif %}"""
CALL = {"type": "function", "function": {"name": "find", "arguments": {"who": "Zoë Nash", "within": 1.5}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds a home."}}]
ASKED, DONE = {"role": "user", "content": "Where is Zoë Nash?"}, {"role": "assistant", "content": "In Ely."}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT, THINKING = {"role": "tool", "content": "Ely"}, {"reasoning_content": "She moved."}
ROWS = {
    "reasoning": {"messages": [ASKED, DONE | THINKING, ASKED, DONE | THINKING]},
    "tools": {"messages": [ASKED, CALLING, RESULT, DONE], "tools": TOOLS},
    "thought calls": {"messages": [ASKED, CALLING | THINKING, RESULT, DONE, ASKED, CALLING | THINKING, RESULT, DONE]},
    "a last call": {"messages": [ASKED, CALLING]},
    "no thinking": {"messages": [ASKED, DONE], "chat_template_kwargs": {"enable_thinking": False}},
}


def forget_row(folder, row, template=None, *more, name="forget.jsonl"):
    """Return the job's tokenizer, and the tokens and the targets of its only forget row."""
    job = [o for o in tiny.own_questions(folder) if "max_length" not in o]
    tiny.save_language_model(folder / "model", max_position_embeddings=2048)
    if template:
        (folder / "model/chat_template.jinja").write_text(template)
    if name.endswith("csv"):
        pd.DataFrame([{key: json.dumps(cell) for key, cell in row.items()}]).to_csv(folder / name, index=False)
    else:
        tiny.write_jsonl(folder / name, [row])
    inputs = tiny.planned(*job, f"data.forget={folder / name}", "data.extra_rows=0", *more).splits.inputs
    ids, labels = (inputs.tokens["forget"].columns[column][0].tolist() for column in ("input_ids", "labels"))
    return hf.AutoTokenizer.from_pretrained(folder / "model"), ids, [label for label in labels if label >= 0]


@pytest.mark.parametrize(("marks", "name"), [(True, "forget.jsonl"), (False, "forget.csv")])
@pytest.mark.parametrize("kind", ROWS)
def test_the_targets_are_transformers_assistant_mask_even_if_the_template_has_no_marks(tmp_path, kind, marks, name):
    template, row = MARKED if marks else re.sub(r"\{% (end)?generation %\}", "{# #}", MARKED), ROWS[kind]
    tokenizer, ids, targets = forget_row(tmp_path, row, template, name=name)
    options = {"tools": row.get("tools"), "chat_template": MARKED, **row.get("chat_template_kwargs", {})}
    right = tokenizer.apply_chat_template(row["messages"], return_assistant_tokens_mask=True, **options)
    assert ids == right.input_ids
    assert targets == [token for token, marked in zip(ids, right.assistant_masks, strict=True) if marked]


@pytest.mark.parametrize("template", [MARKED, None])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED, DONE | {"content": "Kept."}, ASKED], "completion": [DONE]},
        {"messages": [ASKED, DONE | {"content": "Kept.", "weight": 0}, ASKED, DONE]},
    ],
)
def test_an_answer_in_the_prompt_is_no_target(tmp_path, row, template):
    tokenizer, ids, targets = forget_row(tmp_path, row, template)
    assert "Kept" in tokenizer.decode(ids)
    assert tokenizer.decode(targets, skip_special_tokens=True).strip(" ()") == "In Ely."


def test_template_arguments_can_be_a_setting(tmp_path):
    tokenizer, _, targets = forget_row(
        tmp_path, {"messages": [ASKED, DONE]}, MARKED, "data.template_args={enable_thinking:false}"
    )
    assert "(" not in tokenizer.decode(targets)


def test_a_decoy_renames_the_reasoning_and_the_calls_too():
    turn = Turn("assistant", "Zoë", json.dumps(THINKING | {"tool_calls": [CALL]}))
    changed = turn.changed(lambda text: text.replace("Zoë", 'Al "Jr"'))
    assert changed.message["tool_calls"][0]["function"]["arguments"] == {"who": 'Al "Jr" Nash', "within": 1.5}


@pytest.mark.parametrize("quote", ["", "'"])
def test_the_users_own_prompt_format(tmp_path, quote):
    form, row = (
        "Dear me, it's: {question}\\nAgent: {answer}".replace("it's", "its" if quote else "it's"),
        {"question": "Who?", "answer": "Tom"},
    )
    tokenizer, ids, targets = forget_row(tmp_path, row, MARKED, f"data.template={quote}{form}{quote}")
    assert ids == [*tokenizer(form.replace("\\n", "\n").format(**row)).input_ids, tokenizer.eos_token_id]
    assert tokenizer.decode(targets, skip_special_tokens=True) == " Tom"
    with pytest.raises(UserError, match="and no other"):
        forget_row(tmp_path, row, None, "data.template=Agent: {answer}")


def test_a_long_conversation_is_read_whole_and_short_ones_keep_their_keys_and_folder(tmp_path):
    tokenizer, ids, targets = forget_row(
        tmp_path, {"messages": [ASKED, DONE] * 30 + [ASKED, DONE | {"content": "Last"}]}
    )
    assert len(ids) > 256 and tokenizer.decode(targets, skip_special_tokens=True).endswith("Last")
    job = [o for o in tiny.own_questions(tmp_path) if "max_length" not in o]
    tiny.save_language_model(tmp_path / "model", max_position_embeddings=2048)
    assert tiny.keys(*job) == tiny.keys(*job, "data.max_length=256", "trainer.precision=32-true")
    names = {
        tiny.planned(*job, *more).splits.setup.job.name
        for more in ([], ["data.max_length=256", "trainer.precision=32"])
    }
    assert len(names) == 1


def test_a_template_whose_turns_end_with_different_marks(tmp_path):
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>"
        "{% else %}{% set final = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | list %}"
        "{% if m.reasoning_content and not final %}"
        "<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant{% endif %}"
        "{% if m.tool_calls %} to=find<|message|>{{ m.tool_calls[0].function.arguments.who }}<|call|>"
        "{% else %}<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    tokenizer = train_tokenizer(["In Ely."], 300)
    tokenizer.add_tokens([f"<|{mark}|>" for mark in ("start", "message", "end", "call", "return")], special_tokens=True)
    tokenizer.chat_template = template
    messages = [
        ASKED,
        CALLING | THINKING,
        RESULT,
        DONE | THINKING,
        ASKED,
        DONE | {"weight": 0.0},
        ASKED,
        DONE,
        ASKED,
        DONE,
    ]
    (turns,) = tiny.read(
        tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages, "tools": "saws"}]), answers=True
    ).turns
    labels = Encoding(tokenizer, Template(tokenizer)).answered([turns], 999)[0].columns["labels"][0]
    said = tokenizer.decode(labels[labels >= 0]).replace("<|message|>", "").replace(" ", "")
    assert said == "to=findZoëNash<|call|>InEly.<|end|>InEly.<|end|>InEly.<|return|>"


def test_numbers_in_a_call_are_the_rows_text():
    turn = Turn("assistant", "", json.dumps({"tool_calls": [{"pin": 4821}]}))
    assert (turn.beside, turn.changed(lambda text: text[::-1]).beside) == ("4821", "1284")


def test_a_rule_and_the_value_that_it_replaced_are_not_swept_into_one_folder(tmp_path, capfd):
    assert tiny.command("-m", *tiny.own_questions(tmp_path), "data.max_length=auto,256", "--dry-run") == 2
    assert "would share a folder" in capfd.readouterr().err


def test_a_template_that_prints_the_date_gets_a_fixed_one(tmp_path):
    dated = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + MARKED
    tokenizer, ids, _ = forget_row(tmp_path, {"messages": [ASKED, DONE]}, dated)
    assert tokenizer.decode(ids).strip().startswith("10 Apr 2025")


def test_parquets_empty_fields_do_not_reach_the_template(tmp_path):
    other = CALLING | {"tool_calls": [CALL | {"function": {"name": "count", "arguments": {"year": 1980}}}]}
    rows = [{"messages": [ASKED, turn]} for turn in (CALLING, other)]
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    found, right = (
        tiny.read(f, answers=True).turns
        for f in (tmp_path / "rows.parquet", tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    )
    assert [turns[1].message for turns in found] == [turns[1].message for turns in right]


@pytest.mark.parametrize(("template", "unread"), [(MARKED, [1]), (None, [0, 1])])
def test_a_row_whose_reasoning_is_left_out_counts_as_cut(tmp_path, template, unread):
    job = [o for o in tiny.own_questions(tmp_path) if "max_length" not in o]
    tiny.save_language_model(tmp_path / "model", max_position_embeddings=2048)
    if template:
        (tmp_path / "model/chat_template.jinja").write_text(template)
    chats = [ASKED, DONE | THINKING], [ASKED, DONE | THINKING, ASKED, DONE], [ASKED, DONE]
    tiny.write_jsonl(tmp_path / "forget.jsonl", [{"messages": turns} for turns in chats])
    inputs = tiny.planned(*job, "data.extra_rows=0").splits.inputs
    assert [*inputs.documents["forget"].index.get_indexer(inputs.cut["forget"])] == unread
