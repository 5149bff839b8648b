"""The `export` command: writes a job's model as a Hugging Face folder, with its tokenizer and a model card."""

import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from unlearn_lab import terminal
from unlearn_lab.errors import UserError, writing
from unlearn_lab.job.inputs import no_download_bars
from unlearn_lab.job.saving import save_model
from unlearn_lab.job.setup import require_files
from unlearn_lab.models import load
from unlearn_lab.models.base import Base, names_in, save_tensors
from unlearn_lab.models.half_precision import NARROW
from unlearn_lab.models.lora import Factors, as_one_adapter, factors_in, is_factor
from unlearn_lab.models.repository import Repository
from unlearn_lab.report.model_card import Written, model_card, verdict_lines
from unlearn_lab.results.load import stored_job
from unlearn_lab.results.record import RECORD
from unlearn_lab.store.entries import read_entry
from unlearn_lab.store.files import DRAFT, follow_umask, locked
from unlearn_lab.store.written import record_all
from unlearn_lab.tasks import frozen_encoder
from unlearn_lab.tasks.kinds import TASKS
from unlearn_lab.tasks.task import Task


def main(options: Namespace) -> int:
    job, out = options.job, options.out
    if not (job / RECORD).is_file():
        below = next((path.parent for path in job.rglob(RECORD)), None)
        raise UserError(f"{job} is not a job's folder." + (f" Give one, such as {below}." if below else ""))
    stored, store = stored_job(job), job.resolve().parents[2] / "store"
    name, chosen = _chosen(stored.record.get("checkpoints", {}), options)
    files = [store / file for file in chosen["files"]]
    require_files(files)
    with _whole_or_not_at_all(out) as draft, no_download_bars():
        task = TASKS[stored.record["settings"]["model"]["kind"]](
            classes=tuple(stored.record["provenance"]["classes"] or ())
        )
        base, tokenizer = _base(stored.record, task, store, options.base)
        checkpoint = replace(base, known_as=stored.record["provenance"]["base"]).start(chosen["seed"])
        for file in files:
            entry = read_entry(file.parent)
            checkpoint = checkpoint.then(entry.file(file.name), entry.files[file.name])
        if chosen.get("digest", checkpoint.digest) != checkpoint.digest:
            raise UserError(f"{name} has been trained again since this job measured it. Run the job's command again.")
        if not options.merged:
            written = _write_adapter(base, None if task.adapts_head else _adapters(base, files), draft)
        else:
            narrow = base.dtype if base.dtype in NARROW else torch.bfloat16
            rounded = save_model(base, checkpoint, dtype := torch.float32 if options.float32 else narrow, task, draft)
            written = Written(f"a whole model in {str(dtype).removeprefix('torch.')}", rounded=rounded)
        tokenizer.save_pretrained(draft)
        verdict = verdict_lines(stored, name, written)
        (draft / "README.md").write_text(model_card(stored, name, written, verdict), encoding="utf-8")
        follow_umask(draft)
        record_all(draft)  # so that its files are never read as rows
    terminal.say("\n".join([f"Exported {name.replace('/', ', epoch ')} to {out}, as {written.what}.", *verdict]))
    return 0


@contextmanager
def _whole_or_not_at_all(out: Path) -> Iterator[Path]:
    """Yield a draft folder, which becomes `out` if all goes well. The next export removes a killed one's draft.

    An empty `out` that already exists is filled and not replaced, since it may be a mount or have its own permissions.
    """
    with writing(f"the export to {out}", "Give another folder with --out."):
        draft = out / DRAFT if out.is_dir() else out.with_name(f".{out.name}{DRAFT}")
        with locked(draft.with_name(f"{draft.name}.lock"), f"another command, which is exporting to {out}"):
            if out.exists() and (out.is_file() or any(not path.name.startswith(DRAFT) for path in out.iterdir())):
                raise UserError(f"--out {out} is not empty. Give a new folder.")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                yield draft
                if draft.parent == out:
                    for path in [*draft.iterdir()]:
                        path.rename(out / path.name)
                else:
                    draft.rename(out)
            finally:
                shutil.rmtree(draft, ignore_errors=True)


def _adapters(base: Base, files: Sequence[Path]) -> list[Factors] | None:
    """Return the adapters that turn the published model into the checkpoint, or None if adapters alone do not."""
    if base.new or (base.under and not base.adapter) or not all(all(map(is_factor, names_in(file))) for file in files):
        return None
    return [*filter(None, [base.adapter, *(factors_in(load_file(file)) for file in files)])]


def _write_adapter(base: Base, adapters: list[Factors] | None, out: Path) -> Written:
    if not adapters:
        raise UserError(
            "--no-merged writes an adapter, and this checkpoint is more than an adapter. Leave that flag out."
        )
    config, tensors = as_one_adapter(adapters, base.template)
    under = base.under or base.template.name_or_path
    config.base_model_name_or_path = str(folder.resolve()) if (folder := Path(under).expanduser()).is_dir() else under
    config.revision, config.inference_mode = base.commits.get(under), True
    config.save_pretrained(out)
    save_tensors(tensors, out / "adapter_model.safetensors", {"format": "pt"})
    return Written(f"an adapter of rank {config.r} for {config.base_model_name_or_path}", adapter=True)


def _chosen(checkpoints: dict[str, Any], options: Namespace) -> tuple[str, Any]:
    label = f"retrain {options.repeat}" if options.phase == "retrain" else options.phase
    names = [name for name in checkpoints if name.partition("/")[0] == label]
    name = names[-1] if names and options.epoch is None else f"{label}/{options.epoch}"
    if name not in checkpoints:
        asked = label if options.epoch is None else name
        raise UserError(
            f"The job has no checkpoint {asked}. By phase/epoch, it has: {', '.join(checkpoints) or 'none'}."
        )
    return name, checkpoints[name]


def _base(record: dict[str, Any], task: Task, store: Path, moved: str | None) -> tuple[Base, Any]:
    """Load the model that the job's checkpoints start from, including any frozen encoder, and its tokenizer."""
    settings, provenance = record["settings"]["model"], record["provenance"]
    dtype = settings.get("dtype", "float32")
    if not settings["pretrained"]:
        entry = read_entry(store / provenance["architecture"])
        for name in entry.files:
            entry.file(name)
        config, tokenizer = AutoConfig.from_pretrained(entry.folder), AutoTokenizer.from_pretrained(entry.folder)
        return load.untrained(config, tokenizer, config.max_position_embeddings, dtype), tokenizer
    name = moved or settings["name"]
    like = Repository(settings["like"], key="", beneath=name) if settings.get("like") else None
    files = Repository(name, provenance.get("commits", {}).get(name), dtype, key="--base ", like=like)
    base, tokenizer = task.load(files)
    parts = frozen_encoder.split(base) if settings["frozen"] else (None, base)
    if [part and part.weights_digest for part in parts] != provenance["published"]:
        raise UserError(f"{name} does not have the weights that the job started from. Give those with --base.")
    return base, tokenizer
