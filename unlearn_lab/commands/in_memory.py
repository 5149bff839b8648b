"""The `audit` command as a function, for models and rows that are in memory."""

import os
import re
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pandas as pd
import torch

from unlearn_lab import terminal
from unlearn_lab.commands.audit import audits_of
from unlearn_lab.commands.copies import saved_model, saved_rows
from unlearn_lab.config.dotted import key_of
from unlearn_lab.data.read import has_questions
from unlearn_lab.errors import UserError, writing
from unlearn_lab.models.repository import Repository
from unlearn_lab.pipeline import job_in_parts
from unlearn_lab.report.page import write_report
from unlearn_lab.results.load import stored_job
from unlearn_lab.store.files import locked
from unlearn_lab.sweep.arguments import quoted
from unlearn_lab.tasks.kinds import kind_of
from unlearn_lab.verdict.load import verdict_of


class Audit(NamedTuple):
    """The `verdict` is one word, as in `load_verdicts`, and `because` is the sentence with its numbers.

    `subjects` has each forget subject's `row`, `verdict` and `p`, as in `load_subjects`.
    """

    verdict: str
    because: str
    subjects: pd.DataFrame


def audit(
    original: Any,
    unlearned: Any,
    *,
    forget: Any,
    retain: Any = None,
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
    overrides = overrides.split() if isinstance(overrides, str) else [*overrides]
    references = [retrained] if isinstance(retrained, str | os.PathLike | torch.nn.Module) else retrained or ()
    with ExitStack() as held, terminal.calm(), torch.inference_mode(False), torch.enable_grad():
        folder = Path(out).expanduser() if out else Path(held.enter_context(TemporaryDirectory(prefix="unlearn_lab-")))
        with writing(f"into {folder}", "Give another folder as `out`."):
            copies = held.enter_context(_scratch(folder / "store" / ".inputs"))
        rows = {"forget": forget, "retain": retain, "holdout": holdout}
        files = {role: None if own is None else saved_rows(own, copies / role) for role, own in rows.items()}
        options = Namespace(
            original=saved_model(original, tokenizer, copies / "original"),
            unlearned=[saved_model(unlearned, tokenizer, copies / "unlearned")],
            retrained=[saved_model(model, tokenizer, copies / "retrained") for model in references],
            **files,
            out=folder,
            config_dir=None,
        )
        asks = any(map(has_questions, filter(None, files.values()))) or "data.answer_column" in map(key_of, overrides)
        asks &= kind_of(Repository(options.original, key="")) == "language"
        options.overrides = ["llc=none", "logger=none", *["data=qa"] * asks]
        options.overrides += [f"data.group_column={quoted(group_column or '')}"] * bool(group_column) + overrides
        command, (planned,) = audits_of(options)
        job = planned.splits.setup.job
        with closing(job_in_parts(job, command, planned=planned)) as parts:
            for _ in range(2 if out else 1):  # the second part is the measurements for the report
                next(parts)
        if out and job.report:
            write_report(job.folder.parent, folder / "report")
        verdict = verdict_of(stored_job(job.folder))
    return Audit(verdict.word, verdict.because, verdict.subjects)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose path is the same in each call so that the same inputs give the same job."""
    with locked(folder.with_suffix(".lock"), "another audit into the same folder"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        except UserError as error:  # the user knows the arguments, and not their copies
            raise UserError(re.sub(rf"(\S+=)?{re.escape(str(folder))}/(\w+)[\w.-]*\w", r"`\2`", str(error))) from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
