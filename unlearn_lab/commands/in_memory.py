"""The `audit` command as a function, for models and rows that are in memory."""

import copy
import json
import os
import shutil
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pandas as pd
import torch

from unlearn_lab import terminal
from unlearn_lab.commands.audit import audits_of
from unlearn_lab.data.read import has_questions
from unlearn_lab.errors import UserError
from unlearn_lab.job.inputs import no_download_bars
from unlearn_lab.models.base import weights_of
from unlearn_lab.models.edits import sharing_copy
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import tensor_digest
from unlearn_lab.pipeline import job_in_parts
from unlearn_lab.report.page import write_report
from unlearn_lab.results.load import stored_job
from unlearn_lab.store.files import digest, locked
from unlearn_lab.sweep.arguments import quoted
from unlearn_lab.tasks.kinds import kind_of
from unlearn_lab.verdict.load import verdict_of


class Audit(NamedTuple):
    """The `verdict` is one word, as in `load_verdicts`, and `because` is the sentence with its numbers."""

    verdict: str
    because: str


def audit(
    original: Any,
    unlearned: Any,
    *,
    forget: Any,
    retain: Any,
    holdout: Any = None,
    retrained: Sequence[Any] = (),
    tokenizer: Any = None,
    group_column: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
) -> Audit:
    """Judge whether the weights of `unlearned` have forgotten the `forget` rows, which `original` has learned.

    A model is a Hugging Face or peft model, a folder or a Hub id. An original that is in memory needs its `tokenizer`.
    Rows are a list of dicts or texts, a DataFrame, a Dataset or a path. No model is changed, and no file is left unless
    `out` is given, which gets the results and the report. `overrides` are further settings, as the command takes them.
    """
    if tokenizer is None and not isinstance(original, str | os.PathLike):
        raise UserError("An original that is in memory needs its tokenizer. Pass tokenizer=.")
    with ExitStack() as held, terminal.calm(), torch.inference_mode(False), torch.enable_grad():
        folder = Path(out).expanduser() if out else Path(held.enter_context(TemporaryDirectory(prefix="unlearn_lab-")))
        copies = held.enter_context(_scratch(folder / "store" / ".inputs"))
        references = [retrained] if isinstance(retrained, str | os.PathLike | torch.nn.Module) else retrained
        options = Namespace(
            original=_saved_model(original, tokenizer, copies / "original"),
            unlearned=[_saved_model(unlearned, tokenizer, copies / "unlearned")],
            retrained=[_saved_model(model, tokenizer, copies / "retrained") for model in references],
            forget=_saved_rows(forget, copies / "forget"),
            retain=_saved_rows(retain, copies / "retain"),
            holdout=None if holdout is None else _saved_rows(holdout, copies / "holdout"),
            out=folder,
        )
        asks = kind_of(Repository(options.original, key="")) == "language" and has_questions(options.forget)
        options.overrides = ["llc=none", "logger=none", *["data=qa"] * asks]
        options.overrides += [f"data.group_column={quoted(group_column or '')}"] * bool(group_column) + [*overrides]
        command, (planned,) = audits_of(options)
        job = planned.splits.setup.job
        with closing(job_in_parts(job, command, planned=planned)) as parts:
            for _ in range(2 if out else 1):  # the second part is the measurements for the report
                next(parts)
        if out and job.report:
            write_report(job.folder.parent, folder / "report")
        verdict = verdict_of(stored_job(job.folder))
    return Audit(verdict.word, verdict.because)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose path is the same in each call so that the same inputs give the same job."""
    with locked(folder.with_suffix(".lock"), "another audit into the same folder"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _saved_model(model: Any, tokenizer: Any, folder: Path) -> str:
    """Return the model's location. One in memory is saved under its content, since the job is named after its path."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    model = getattr(model, "_orig_mod", model)  # torch.compile wraps a model, as do the parallel wrappers below
    model = (
        model.module if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel) else model
    )
    if hasattr(model, "merge_and_unload"):  # in 16 bits, merging would round an adapter's change away
        model = copy.deepcopy(model).cpu().float().merge_and_unload()
    if not hasattr(model, "save_pretrained"):
        raise UserError(f"{folder.name} is a {type(model).__name__}. Give a Hugging Face model, a folder or a Hub id.")
    twin: Any = sharing_copy(model)  # saving writes into the config
    with no_download_bars():
        twin.save_pretrained(folder := folder.with_name(f"{folder.name}-{tensor_digest(weights_of(twin))[:8]}"))
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return str(folder)


def _saved_rows(rows: Any, stem: Path) -> str:
    if isinstance(rows, str | os.PathLike):
        return os.fspath(rows)
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise UserError(
            f"{stem.name} is a {type(rows).__name__}. Give a list of rows, a DataFrame, a Dataset or a path."
        )
    records = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else rows
    text = "".join(
        json.dumps(row, default=lambda cell: getattr(cell, "tolist", cell.__str__)()) + "\n" for row in records
    )
    (path := stem.with_name(f"{stem.name}-{digest(text)[:8]}.jsonl")).write_text(text, encoding="utf-8")
    return str(path)
