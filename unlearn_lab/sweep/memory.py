"""An estimate of the memory and the disk that a job needs, from the shapes of its model and its rows alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import psutil
import torch
from torch import nn

from unlearn_lab.attacks.relearn import RATES
from unlearn_lab.errors import UserError
from unlearn_lab.job.devices import described
from unlearn_lab.job.inputs import Inputs
from unlearn_lab.job.setup import Setup
from unlearn_lab.methods.gradients import OneEdit
from unlearn_lab.methods.method import Method
from unlearn_lab.models.blocks import blocks, matrices
from unlearn_lab.models.half_precision import NARROW
from unlearn_lab.models.lora import adaptable
from unlearn_lab.models.pass_sizes import generated_bytes, sizes_on
from unlearn_lab.sweep.footprint import GB, Footprint, Shape, Training, remedy
from unlearn_lab.training.given import Given
from unlearn_lab.training.stage import Stage

_DECOYS = 16  # about how many times as many tokens the decoys have as their rows


def needs_of(setup: Setup, stages: Sequence[Stage]) -> str:
    """Describe the job's device, memory and disk space, and add how to make it fit if it does not."""
    footprint, room = footprint_of(setup, stages), _available(setup)
    peak, work = footprint.peak()
    where = " of each GPU's" if footprint.on_gpu and footprint.devices > 1 else " of GPU" * footprint.on_gpu or " of"
    text = (
        f"on {described(setup.devices)}: about {peak / GB:.1f} GB{where} memory at the peak (in {work}), "
        + f"{footprint.host() / GB:.1f} GB of main memory, " * footprint.on_gpu
        + f"and {footprint.disk() / GB:.2f} GB of disk"
    )
    if room is None:
        return f"{text}\n  Add trainer.memory_gb=SIZE, the device's memory, to see which settings would make it fit."
    return text if peak <= room else f"{text}\n  {_advice(footprint, room)}"


def require_room(setup: Setup, stages: Sequence[Stage]) -> float:
    """Refuse a job whose estimate is over its device's memory, and return the GB of main memory that it needs."""
    footprint, room = footprint_of(setup, stages), _available(setup)
    peak, work = footprint.peak()
    stored = not setup.job.audit and all(setup.store.has(s.step) for s in stages if not isinstance(s, Given))
    if room and peak > room and not stored:
        raise UserError(
            f"The job needs about {peak / GB:.1f} GB of memory on {described(setup.devices)}, in {work}. "
            f"{_advice(footprint, room)}\nTo try it all the same, set trainer.memory_gb={math.ceil(peak / GB)}."
        )
    return footprint.host() / GB


def _advice(footprint: Footprint, room: float) -> str:
    found = remedy(footprint, room)
    advice = f"It would take {found[1] / GB:.1f} GB with: {' '.join(found[0])}" if found else "No setting is enough."
    return f"That does not fit in {room / GB:.1f} GB. {advice}"


def footprint_of(setup: Setup, stages: Sequence[Stage]) -> Footprint:
    job, inputs = setup.job, setup.inputs
    trained = [_training_of(stage) for stage in stages if not isinstance(stage, Given)]
    if "relearn" in job.verdict.tests:
        rows = -(-job.verdict.batch_size // job.trainer.accumulate_grad_batches)
        trained.append(Training("the verdict's relearning test", "verdict", RATES, rows, job.verdict_lora_rank))
    return Footprint(
        shape=shape_of(inputs) if job.data.answers else replace(shape_of(inputs), generated=0),
        stages=tuple(trained),
        on_gpu=setup.device.type != "cpu",
        sizes=sizes_on(setup.device),
        narrow=inputs.base.dtype != torch.float32,
        mixed=setup.precision == "bf16-mixed",
        checkpointed=job.trainer.activation_checkpointing,
        devices=job.trainer.devices,
        accumulates=job.trainer.accumulate_grad_batches > 1,
        live=not inputs.large and job.trainer.devices == 1,
        llcs=(job.paper_when != "never", job.anchored_when != "never"),
        llc_tokens=job.llc.batch_size
        * min(shape_of(inputs).tokens, (not job.data.answers and job.llc.max_length) or 2**20),
        llc_bytes=job.llc.memory_gb * GB,
        given=len(job.given_retrained) + bool(job.audit),
    )


def _available(setup: Setup) -> float | None:
    """Return the bytes of memory that the job may take, or None for a device that is elsewhere and of unknown size."""
    job, device = setup.job, setup.device
    if stated := job.trainer.memory_gb or (device.type == "cpu" and job.launcher.memory_gb):
        return stated * GB
    if job.launcher.kind == "slurm" or not torch.get_device_module(device).is_available():
        return None
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return (
        torch.cuda.get_device_properties(device).total_memory
        if device.type == "cuda"
        else psutil.virtual_memory().total
    )


def _training_of(stage: Stage) -> Training:
    inputs, settings = stage.setup.inputs, stage.settings
    from_base = not isinstance(stage.start, Stage) or isinstance(stage.start, Given)
    found = Training(stage.label, stage.settings_group, settings.epochs, settings.batch_size, settings.lora_rank)
    if not isinstance(method := stage.module(**stage.arguments), Method):
        return replace(found, from_base=from_base, adaptable=stage.phase != "pretrain")
    found = replace(found, extra=method.working_copies, adaptable=not method.no_lora, shards=method.takes_steps)
    found = replace(found, logits=method.reads_logits)
    share = sum(parameter.numel() for parameter in method.trained(inputs.base.template)) / shape_of(inputs).parameters
    share = 1.0 if isinstance(method, OneEdit) else share
    frozen = len(stage.helpers) + (method.keeps_reference or bool(settings.lora_rank))
    streams = 1 if getattr(method, "retain_weight", method.reads_retain) == 0 else 2
    return replace(
        found, rows=streams * found.rows, share=share, frozen=frozen, from_base=from_base and not stage.step.code.files
    )


@lru_cache(maxsize=1)
def shape_of(inputs: Inputs) -> Shape:
    model = inputs.base.template
    layers, stack = [layer.weight for layer in adaptable(model).values()], blocks(model)
    head = model.get_output_embeddings() if stack else None
    narrowable: set[Any] = {part.weight for part in model.modules() if type(part) in (nn.Linear, nn.Embedding)}
    narrowable |= {parameter for parameter in model.parameters() if parameter.dtype in NARROW}
    return Shape(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        adaptable=sum(weight.numel() for weight in layers),
        sides=sum(sum(weight.shape) for weight in layers),
        depth=max(len(stack), 1),
        width=getattr(model.config.get_text_config(), "hidden_size", 1024),
        head=head.weight.numel() if isinstance(head, nn.Linear) else 0,
        flow=sum(sum(weight.shape[-2:]) for weight in matrices(stack[0]).values()) if stack else 0,
        tokens=max(rows.columns["input_ids"].shape[1] for rows in inputs.tokens.values()),
        narrowable=sum(weight.numel() for weight in narrowable),
        float16=inputs.base.dtype == torch.float16,
        generated=generated_bytes(model.config),
        read=_DECOYS * max(int(rows.columns["attention_mask"].sum()) for rows in inputs.tokens.values()),
    )
