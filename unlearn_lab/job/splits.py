"""A job's rows by role, such as `forget` and `retain`, and what determines them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from safetensors.torch import load_file, save_file
from torch import Tensor

from unlearn_lab import terminal
from unlearn_lab.data.likeness import near_copies
from unlearn_lab.data.read import cells_of
from unlearn_lab.data.tokens import packed
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation.predictions import subsample
from unlearn_lab.job.decoys import decoys_of
from unlearn_lab.job.holdout import Holdout, holdout_of
from unlearn_lab.job.sample import Sample, dealt, is_grouped, refused, sample_of
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.subjects import Subjects
from unlearn_lab.models.fast.modules import accelerate
from unlearn_lab.models.rows import Batch, Rows
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import digest
from unlearn_lab.tasks import frozen_encoder

T = TypeVar("T")
_SELECTED = ("forget", "retain")
_HALVES = ("forget_seen", "forget_unseen")
_UNTRAINED = "untrained"  # the holdout without its rows that were trained on


def _shared(compute: Callable[["Splits"], T]) -> cached_property[T]:
    """Make a property that the jobs of a sweep work out only once, if their data has its own forget rows."""

    def get(splits: "Splits") -> T:
        job = splits.setup.job
        kept, key = splits.inputs.derived if job.corpus else {}, (compute, job.verdict.max_rows, job.verdict.max_tokens)
        if key not in kept:
            kept[key] = compute(splits)
        return kept[key]

    return cached_property(get)


class Splits:
    """Gives a job's rows by role. If the data has no forget rows, the step `selection` picks them from `train`.

    The role `forget/judged` is the verdict's sample of the forget rows, and `forget/0` and `forget/1` are its halves.
    `forget/scored` is that sample with only its own text as targets, and `forget/refused` has refusals as its answers.
    With `unseen` in place of `forget`, these roles name the rows that the forget rows are compared with.
    """

    def __init__(self, setup: Setup, selection: Step | None = None) -> None:
        self.setup, self.inputs, self.selection = setup, setup.inputs, selection
        self._rows: dict[str, Rows] = {}
        self._judged: dict[str, Sample] = {}
        self._samples: dict[tuple[str, int], Rows] = {}

    @_shared
    def subjects(self) -> Subjects:
        passages = self.inputs.documents.get("forget_test") if self.inputs.packed else None
        return Subjects(self.documents("forget"), self.documents("retain"), passages)

    @_shared
    def holdout(self) -> Holdout:
        return holdout_of(self.setup.job, self.inputs, self.subjects if self.setup.job.corpus else None)

    @property
    def unseen(self) -> str:
        """The role of the rows that the verdict compares the forget rows with."""
        return self.holdout.role

    @cached_property
    def members_against(self) -> str | None:
        """The role that membership inference compares the forget rows with. It holds no row that was trained on."""
        if not self.holdout.for_metrics:
            return None
        return self.unseen if len(self.holdout.rows) == len(self.documents(self.unseen)) else _UNTRAINED

    @_shared
    def decoys(self) -> Sample | None:
        """The verdict's forget rows, each with a few decoys."""
        return decoys_of(self.inputs, self.subjects, self.judged("forget"))

    @_shared
    def many_decoys(self) -> Sample | None:
        """Rows of every forget subject, with enough decoys to test each subject alone."""
        most = self.setup.job.verdict.max_rows, self.setup.job.verdict.max_tokens
        return self.decoys and decoys_of(self.inputs, self.subjects, self.judged("forget"), *most)

    @_shared
    def copied(self) -> float:
        """The share of the verdict's forget rows that the retain rows repeat, or nearly."""
        return float(near_copies([*self.judged("forget").about.text.unique()], [*self.documents("retain").text]).mean())

    def has(self, role: str) -> bool:
        return role in (*self.inputs.tokens, _UNTRAINED) or bool(self.selection and role in _SELECTED)

    def rows(self, role: str) -> Rows:
        """Return the role's rows as the model reads them. This may run a frozen encoder, or choose the forget set."""
        if role not in self._rows:
            self._rows[role] = self._fetch(role)
        return self._rows[role]

    def documents(self, role: str) -> pd.DataFrame:
        if role == _UNTRAINED:
            return self.holdout.rows
        if role in _HALVES:
            return self.documents("forget").iloc[self._half(role)]
        if self.selection and role in _SELECTED:
            return self.inputs.documents["train"].iloc[self._positions(role)]
        return self.inputs.documents[role]

    def with_columns(self, role: str, columns: Sequence[str]) -> pd.DataFrame:
        """Return the role's documents, with each of these columns of their files added under the name `column NAME`."""
        documents = self.documents(role)
        cells = {f"column {name}": pd.Series(cells_of(documents, name), documents.index, object) for name in columns}
        return documents.drop(columns="cells", errors="ignore").assign(**cells)

    def columns_digest(self, roles: Iterable[str], columns: Sequence[str]) -> str:
        whole = ("train" if self.selection and role in _SELECTED else role for role in roles)
        tables = [self.inputs.documents[role] for role in whole if role in self.inputs.documents]
        return digest([repr(cells_of(documents, name)) for documents in tables for name in columns])

    def sample(self, role: str, targets: int) -> Rows:
        """Return the role's fixed sample of about `targets` targets, on which every checkpoint is measured."""
        if (role, targets) not in self._samples:
            self._samples[role, targets] = subsample(self.inputs.task, self.rows(role), targets)
        return self._samples[role, targets]

    def judged(self, role: str) -> Sample:
        """Return the sample of the role's rows that the verdict reads."""
        if (role := self._named(role)) not in self._judged:
            documents = self.subjects.forget if role == "forget" else self.documents(role)
            if role == self.unseen != "retain":
                documents, rows = self.holdout.rows, self._some(role, self.holdout.rows)
            elif self.has(role):
                rows = self.rows(role)
            else:
                return self.judged("forget").take(np.arange(0))
            self._judged[role] = sample_of(self.setup.job, self.inputs, documents, rows)
        return self._judged[role]

    def sources(self, roles: Iterable[str]) -> tuple[dict[str, Any], dict[str, Step]]:
        """Return the digests and the parent steps that determine these roles' rows, for a store key. No step is run."""
        digests: dict[str, Any] = {}
        parents = {}
        for role in roles:
            if "/" in role or role in _HALVES:
                part, role = role, "forget" if role in _HALVES else self._named(role.partition("/")[0])
                whole = self.inputs.documents["train" if self.selection and role in _SELECTED else role]
                most = None if part in _HALVES else self.setup.job.verdict.max_rows
                digests[part] = digest([most, [*whole.text], [*whole.get("group", ())]])
            if self.selection and role in _SELECTED:
                role, parents["selection"] = "train", self.selection
            if not self.has(role):
                continue
            digests[role] = self.inputs.tokens[role].digest
            if self.inputs.encoder:
                parents[f"{role} features"] = self._features(role)
        return digests, parents

    @cached_property
    def forgotten(self) -> np.ndarray:
        """The selected rows' positions in `train`, in the order of their rank."""
        assert self.selection is not None
        return np.array(self.setup.store.get(self.selection).json("selection.json")["positions"])

    def _named(self, role: str) -> str:
        return self.unseen if role == "unseen" else role

    def _positions(self, role: str) -> np.ndarray:
        chosen = np.isin(np.arange(len(self.inputs.tokens["train"])), self.forgotten)
        return np.flatnonzero(chosen if role == "forget" else ~chosen)

    def _half(self, role: str) -> np.ndarray:
        """Return the positions of one half of the forget documents, which are dealt as the verdict's are."""
        documents = self.documents("forget")
        grouped = is_grouped(documents) and documents.group.nunique() > 1
        _, halves = dealt(documents.group if grouped else documents.text, grouped or self.inputs.task.sorted_rows)
        if not halves.any():
            raise UserError("recovery.tests has half, and a forget set of one text has no halves. Remove that test.")
        return np.flatnonzero(halves == _HALVES.index(role))

    def _some(self, role: str, documents: pd.DataFrame) -> Rows:
        """Return the rows of these of the role's documents."""
        if self.inputs.packed:
            return self.inputs.encoding.packed([*documents.text], self.inputs.max_length, 2)[0]
        return self.rows(role).take(self.documents(role).index.get_indexer(documents.index))

    def _fetch(self, role: str) -> Rows:
        if role == _UNTRAINED:
            return self._some(self.unseen, self.holdout.rows)
        if "/" in role:
            found, part = self.judged(role.partition("/")[0]), role.partition("/")[2]
            if part == "refused":
                return refused(self.setup.job, self.inputs, found.about)
            return found.half(int(part)).rows if part.isdigit() else found.scored if part == "scored" else found.rows
        if role in _HALVES and self.inputs.packed:  # by document, so that none lies in both halves
            return packed(
                role, self.documents(role), self.inputs.encoding, self.setup.job.data, self.inputs.max_length
            )[role]
        if role in _HALVES:
            return self.rows("forget").take(self._half(role))
        if self.selection and role in _SELECTED:
            return self.rows("train").take(self._positions(role))
        tokens = self.inputs.tokens[role]
        if self.inputs.encoder is None:
            return tokens
        stored = load_file(self.setup.store.get(self._features(role)).file("features.safetensors"))
        return Rows({"inputs_embeds": stored["features"], "labels": tokens.columns["labels"]})

    def _features(self, role: str) -> Step:
        encoder, tokens = self.inputs.encoder, self.inputs.tokens[role]
        assert encoder is not None

        def compute(folder: Path) -> None:
            model = accelerate(encoder.load(encoder.start(0), self.setup.device))
            with terminal.progress(f"features of the {role} rows", len(tokens)) as advance:

                def of_batch(batch: Batch) -> Tensor:
                    advance(len(batch["labels"]))
                    return frozen_encoder.features(model, batch)

                save_file({"features": tokens.map(of_batch, self.setup.device)}, folder / "features.safetensors")

        settings = {"encoder": encoder.digest, "rows": tokens.digest, "device": self.setup.device.type}
        return Step("features", "features", 1, settings, compute)
