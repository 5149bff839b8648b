"""The `export` command: a stored checkpoint as a Hugging Face folder, of a whole model or of an adapter."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from unlearn_lab import terminal
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.inputs import no_download_bars
from unlearn_lab.job.setup import require_files
from unlearn_lab.models import frozen, load
from unlearn_lab.models.base import Base, Checkpoint, names_in, save_tensors
from unlearn_lab.models.edits import tensors_of
from unlearn_lab.models.lora import Factors, as_one_adapter, factors_in, is_factor
from unlearn_lab.models.narrow import exact_parameters, set_exactly
from unlearn_lab.models.repository import Repository
from unlearn_lab.results.record import RECORD, read_record
from unlearn_lab.store.entries import read_entry
from unlearn_lab.store.files import follow_umask


def main(options: Namespace) -> int:
    job, out = options.job, options.out
    if not (job / RECORD).is_file():
        below = next((path.parent for path in job.rglob(RECORD)), None)
        raise UserError(f"{job} is not a job's folder." + (f" Give one, such as {below}." if below else ""))
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"--out {out} is not empty. Give a new folder.")
    record, store = read_record(job), job.resolve().parents[2] / "store"
    name, stored = _chosen(record.get("checkpoints", {}), options)
    files = [store / file for file in stored["files"]]
    require_files(files)
    checkpoint = Checkpoint("", stored["seed"], tuple(read_entry(file.parent).file(file.name) for file in files))
    with no_download_bars():
        base, tokenizer = _base(record, store, options.base)
        adapters = (
            None if options.merged or options.float32 or record["provenance"]["classes"] else _adapters(base, files)
        )
        if adapters:
            what = _write_adapter(base, adapters, out)
            if options.phase == "unlearn":
                notify(
                    "Whoever has this adapter can take the unlearning off again and get the original. The verdict "
                    "is about the whole model, which --merged writes."
                )
        else:
            dtype = torch.float32 if options.float32 else base.dtype
            what = _write_model(base, checkpoint, dtype, record["provenance"]["classes"], out)
        tokenizer.save_pretrained(out)
    follow_umask(out)
    terminal.say(f"Exported {name.replace('/', ', epoch ')} to {out}, as {what}.")
    return 0


def _adapters(base: Base, files: Sequence[Path]) -> list[Factors] | None:
    """Return the adapters that turn the published model into the checkpoint, or None if adapters alone do not."""
    if base.new or (base.under and not base.adapter) or not all(all(map(is_factor, names_in(file))) for file in files):
        return None
    return [*filter(None, [base.adapter, *(factors_in(load_file(file)) for file in files)])]


def _write_adapter(base: Base, adapters: list[Factors], out: Path) -> str:
    config, tensors = as_one_adapter(adapters, base.template)
    under = base.under or base.template.name_or_path
    config.base_model_name_or_path = str(folder.resolve()) if (folder := Path(under).expanduser()).is_dir() else under
    config.revision, config.inference_mode = base.commits.get(under), True
    config.save_pretrained(out)
    save_tensors(tensors, out / "adapter_model.safetensors", {"format": "pt"})
    return f"an adapter of rank {config.r} for {config.base_model_name_or_path}"


def _write_model(base: Base, checkpoint: Checkpoint, dtype: torch.dtype, classes: list[str] | None, out: Path) -> str:
    model: Any = base.load(checkpoint, shared=True)
    if added := sorted(tensors_of(model).keys() - tensors_of(base.template).keys()):
        raise UserError(f"The method added {added[0]}, which `from_pretrained` would drop. It cannot be exported.")
    if classes:
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {label: number for number, label in enumerate(classes)}
    error = change = 0.0
    for name, exact in exact_parameters(model):
        change += float((exact - model.get_parameter(name).detach()).square().sum())
        error += float((exact - (rounded := exact.to(dtype))).square().sum())
        set_exactly(model, name, rounded)
    kind = str(dtype).removeprefix("torch.")
    if error:
        share = f": the error is {(error / change) ** 0.5:.0%} of its change" if change else ""
        notify(
            f"Merging the adapter into {kind} weights rounds it{share}. The job's results are those of the exact "
            "merge, which --float32 writes."
        )
    model.save_pretrained(out)
    return f"a whole model in {kind}"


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


def _base(record: dict[str, Any], store: Path, moved: str | None) -> tuple[Base, Any]:
    """Load the model that the job's checkpoints start from, including any frozen encoder, and its tokenizer."""
    settings, provenance = record["settings"]["model"], record["provenance"]
    dtype = settings.get("dtype", "float32")
    if not settings["pretrained"]:
        entry = read_entry(store / provenance["architecture"])
        for name in entry.files:
            entry.file(name)
        config, tokenizer = AutoConfig.from_pretrained(entry.folder), AutoTokenizer.from_pretrained(entry.folder)
        return load.untrained(config, tokenizer, config.max_position_embeddings, dtype), tokenizer
    name, classes = moved or settings["name"], provenance["classes"]
    files = Repository(name, provenance.get("commits", {}).get(name), dtype)
    base, tokenizer = load.classifier(files, len(classes)) if classes else load.language_model(files)
    parts = frozen.split(base) if settings["frozen"] else (None, base)
    if [part and part.weights_digest for part in parts] != provenance["published"]:
        raise UserError(f"{name} does not have the weights that the job started from. Give those with --base.")
    return base, tokenizer
