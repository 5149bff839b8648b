"""Resolves a job's settings to its devices and its precision."""

import torch

from unlearn_lab.config import Job
from unlearn_lab.errors import UserError


def devices_of(job: Job, elsewhere: bool) -> tuple[torch.device, ...]:
    """Choose the job's devices. If it is to run `elsewhere`, only its settings count, and not this machine's GPUs."""
    name, count, seen = job.trainer.device, job.trainer.devices, torch.cuda.device_count()
    wanted = name.startswith("cuda") or (name == "auto" and job.launcher.gpus)
    if not (wanted or (name == "auto" and seen and not elsewhere)):
        return (torch.device("cpu"),) * count
    first = int(name.partition(":")[2] or (torch.cuda.current_device() if seen and not elsewhere else 0))
    if first + count > seen and not elsewhere:
        asked = "SLURM was asked for a GPU" if name == "auto" and wanted else f"trainer.device={name}"
        raise UserError(
            f"{asked}{f' with trainer.devices={count}' * (count > 1)}, but PyTorch sees {seen} GPUs. Check that it "
            "is a CUDA build, or set trainer.device=cpu."
        )
    return tuple(torch.device("cuda", index) for index in range(first, first + count))


def precision_of(job: Job, device: torch.device, elsewhere: bool) -> str:
    if job.trainer.precision != "auto":
        return job.trainer.precision
    # A V100 or a T4 only emulates bfloat16, which is slower than float32.
    narrow = device.type == "cuda" and (elsewhere or torch.cuda.is_bf16_supported(including_emulation=False))
    return "bf16-mixed" if narrow else "32-true"


def described(devices: tuple[torch.device, ...]) -> str:
    """Describe the devices, as in `cpu`, `cpu, in 2 processes` or `cuda:0 and cuda:1 (NVIDIA H100)`."""
    if devices[0].type == "cpu":
        return "cpu" + f", in {len(devices)} processes" * (len(devices) > 1)
    here = devices[0].index < torch.cuda.device_count()
    return " and ".join(map(str, devices)) + (f" ({torch.cuda.get_device_name(devices[0])})" if here else "")
