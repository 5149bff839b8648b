"""A job's documents by role, with the reserved ones set aside before anything trains."""

import pandas as pd

from unlearn_lab import seeds
from unlearn_lab.config import DataSettings
from unlearn_lab.data import stories
from unlearn_lab.data.read import Source, read_documents
from unlearn_lab.errors import UserError, notify

Documents = dict[str, pd.DataFrame]


def load_documents(settings: DataSettings, pretrain: bool) -> Documents:
    """`retain`, `forget`, `test`, `forget_test`, `extra` and, if asked for, `pretrain`. No two share a row.

    The choice depends on `data.seed` alone, so that every method and seed sees the same rows.
    """
    documents = _sources(settings)
    reserve = _Reserver(documents, settings.seed)
    for role, origin in (("test", "retain"), ("forget_test", "forget")):
        if role not in documents:
            reserve(role, origin, settings.held_out_rows)
    reserve("extra", "retain", settings.extra_rows)
    if pretrain:
        reserve("pretrain", "retain", None, settings.pretrain_share)
        if "pretrain" not in documents:
            raise UserError("There are too few retain rows to pretrain a base on some of them. Add rows.")
    for role in ("test", "forget_test"):
        if role not in documents:
            notify(f"No rows are held out for the {role} split, so it is not measured. Set data.{role}.")
    kept = pd.concat([documents[role].text for role in ("retain", "pretrain") if role in documents])
    if shared := int(documents["forget"].text.isin(set(kept)).sum()):
        notify(f"{shared:,} of {len(documents['forget']):,} forget rows also occur in the retain data.")
    return documents


def _sources(settings: DataSettings) -> Documents:
    if settings.generator:
        generated = {role: pd.DataFrame({"text": texts}) for role, texts in stories.generate(settings.seed).items()}
        return {role: rows.iloc[: settings.max_documents] for role, rows in generated.items()}
    documents: Documents = {}
    for role, split in settings.splits.items():
        if (location := getattr(settings, role)) is not None:
            source = Source(f"data.{role}", location, split, settings.subset, settings.text_column)
            documents[role] = read_documents(source, settings.max_documents, settings.seed)
    return documents


class _Reserver:
    """Moves seeded random rows from one role to a new one: `most` of them, or `share` of the source if that is less."""

    def __init__(self, documents: Documents, seed: int) -> None:
        self.documents, self.seed = documents, seed
        self.sizes = {role: len(rows) for role, rows in documents.items()}

    def __call__(self, role: str, origin: str, most: int | None, share: float = 0.1) -> None:
        rows = self.documents[origin]
        count = int(share * (len(rows) if most is None else self.sizes[origin]))
        count = count if most is None else min(count, most)
        if count:
            chosen = rows.index[seeds.draw(len(rows), count, self.seed, "reserve", role)].sort_values()
            self.documents[role], self.documents[origin] = rows.loc[chosen], rows.drop(chosen)
