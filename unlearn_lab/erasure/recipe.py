"""Works out how the old model was made, as the settings of a job."""

import json
import pickletools
import zipfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from unlearn_lab.config import Job
from unlearn_lab.config.dotted import key_of
from unlearn_lab.data.read import has_questions
from unlearn_lab.errors import UserError
from unlearn_lab.models import load
from unlearn_lab.models.repository import Repository
from unlearn_lab.sweep.arguments import parse, quoted
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.tasks.kinds import TASKS, kind_of

WINDOW = 1024  # the most tokens in a row of running text, as in the library TRL
_OF_THE_TRAINER = (
    "finetune.epochs=3 finetune.lr=5e-5 finetune.batch_size=8 finetune.weight_decay=0 finetune.schedule=linear "
    "finetune.warmup=0 finetune.clip=1"
)
_FIXED = (
    "model=hf method=none retrain.repeats=0 relearn.epochs=0 llc=none logger=none sweep=erase show_text=false "
    "data.extra_rows=0 data.held_out_rows=0 forget=corpus"
)
_OF_QUESTIONS = ("data.question_column", "data.answer_column", "data.template", "data.system_prompt")
_ALLOWED = [*"finetune trainer verdict seed show_text model.dtype model.revision".split(), *_OF_QUESTIONS]  # noqa: SIM905
_ALLOWED += [f"data.{key}" for key in ("template_args", "text_column", "pair_column", "label_column", "classes")]
_ALLOWED += ["data.max_length", "data.max_gb", "data.subset"]
_SETTINGS = {  # for some arguments of transformers' Trainer
    "num_train_epochs": "finetune.epochs",
    "learning_rate": "finetune.lr",
    "per_device_train_batch_size": "finetune.batch_size",
    "gradient_accumulation_steps": "trainer.accumulate_grad_batches",
}


def job_for(options: Namespace, work: Path, earlier: Sequence[str]) -> Job:
    """Compose the job that retrains. Its own files go into `work`. `earlier` overrides replace the defaults."""
    typed = {key_of(override): override.partition("=")[2] for override in options.overrides}
    if odd := [
        key for key in typed if key != "data" and not f"{key}.".startswith(tuple(f"{own}." for own in _ALLOWED))
    ]:
        raise UserError(f"{odd[0]} does not apply to erase. It takes: {', '.join(_ALLOWED)}.")
    if typed.get("finetune.epochs") == "0" or typed.get("data", "qa") not in ("qa", "text", "labelled"):
        raise UserError(
            "erase retrains on your file, so it needs finetune.epochs above 0, and data=qa, text or labelled."
        )
    old = old_model(options) if options.model and options.base else None
    kind = kind_of(old) if old and Repository(options.base, key="--base ").config() else "language"
    asks = "data.text_column" not in typed and (typed.keys() & {*_OF_QUESTIONS} or has_questions(str(options.data)))
    data = typed.get("data") or ("labelled" if kind == "classifier" else "qa" if asks else "text")
    paths = {"model.name": options.base or "none", "model.like": options.model, "output_dir": work}
    paths |= dict.fromkeys(("data.train" if data == "labelled" else "data.retain", "data.forget"), options.data)
    found = [f"data={data}", *(f"{key}={quoted(str(value))}" for key, value in paths.items() if value)]
    found += ["verdict.tests=[]"] * (not options.retrained)
    if old and data != "qa":
        context = load.stated_context(old.config(), TASKS[kind].auto)
        found.append(f"data.max_length={min(context or WINDOW, WINDOW)}")
    if old and not old.under and (classes := TASKS[kind].saved_classes(old)):
        found.append(f"data.classes=[{','.join(map(quoted, classes))}]")
    if old and old.under:
        found.append(
            f"finetune.lora_rank={json.loads((old.folder() / 'adapter_config.json').read_bytes()).get('r', 8)}"
        )
    (job,) = jobs_of(parse([*_FIXED.split(), *_OF_THE_TRAINER.split(), *earlier, *found, *options.overrides]))
    return job


def old_model(options: Namespace) -> Repository:
    return Repository(options.model, key="--model ", beneath=options.base)


def other_settings(job: Job, folder: Path) -> str:
    """Return the overrides that would train as the folder's training_args.bin says, where the job's settings differ.

    The file is a pickle, which could run any code. So only its list of instructions is read.
    """
    saved: dict[str, Any] = {}
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile):
        with zipfile.ZipFile(folder / "training_args.bin") as archive:
            content = archive.open(next(name for name in archive.namelist() if name.endswith("data.pkl"))).read(2**20)
        values = [value for code, value, _ in pickletools.genops(content) if "PUT" not in code.name]
        saved = {_SETTINGS[name]: value for name, value in pairwise(values) if name in _SETTINGS}
    now = {key: getattr(getattr(job, key.partition(".")[0]), key.partition(".")[2]) for key in _SETTINGS.values()}
    return " ".join(f"{key}={own:g}" for key, own in saved.items() if isinstance(own, int | float) and own != now[key])
