"""Splits the training file's rows into those to retrain on, and those of each person, as a job's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab.config import Job
from unlearn_lab.data.read import documents_of, texts_in
from unlearn_lab.data.source import Record, Source
from unlearn_lab.data.subjects import spellings
from unlearn_lab.erasure.search import Found
from unlearn_lab.errors import UserError, keep_private
from unlearn_lab.job.inputs import Inputs, files_of, load_inputs
from unlearn_lab.models.load import tokenizer_in

_SPECIAL = 4  # tokens of a row that are left for the tokenizer's own
_ESTIMATED_FROM = 5_000  # the most rows that a dry run tokenises


@dataclass(frozen=True)
class People:
    """Holds the inputs, whose `forget` documents each have their file's `row`, and each person's `group` among them.

    `share` is the part of the remaining rows that the inputs hold, which is 1 except in a dry run.
    """

    inputs: Inputs
    groups: dict[Found, str]
    share: float

    def only(self, some: Sequence[Found]) -> Inputs | None:
        """Return the inputs with these people's forget rows alone, or None if they have none."""
        forget, tokens = self.inputs.documents["forget"], self.inputs.tokens
        if not len(places := np.flatnonzero(forget.group.isin([self.groups[own] for own in some]))):
            return None
        documents = self.inputs.documents | {"forget": forget.iloc[places]}
        return replace(self.inputs, documents=documents, tokens=tokens | {"forget": tokens["forget"].take(places)})


def people_in(job: Job, source: Source, rows: Sequence[Record], found: Sequence[Found], weights: bool) -> People:
    """Load the base and tokenise the rows. Without `weights`, load only its shapes, and sample the remaining rows."""
    removed = {number for own in found for number in own.rows}
    every = 1 if weights else len(rows) // _ESTIMATED_FROM + 1
    documents = documents_of(source, rows, sorted(removed.union(range(0, len(rows), every))))
    keep_private(partial(texts_in, [] if job.show_text else [documents]))
    if not (job.data.answers or job.data.labelled):
        documents = _in_pieces(documents, tokenizer_in(files_of(job.model)), max(job.data.window - _SPECIAL, 1))
    documents = documents.rename_axis("row").reset_index(drop=False)
    forget, retain = (documents[documents.row.isin(removed) == side] for side in (True, False))
    if forget.empty or retain.empty:
        which = "matched" if forget.empty else "remaining"
        raise UserError(
            f"{source}: none of the {which} rows has any text to train on. Check the data.*_column settings."
        )
    groups = {own: _group(own, forget, place) for place, own in enumerate(found) if own.rows}
    # A row that is about two people is tested for the one who has fewer.
    owners = {number: groups[own] for own in sorted(groups, key=lambda own: -len(own.rows)) for number in own.rows}
    roles = {"forget": forget.assign(group=forget.row.map(owners)), "retain": retain}
    return People(load_inputs(job.model, job.data, False, (), False, weights, roles), groups, 1 / every)


def _in_pieces(documents: pd.DataFrame, tokenizer: Any, room: int) -> pd.DataFrame:
    """Cut each text of more than `room` tokens into several, so that all of it is trained on."""

    def pieces(text: str) -> list[str]:
        if len(text.encode()) <= room:
            return [text]
        spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False).offset_mapping
        count = -(-len(spans) // room)
        cuts = [0, *(spans[len(spans) * at // count][0] for at in range(1, count)), len(text)]
        return [text[start:end] for start, end in pairwise(cuts) if start < end]

    return documents.assign(text=documents.text.map(pieces)).explode("text")


def _group(own: Found, forget: pd.DataFrame, place: int) -> str:
    """Pick the name under which the person's rows are tested: the one that the model reads in most of them."""
    texts = forget.text[forget.row.isin(own.rows[:50])]
    named = [one.text for one in own.request.identifiers if one.kind == "name"] + sorted(own.names, key=len)[::-1]
    others = [one.text for one in own.request.identifiers if one.kind != "name"]
    counts = {name: sum(bool(spellings(name).search(text)) for text in texts) for name in named + others}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else f"\0{place}"
