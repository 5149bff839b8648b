"""Turns a job's documents into rows of tokens, in the way that their kind needs."""

from collections.abc import Sequence

import pandas as pd

from unlearn_lab.config import DataSettings
from unlearn_lab.data.documents import Documents
from unlearn_lab.data.encode import Encoding
from unlearn_lab.errors import UserError, notify
from unlearn_lab.models.rows import Rows


def tokenised(
    documents: Documents, encoding: Encoding, data: DataSettings, classes: Sequence[str], corpus: bool
) -> tuple[dict[str, Rows], bool]:
    """Return each role's rows, and whether they are packed, which means that a row is a chunk of several documents."""
    tokens: dict[str, Rows] = {}
    packs = corpus and not classes and not data.answers
    for role, rows in documents.items():
        if rows.empty:
            continue
        if packs or role == "pretrain":
            tokens |= packed(role, rows, encoding, data)
            continue
        if data.answers:
            names = [f"Row {number} of the {role} rows" for number in rows.index]
            tokens[role], cut = encoding.answered(rows.turns.tolist(), data.max_length, names)
        elif not classes:
            tokens[role], cut = encoding.separate(rows.text.tolist(), data.max_length)
        else:
            texts, seconds = (rows["first"], rows.second.tolist()) if "second" in rows else (rows.text, None)
            labels = rows.label.map(classes.index).tolist()
            tokens[role], cut = encoding.labelled(texts.tolist(), seconds, labels, data.max_length)
        if cut:
            notify(f"{cut:,} of {len(rows):,} {role} rows are cut to data.max_length={data.max_length} tokens.")
    return tokens, packs


def packed(role: str, documents: pd.DataFrame, encoding: Encoding, data: DataSettings) -> dict[str, Rows]:
    chunks, lost = encoding.packed(documents.text.tolist(), data.max_length, data.min_length)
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
