"""Keeps a base model's digest (its hash) unchanged when a new version of transformers adds a default to its config.

The digest covers the whole config, and all of a job's store keys follow from it. So the store remembers each base's
config under its digest, in `.bases/`, and a base keeps that digest for as long as transformers reads both configs
alike.
"""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from unlearn_lab.config import ModelSettings
from unlearn_lab.job.inputs import Inputs
from unlearn_lab.models.base import Base, architecture_of
from unlearn_lab.store.entries import has_earlier_entries
from unlearn_lab.store.files import read_json, write_shared


def as_stored(base: Base, output_dir: Path, command: str) -> Base:
    """Return the base under the digest that this output folder already uses for it, if there is one."""
    records = {path.stem: path for path in sorted((output_dir / "store").glob(".bases/*.json"))}
    if base.digest in records:
        return base
    configs = _remembered(base, records)
    if has_earlier_entries(output_dir / "store", command):
        from unlearn_lab.migration.store import earlier_configs

        configs = itertools.chain(configs, earlier_configs(base, output_dir, set(records)))
    for digest, architecture in configs:
        if digest == base.digest:
            break
        if _reads_alike(base.template.config, architecture):
            return replace(base, known_as=digest)
    return base


def as_last_read(inputs: Inputs, model: ModelSettings, output_dir: Path) -> Inputs:
    """Take the weights' digest from the last job that read the same files, since a dry run reads no weights."""
    folder, template = Path(model.name).expanduser(), inputs.base.template
    folders = (folder, Path(template.config.name_or_path))  # an adapter and its base model have two
    changed = max((file.stat().st_mtime for one in folders for file in one.glob("*.*")), default=0)
    wanted = [model.name, model.frozen, model.dtype, len(inputs.task.classes)]
    for path in sorted(output_dir.glob("runs/*/*/job.json"), key=lambda path: -path.stat().st_mtime):
        if path.stat().st_mtime < changed:
            break
        if (
            not (origins := (record := read_json(path)).get("provenance"))
            or not (own := record["settings"]["model"])["pretrained"]
        ):
            continue
        found = [own["name"], own["frozen"], own.get("dtype", "float32"), len(origins["classes"] or ())]
        if found == wanted and inputs.base.commits.items() <= origins.get("commits", inputs.base.commits).items():
            encoder, base = origins["published"]
            encoder = inputs.encoder and replace(inputs.encoder, assumed=encoder)
            return replace(inputs, base=replace(inputs.base, assumed=base), encoder=encoder)
    return inputs


def remember(inputs: Inputs, store: Path) -> None:
    """Keep the config of the job's base, and of its frozen encoder, unless the store has it."""
    for base in filter(None, (inputs.encoder, inputs.base)):
        record = {"format": 1, "model": _model(base), "config": architecture_of(base.template.config)}
        with suppress(OSError):  # a store that cannot be written to is still read
            if not (path := store / ".bases" / f"{base.digest}.json").exists():
                write_shared(path, record)


def _model(base: Base) -> list[str]:
    return [type(base.template).__name__, base.weights_digest]


def _remembered(base: Base, records: dict[str, Path]) -> Iterator[tuple[str, dict[str, Any]]]:
    for digest, path in records.items():
        if (record := read_json(path)).get("model") == _model(base):
            yield digest, record["config"]


def _reads_alike(config: Any, other: dict[str, Any]) -> bool:
    """Tell whether the installed transformers fills in `other`, with its defaults, to the same config as `config`."""

    def filled(entries: dict[str, Any]) -> dict[str, Any]:
        return architecture_of(type(config).from_dict(json.loads(json.dumps(entries))))

    try:
        return filled(other) == filled(architecture_of(config))
    except Exception:  # validation has no common class of errors, and a config that it refuses is a different one
        return False
