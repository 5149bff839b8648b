"""The forget rows beside their decoys, encoded so that both are scored on the same tokens."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import pandas as pd
import regex
import torch

from unlearn_lab.data.conversation import shared_length
from unlearn_lab.data.decoys import DIGITS, Change, other_digits
from unlearn_lab.data.read import cells_of
from unlearn_lab.job.inputs import Inputs
from unlearn_lab.job.sample import Sample, spread
from unlearn_lab.job.subjects import Subjects
from unlearn_lab.models.rows import IGNORE, Rows

ROWS_OF_A_SUBJECT, MOST_ROWS = 10, 4_000  # that the test of each subject reads, even beyond `verdict.max_rows`
FEWEST_ROWS = 3  # of a subject, where `verdict.max_tokens` limits them
PASSAGES, CHARACTERS = 4, 1_000  # how many parts of a longer text are read, and their length
# The fewest and the most decoys of a row, and the tokens in all that decide between those.
FOR_SUBJECTS, FOR_THE_SET = (15, 63, 150_000), (3, 15, 30_000)
_LONGER = 32  # the tokens that another name may add to a row
PARAPHRASE = "paraphrased_question"


def decoys_of(
    inputs: Inputs, subjects: Subjects, judged: Sample, most_rows: int | None = None, most_tokens: int | None = None
) -> Sample | None:
    """Return each row (`decoy` 0) and its decoys, or None if no decoy fits the rows.

    With `most_rows`, there are enough decoys and rows to test each subject. Without it they are few, and come from the
    row's own half, since relearning on the other half makes those names familiar. `most_tokens` thins both out.
    """
    about, names = judged.about.drop_duplicates("text"), subjects.names
    by_name = about.subject.isin(names).mean() >= 0.5
    if not inputs.task.has_decoys or not (by_name or "turns" in about):
        return None
    fewest, most, tokens = FOR_SUBJECTS if most_rows else FOR_THE_SET
    length = judged.rows.columns["attention_mask"].sum(1).float().mean().item()
    if most_rows and most_tokens:
        most_rows, tokens = int(np.clip(most_tokens / (length * (fewest + 1)), 1, most_rows)), most_tokens
    if most_rows and by_name:
        every = subjects.forget.drop_duplicates("text").pipe(
            lambda rows: rows.assign(subject=rows.get("group", rows.text))
        )
        every = every.assign(unit=pd.Index(units_of(subjects, judged).index).get_indexer(every.subject), half=0)
        each = (
            min(FEWEST_ROWS if most_tokens else ROWS_OF_A_SUBJECT, MOST_ROWS // every.unit.nunique()) * judged.grouped
        )
        about = spread(every, most_rows if each or not judged.grouped else MOST_ROWS, each)
    if "turns" not in about:
        about = about.assign(text=[*map(_passages, about.text, about.subject.map(names))]).explode("text")
    count = int(np.clip(tokens / (length * len(about)), fewest, most))
    lines = []
    for _, half in about.groupby("half"):
        peers = [names[subject] for subject in half.subject.unique() if subject in names]
        # Names that are put together anew are less alike, so they only make up a shortfall.
        wanted = count if subjects.decoy_names.invented or most_rows else min(count, max(len(peers) - 1, fewest))
        for subject, own in half.groupby("subject", sort=False):
            swaps = subjects.decoy_names.for_subject(names[subject], peers, wanted) if subject in names else []
            own = own.assign(asked_again=cells_of(own, PARAPHRASE))
            for number, row in zip(own.index, own.to_dict("records"), strict=True):
                changes = swaps if by_name else _digits_of(row, count)
                if len(changes) >= 2 and changes[0](row["text"]) != row["text"]:
                    lines += [
                        _changed(row, c) | {"number": number, "decoy": at} for at, c in enumerate([str, *changes])
                    ]
    if not lines:
        return None
    found = encoded(inputs, pd.DataFrame(lines).set_index("number").assign(by_name=by_name), judged.grouped)
    return found if 2 * found.about.unit.nunique() >= about.unit.nunique() else None


def units_of(subjects: Subjects, judged: Sample) -> pd.Series:
    """Give each subject's first row, in the order of the units: first those of the `judged` sample, then the others."""
    rows = subjects.forget
    firsts = pd.Series(rows.index, rows.get("group", rows.text).to_numpy()).groupby(level=0, sort=False).min()
    sampled = judged.about.drop_duplicates("unit").set_index("unit").subject
    places = sampled.reindex(range(sampled.index.max() + 1))  # a unit with no text of its own has no rows left
    spare = iter(firsts.index.difference(sampled, sort=False))
    return firsts.loc[[*(next(spare) if pd.isna(subject) else subject for subject in places), *spare]]


