"""Turns a job's documents into rows of tokens, in the way that their kind needs."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from unlearn_lab.config import DataSettings
from unlearn_lab.data.documents import Documents
from unlearn_lab.data.encode import Encoding
from unlearn_lab.errors import UserError, notify
from unlearn_lab.models.rows import Rows

_OTHER_ANSWER = 64  # the tokens by which a refusal or a made-up answer may be longer than the true one


class Tokenised(NamedTuple):
    """Each role's rows. They are `packed` if a row is a chunk of several documents."""

    tokens: dict[str, Rows]
    packed: bool
    max_length: int  # of any row that a job makes from them
    cut: dict[str, pd.Index]  # by role, the numbers of the rows that may have lost their end or their reasoning


def tokenised(
    documents: Documents, encoding: Encoding, data: DataSettings, classes: Sequence[str], corpus: bool, context: int
) -> Tokenised:
    """Tokenise the rows, for a model that can read `context` tokens."""
    tokens: dict[str, Rows] = {}
    window, shortened = min(data.window, context), {}
    limit = context if data.answers and data.max_length == "auto" else window
    packs = corpus and not classes and not data.answers
    for role, rows in documents.items():
        if rows.empty:
            continue
        if packs or role == "pretrain":
            tokens |= packed(role, rows, encoding, data, window)
            continue
        if data.answers:
            names = [f"Row {number} of the {role} rows" for number in rows.index]
            tokens[role], cut = encoding.answered(rows.turns.tolist(), limit, names)
        elif not classes:
            tokens[role], cut = encoding.separate(rows.text.tolist(), limit)
        else:
            texts, seconds = (rows["first"], rows.second.tolist()) if "second" in rows else (rows.text, None)
            labels = rows.label.map(classes.index).tolist()
            tokens[role], cut = encoding.labelled(texts.tolist(), seconds, labels, limit)
        if cut:
            bound = f"the model's {limit:,} positions" if limit == context else f"data.max_length={limit} tokens"
            notify(f"{cut:,} of {len(rows):,} {role} rows are cut to {bound}.")
            shortened[role] = rows.index[tokens[role].columns["attention_mask"].all(1).numpy()]
        if data.answers and len(dropped := rows.index[[*map(encoding.template.drops_reasoning, rows.turns)]]):
            notify(f"{len(dropped):,} of {len(rows):,} {role} rows have reasoning that the template leaves out.")
            shortened[role] = dropped.union(shortened.get(role, dropped))
    longest = max(rows.columns["input_ids"].shape[1] for rows in tokens.values())
    return Tokenised(tokens, packs, min(longest + _OTHER_ANSWER, limit) if longest > window else window, shortened)


def packed(role: str, documents: pd.DataFrame, encoding: Encoding, data: DataSettings, window: int) -> dict[str, Rows]:
    chunks, lost = encoding.packed(documents.text.tolist(), window, data.min_length)
    if len(chunks):
        if lost and not data.generator:
            notify(
                f"The last {role} row, of {lost} tokens, is under data.min_length={data.min_length} and is left out."
            )
        return {role: chunks}
    problem = f"The {role} text has fewer than data.min_length={data.min_length} tokens"
    if role in ("pretrain", "retain", "forget", "forget_seen", "forget_unseen"):
        raise UserError(f"{problem}. Lower that, or add text.")
    if role != "extra":
        notify(f"{problem}, so that split is not measured.")
    return {}
