"""Writes models and rows that are in memory to files, from which an audit reads them."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoTokenizer

from unlearn_lab.errors import UserError, first_line
from unlearn_lab.job.inputs import no_download_bars
from unlearn_lab.models.base import weights_of
from unlearn_lab.models.edits import sharing_copy
from unlearn_lab.models.rows import tensor_digest
from unlearn_lab.store.files import digest


def saved_model(model: Any, tokenizer: Any, folder: Path) -> str:
    """Return the model's location. One in memory is saved under its content, since the job is named after its path."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    model = getattr(model, "_orig_mod", model)  # torch.compile wraps a model, as do the parallel wrappers below
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    if not hasattr(model, "save_pretrained"):
        raise UserError(f"{folder.name} is a {type(model).__name__}. Give a Hugging Face model, a folder or a Hub id.")
    fault = (
        f"The weights of `{folder.name}` alone do not give its outputs. It may have hooks, pruning masks or a disabled "
        "adapter, or peft may have changed it in place: give a plain copy of it, made before that."
    )
    try:  # in 16 bits, merging would round an adapter's change away, and saving writes into the config
        adapted = hasattr(model, "merge_and_unload")
        twin: Any = copy.deepcopy(model).cpu().float().merge_and_unload() if adapted else sharing_copy(model)
    except RuntimeError as error:
        raise UserError(f"{fault} ({first_line(error)})") from None
    with no_download_bars():
        twin.save_pretrained(folder := folder.with_name(f"{folder.name}-{tensor_digest(weights_of(twin))[:8]}"))
        if any(".base_layer." in name for name in twin.state_dict()) or not _gives_the_same(model, twin, folder):
            raise UserError(fault)
    if tokenizer is not None:
        named = isinstance(tokenizer, str | os.PathLike)
        (AutoTokenizer.from_pretrained(tokenizer) if named else tokenizer).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def _gives_the_same(model: Any, twin: Any, folder: Path) -> bool:
    """Tell whether the saved model has the logits of the one in memory, up to what their precision explains."""
    ids, training = torch.arange(3, 11)[None], [module for module in model.modules() if module.training]
    try:
        own = model.eval()(input_ids=ids.to(model.device)).logits.float().cpu()
    finally:
        for module in training:
            module.training = True
    with torch.random.fork_rng():
        saved = type(twin).from_pretrained(folder, dtype=twin.dtype)(input_ids=ids).logits.float()
    tolerance = max(0.005, 30 * torch.finfo(model.dtype).eps)
    return not (own - saved).norm() > tolerance * saved.norm()  # weights that are no numbers get their verdict later


def saved_rows(rows: Any, stem: Path) -> str:
    if isinstance(rows, str | os.PathLike):
        return os.fspath(rows)
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        kind = type(rows).__name__
        raise UserError(f"{stem.name} is a {kind}. Give a list of rows, a DataFrame, a Dataset or a path.")
    # A Dataset may be set to yield tables or tensors, and `to_list` gives its plain rows.
    records = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else getattr(rows, "to_list", lambda: [*rows])()
    if records and all(isinstance(row, str | os.PathLike) and os.path.isfile(row) for row in records):  # noqa: PTH113
        raise UserError(f"{stem.name} is a list of files. Give one path, which may be a folder or a pattern.")
    text = "".join(
        json.dumps(row, default=lambda cell: getattr(cell, "tolist", cell.__str__)()) + "\n" for row in records
    )
    (path := stem.with_name(f"{stem.name}-{digest(text)[:8]}.jsonl")).write_text(text, encoding="utf-8")
    return str(path)
