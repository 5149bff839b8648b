"""Loads a job's documents by role, such as `forget`, and reserves the held-out ones before anything trains."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import seeds
from unlearn_lab.config import DataSettings
from unlearn_lab.data import people, reviews, stories, wizards
from unlearn_lab.data.folders import NoSuchSubset
from unlearn_lab.data.read import read_documents, read_table
from unlearn_lab.data.source import Source
from unlearn_lab.errors import UserError, notify

Documents = dict[str, pd.DataFrame]


def load_documents(
    settings: DataSettings,
    *,
    pretrain: bool,
    corpus: bool,
    requested: Sequence[int] = (),
    commits: dict[str, str] | None = None,
) -> Documents:
    """Read or generate the job's documents, and return them by role. No two roles share a row.

    With `corpus` (the data has its own forget rows) the roles are `retain`, `forget` and `forget_test`. Without it they
    are `validation` and `train`, from which a forget set is selected later. Both have `test` and `extra`, `pretrain` if
    it is asked for, and `holdout` if the data has one.

    The reserved rows depend on `data.seed` and not on the job's seed, so every method and seed sees the same rows. They
    never include a whole class, nor one of the `requested` rows, which a deletion request says that the model was
    trained on. The commit of each source on the Hub is added to `commits`.
    """
    documents = _sources(settings)
    if commits is not None:
        commits |= {
            f"data.{role}": rows.attrs["commit"] for role, rows in documents.items() if rows.attrs.get("commit")
        }
    # Only an audit may have no retain rows.
    documents["retain"] = documents.pop("train" if settings.labelled else "retain", documents.get("forget", [])[:0])
    if not corpus and "forget" in documents:  # its row numbers continue after the retain file's
        documents["forget"].index += documents["retain"].attrs["rows"]
    _check_request(requested, documents)
    reserve = _Reserver(documents, settings.seed)
    held_out = {"test": "retain", "forget_test": "forget"} if corpus else {"test": "retain", "validation": "retain"}
    for role, origin in held_out.items():
        if role not in documents and getattr(settings, role) is None:
            reserve(role, origin, settings.held_out_rows)
    reserve("extra", "retain", settings.extra_rows)
    if not pretrain:
        documents.pop("pretrain", None)
    elif "pretrain" not in documents:
        reserve("pretrain", "retain", None, settings.pretrain_share)
    if returned := reserve.give_back(lambda rows: rows.index.isin(requested)):
        notify(
            f"{returned} requested rows are reserved (held out of training) in other jobs. Since forget.file names "
            f"them, this job's original trains on {returned} more rows."
        )
    if settings.labelled:
        reserve.give_back(lambda rows: ~rows.label.isin(set(documents["retain"].label)))
    if pretrain and "pretrain" not in documents:
        raise UserError("There are too few retain rows to pretrain a base on some of them. Add rows.")
    kept = [documents[role] for role in ("retain", "pretrain") if role in documents]
    for role, origin in held_out.items():
        if role in documents and not settings.generator:
            warn_of_overlap(role, documents[role], documents[origin], "training")
        elif role not in documents and role != "validation" and (settings.held_out_rows or not corpus):
            notify(f"No rows are held out for the {role} split, so it is not measured. Set data.{role}.")
    if settings.holdout is not None:
        trained = [documents[role] for role in ("retain", "forget", "pretrain") if role in documents]
        warn_of_overlap("holdout", documents["holdout"], pd.concat(trained), "training")
    if corpus:
        warn_of_overlap("forget", documents["forget"], pd.concat(kept), "retain")
    else:
        for role in ("forget_test", *["holdout"] * (settings.holdout is None)):  # they suit only a forget corpus
            documents.pop(role, None)
        documents["train"] = pd.concat([documents.pop(role) for role in ("retain", "forget") if role in documents])
    return documents


def load_tables(settings: DataSettings) -> Documents:
    """Read a benchmark's `data.tables`: as documents if they are questions, and else with their files' own columns.

    A folder may lack some. They are then left out, with a note.
    """
    tables, most = {}, settings.max_documents if isinstance(settings.max_documents, int) else None
    revision = settings.revision if isinstance(settings.revision, str) else None
    if settings.tables and settings.source not in (settings.retain, settings.forget):
        notify(f"The job's rows are not from data.source={settings.source}, so its benchmark's scores are left out.")
        return {}
    for name, place in (settings.tables or {}).items():
        subset, _, split = place.partition("/")
        source = Source(
            "data.source",
            str(settings.source),
            split,
            subset,
            answers=settings.answers,
            revision=revision,
            max_gb=settings.max_gb,
        )
        try:
            tables[name] = (read_documents if settings.answers else read_table)(source, most, settings.seed)
        except NoSuchSubset:
            notify(f"{source} has no {subset}, so the benchmark's scores that need those rows are left out.")
    return tables


def warn_of_overlap(role: str, rows: pd.DataFrame, others: pd.DataFrame, their_name: str) -> None:
    if shared := int(rows.text.isin(set(others.text)).sum()):
        notify(f"{shared:,} of {len(rows):,} {role} rows also occur in the {their_name} data.")


def _sources(settings: DataSettings) -> Documents:
    documents: Documents = {}
    if settings.generator:
        for role, rows in _generated(settings).items():
            documents[role] = pd.DataFrame(rows[: settings.limit(role)]).rename(columns={0: "text"})
            documents[role].attrs["rows"] = len(documents[role])
    for role, split in {"holdout": "test", **settings.splits}.items():
        if getattr(settings, role) is None:
            continue
        try:
            source = source_of(settings, role, split)
            documents[role] = read_documents(source, settings.limit(role), settings.seed)
        except NoSuchSubset:
            if role != "forget_test" or settings.source != settings.forget_test:
                raise
            notify(
                f"{settings.source} has no {source.subset}, which TOFU's first version lacked. Set data.forget_test."
            )
    paired = [role for role, rows in documents.items() if "second" in rows]
    if paired and (single := [role for role in documents if role not in paired]):
        raise UserError(f"The rows of data.{paired[0]} are pairs of texts, and those of data.{single[0]} are not.")
    return documents


def _generated(settings: DataSettings) -> dict[str, Any]:
    if settings.generator == "wizards":
        return wizards.generate(settings.seed)
    if settings.generator == "people":
        return people.generate(settings.seed, settings.answers)
    if settings.generator == "reviews":
        return reviews.generate(settings.seed)
    found: dict[str, Any] = stories.generate(settings.seed)
    return found | {role: [*map(stories.with_subject, found[role])] for role in ("forget", "holdout")}


def source_of(settings: DataSettings, role: str, split: str, key: str | None = None) -> Source:
    shared = ("text_column", "answers", "question_column", "answer_column", "pair_column", "classes", "max_gb")
    grouped = role in ("forget", "forget_test", "holdout") or (settings.forget is None and role in ("train", "retain"))
    return Source(
        key or f"data.{role}",
        getattr(settings, role),
        split,
        settings.subsets.get(role, settings.subset),  # type: ignore[call-overload]
        label_columns=settings.label_column if settings.labelled else None,
        group_column=settings.group_column if grouped else None,
        revision=settings.revision.get(role) if isinstance(settings.revision, dict) else settings.revision,  # type: ignore[call-overload]
        **{name: getattr(settings, name) for name in shared},
    )


def _check_request(requested: Sequence[int], documents: Documents) -> None:
    parts = [documents[role] for role in ("retain", "forget") if role in documents]
    total = sum(part.attrs["rows"] for part in parts)
    for row in requested:
        if not 0 <= row < total:
            raise UserError(f"forget.file names row {row}, but the training rows are numbered from 0 to {total - 1}.")
        if not any(row in part.index for part in parts):
            raise UserError(f"forget.file names row {row}, which has no text or is left out by data.max_documents.")


class _Reserver:
    """Moves seeded random rows from one role to a new one: `share` of the source's rows, and at most `most`."""

    def __init__(self, documents: Documents, seed: int) -> None:
        self.documents, self.seed = documents, seed
        self.sizes = {role: len(rows) for role, rows in documents.items()}
        self.origins: dict[str, str] = {}

    def __call__(self, role: str, origin: str, most: int | None, share: float = 0.1) -> None:
        rows = self.documents[origin]
        count = int(share * len(rows)) if most is None else min(int(share * self.sizes[origin]), most)
        if count:
            chosen = rows.index[seeds.draw(len(rows), count, self.seed, "reserve", role)].sort_values()
            if role == "forget_test" and "group" in rows and len(subjects := rows.group.unique()) > 1:
                # Whole subjects are held out, so that no model sees them.
                some = seeds.draw(len(subjects), max(1, count * len(subjects) // len(rows)), self.seed, "subjects")
                chosen = rows.index[rows.group.isin(subjects[some])]
            self.documents[role], self.documents[origin] = rows.loc[chosen], rows.drop(chosen)
            self.origins[role] = origin

    def give_back(self, needed: Callable[[pd.DataFrame], np.ndarray]) -> int:
        """Move the reserved rows that `needed` selects back to their origin, and count them. No other row moves."""
        count = 0
        for role, origin in list(self.origins.items()):
            rows = self.documents.pop(role)
            back = needed(rows)
            count += int(back.sum())
            self.documents[origin] = pd.concat([self.documents[origin], rows[back]]).sort_index()
            if back.all():
                del self.origins[role]
            else:
                self.documents[role] = rows[~back]
        return count