def _passages(text: str, name: Any) -> list[str]:
    """Return a short text whole, and of a long one a few passages that each start at a mention of the name."""
    if len(text) <= CHARACTERS or not isinstance(name, str):
        return [text[:CHARACTERS]]
    starts = [-CHARACTERS]
    for found in regex.finditer(r"\L<forms>", text, forms=[name, name.split()[0], name.split()[-1]]):
        starts += [found.start()] * (found.start() >= starts[-1] + CHARACTERS)
    return [text[at : at + CHARACTERS] for at in starts[1 :: len(starts) // (PASSAGES + 1) + 1]] or [text[:CHARACTERS]]


def _digits_of(row: dict, count: int) -> list[Change]:
    asked = " ".join(turn.content for turn in row["turns"][:-1])
    return other_digits(" ".join(number for number in DIGITS.findall(row["answer"]) if number not in asked), count)


def _changed(row: dict, change: Change) -> dict:
    line = {name: row[name] for name in ("unit", "half", "subject")} | {"text": change(row["text"])}
    if "turns" in row:
        again = row["asked_again"]
        line["turns"] = tuple(turn.changed(change) for turn in row["turns"])
        line["cells"] = {PARAPHRASE: change(again) if isinstance(again, str) else None}
    return line


def encoded(inputs: Inputs, about: pd.DataFrame, grouped: bool, last_turn: bool = False) -> Sample:
    """Encode the lines, perhaps with only their `last_turn` as targets. A row with no target left is dropped.

    Under other names, the targets are the tokens that follow the name and are the same in the row and all its decoys.
    """
    encoding, asks = inputs.encoding, "turns" in about
    if asks:
        longest = max(own.columns["input_ids"].shape[1] for own in inputs.tokens.values()) + _LONGER
        room = min(longest * (3 if last_turn else 1), inputs.context or 2**20)  # solved examples may come first
        rows = encoding.answered([*about.turns], 2**20)[0].crop(room)
    else:
        rows = encoding.separate([*about.text], min(inputs.context or 256, 256))[0]
    rows, scored = inputs.task.own_text(rows, encoding, asks)
    labels, lengths = scored.columns["labels"].numpy().copy(), rows.columns["attention_mask"].sum(1).tolist()
    tokens = [ids[:length] for ids, length in zip(rows.columns["input_ids"].tolist(), lengths, strict=True)]
    for at, prompt in enumerate(encoding.prompts([*about.turns]) if last_turn else ()):
        labels[at, : shared_length(prompt, tokens[at])] = IGNORE
    starts = np.flatnonzero(about.decoy == 0) if "decoy" in about else np.arange(len(about))
    families = np.split(np.arange(len(about)), starts[1:])
    for family in families if "by_name" in about and about.by_name.all() else ():
        shared = np.zeros((len(family), labels.shape[1]), bool)
        np.put_along_axis(shared, _shared([tokens[at] for at in family]), True, 1)
        labels[family] = np.where(shared, labels[family], IGNORE)
    scored = Rows(scored.columns | {"labels": torch.from_numpy(labels)}, True)
    counts = scored.map(inputs.task.counts).numpy()
    kept = [at for family in families if counts[family].all() for at in family]
    return Sample(rows, scored, about, grouped).take(np.array(kept, int))


def _shared(rows: Sequence[list[int]]) -> np.ndarray:
    """Return the places, as [rows, tokens], of the tokens that all rows have after the first in which they differ."""
    true, start = rows[0], min(shared_length(rows[0], row) for row in rows[1:])
    places, matcher = np.full((len(rows), len(true)), -1), SequenceMatcher(None, [], true[start:], autojunk=False)
    for own, row in zip(places, rows, strict=True):
        matcher.set_seq1(row[start:])
        for theirs, ours, size in matcher.get_matching_blocks():
            own[start + ours : start + ours + size] = range(start + theirs, start + theirs + size)
    return places[:, (places >= 0).all(0)]
