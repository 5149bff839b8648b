"""Whom a job's forget rows are about."""

from functools import cached_property

import pandas as pd

from unlearn_lab.data.decoys import Names
from unlearn_lab.data.subjects import MOST_OTHERS, identity, inferred, written_names
from unlearn_lab.job.sample import is_grouped

FEW, LONG = 10, 600  # names, and characters


class Subjects:
    """`forget` is the forget rows, with a `group` if they have subjects. These are `inferred` if no column names them.

    `passages` are unseen running texts. If the texts are long and about the same few names as those, as the chapters of
    a book are, then the documents stay the units.
    """

    def __init__(self, forget: pd.DataFrame, retain: pd.DataFrame, passages: pd.DataFrame | None = None) -> None:
        texts = retain.text.drop_duplicates()
        self.retained = texts.sample(min(len(texts), MOST_OTHERS), random_state=0).tolist()
        self.given, self.found = is_grouped(forget), self._names_in(forget)
        chapters = not self.given and forget.text.str.len().median() > LONG
        if chapters and self.found is not None and self.found.nunique() < FEW and passages is not None:
            names = self.found.dropna().unique()
            self.found = None if passages.text.map(lambda text: any(n in text for n in names)).any() else self.found
        shared = self.found is not None and self.found[~forget.text.duplicated()].dropna().duplicated().any()
        self.inferred = bool(shared and not self.given)
        self.forget = forget if self.given else forget.drop(columns="group", errors="ignore")
        if self.inferred:
            self.forget = self._with_groups(forget, self.found)

    def grouped(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Give unseen rows their subjects in the way that the forget rows got theirs."""
        return self._with_groups(rows, self._names_in(rows)) if self.inferred and not is_grouped(rows) else rows

    @cached_property
    def names(self) -> dict[str, str]:
        """Map each subject, or each text if the rows have no subjects, to the name that stands in its rows."""
        if "group" in self.forget:
            return written_names(self.forget, self.found)
        return (
            {}
            if self.found is None
            else dict(zip(self.forget.text[self.found.notna()], self.found.dropna(), strict=True))
        )

    @cached_property
    def decoy_names(self) -> Names:
        return Names([*self.names.values()], self.retained)

    def _names_in(self, rows: pd.DataFrame) -> pd.Series | None:
        distinct = rows.drop_duplicates("text")
        found = inferred(distinct, self.retained)
        return None if found is None else rows.text.map(dict(zip(distinct.text, found, strict=True)))

    @staticmethod
    def _with_groups(rows: pd.DataFrame, names: pd.Series | None) -> pd.DataFrame:
        if names is None:
            return rows.assign(group=rows.text)
        return rows.assign(group=names.groupby(names.map(identity, "ignore")).transform("first").fillna(rows.text))
