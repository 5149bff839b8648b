"""The `export` command: a stored checkpoint as a Hugging Face folder."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from unlearn_lab import terminal
from unlearn_lab.errors import UserError
from unlearn_lab.job.inputs import no_download_bars
from unlearn_lab.job.setup import require_files
from unlearn_lab.models import frozen, load
from unlearn_lab.models.base import Base, Checkpoint
from unlearn_lab.models.edits import tensors_of
from unlearn_lab.results.record import read_record
from unlearn_lab.store.entries import read_entry
from unlearn_lab.store.files import follow_umask


def main(options: Namespace) -> int:
    job, out = options.job, options.out
    if not (job / "job.json").is_file():
        below = next((path.parent for path in job.rglob("job.json")), None)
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
        model: Any = base.load(checkpoint)
        if added := sorted(tensors_of(model).keys() - tensors_of(base.template).keys()):
            raise UserError(f"The method added {added[0]}, which `from_pretrained` would drop. It cannot be exported.")
        if classes := record["provenance"]["classes"]:
            model.config.id2label = dict(enumerate(classes))
            model.config.label2id = {label: number for number, label in enumerate(classes)}
        tokenizer.save_pretrained(out)
        model.save_pretrained(out)
    follow_umask(out)
    terminal.say(f"Exported {name.replace('/', ', epoch ')} to {out}")
    return 0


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
    """The model under the job's checkpoints: with its encoder, where that was frozen."""
    settings, provenance = record["settings"]["model"], record["provenance"]
    if not settings["pretrained"]:
        entry = read_entry(store / provenance["architecture"])
        for name in entry.files:
            entry.file(name)
        config, tokenizer = AutoConfig.from_pretrained(entry.folder), AutoTokenizer.from_pretrained(entry.folder)
        return load.untrained(config, tokenizer, config.max_position_embeddings), tokenizer
    name, classes = moved or settings["name"], provenance["classes"]
    base, tokenizer = load.classifier(name, len(classes)) if classes else load.language_model(name)
    parts = frozen.split(base) if settings["frozen"] else (None, base)
    if [part and part.weights_digest for part in parts] != provenance["published"]:
        raise UserError(f"{name} does not have the weights that the job started from. Give those with --base.")
    return base, tokenizer
