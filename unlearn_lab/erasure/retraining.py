"""Trains the base again on the rows that remain, and writes the new model in the form of the old one."""

import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from unlearn_lab import seeds
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.job.given import load_given
from unlearn_lab.job.inputs import Inputs, no_download_bars
from unlearn_lab.job.saving import save_model
from unlearn_lab.job.splits import Splits
from unlearn_lab.models.edits import tensors_of
from unlearn_lab.models.lora import adapt_like, saves_embeddings
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rows import IGNORE, Rows
from unlearn_lab.phases.retraining import Retraining
from unlearn_lab.training.stage import Stage, checkpoint_of

_LEARNED = 0.75  # the share of the base's loss on the questions, below which a model was trained on them


def learned_the_questions(inputs: Inputs, old: str, device: torch.device) -> bool:
    """Tell whether the old model was trained on the questions too: it then predicts them far better than the base.

    An old model that does far worse than the base on its own training rows is refused.
    """
    rows = inputs.tokens["retain"]
    parts = [rows := rows.take(seeds.draw(len(rows), min(len(rows), 8), 0, "questions"))]
    if (labels := rows.columns.get("labels")) is not None and labels.ndim > 1:
        parts.append(Rows(rows.columns | {"labels": rows.columns["input_ids"].where(labels == IGNORE, IGNORE)}, True))
    loads = partial(load_given, inputs, old), partial(inputs.base.load, inputs.base.start(0), shared=True)
    own, base = ([row_losses(m, inputs.task, p).mean() for p in parts] for m in (load().to(device) for load in loads))
    if own[0] > 2 * base[0] + 1:
        raise UserError(
            f"--base knows the rows far better than --model does: their losses are {base[0]:.2f} and {own[0]:.2f}. "
            "Check that the two are not swapped, and that data.template is the form that you trained on."
        )
    return bool(parts[1:] and own[1] < _LEARNED * base[1])


def stage_of(splits: Splits, old: Repository, all_tokens: bool = False) -> Stage:
    job = splits.setup.job
    adapter = str(old.folder()) if old.under and job.finetune.lora_rank else None
    arguments = {"passes": job.finetune.epochs, "adapter": adapter, "all_tokens": all_tokens}
    settings, start = job.finetune.model_copy(update={"epochs": 1}), splits.inputs.base.start(job.seed)
    return Stage(splits, "retrain", Retraining, settings, start, arguments)


def write_model(stage: Stage, old: Repository, out: Path) -> None:
    """Write the trained stage as an adapter if the old model is one, and else whole, in the old weights' type."""
    inputs, checkpoint, adapter = stage.setup.inputs, checkpoint_of(stage), stage.arguments["adapter"]
    with no_download_bars():
        if adapter:
            model = inputs.base.load(inputs.base.start(checkpoint.seed), shared=True)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(stage.seed)
                wrapped, own = adapt_like(model, adapter, stage.settings.lora_rank or 0), tensors_of(model)
            for name, tensor in load_file(checkpoint.files[-1]).items():
                own[name].data = tensor
            wrapped.save_pretrained(out, save_embedding_layers=saves_embeddings(adapter, None))
            (out / "README.md").unlink(missing_ok=True)
        else:
            save_model(inputs.base, checkpoint, old.config().dtype or torch.float32, inputs.task, out)
            for name in () if old.under else ("config.json", "generation_config.json"):
                if (old.folder() / name).exists():
                    shutil.copyfile(old.folder() / name, out / name)
        inputs.tokenizer.save_pretrained(out)
