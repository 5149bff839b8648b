"""Resolves a job's settings to its devices and its precision."""

import torch

from unlearn_lab.config import Job
from unlearn_lab.errors import UserError, notify
from unlearn_lab.store.entries import has_earlier_entries


def devices_of(job: Job, elsewhere: bool, command: str) -> tuple[torch.device, ...]:
    """Choose the job's devices. If it is to run `elsewhere`, only its settings count, and not this machine's GPUs."""
    name, count, seen = job.trainer.device, job.trainer.devices, torch.cuda.device_count()
    wanted = name.startswith("cuda") or (name == "auto" and job.launcher.gpus)
    if name == "mps" and not (elsewhere or torch.backends.mps.is_available()):
        raise UserError("trainer.device=mps, but PyTorch sees no Apple GPU here. Set trainer.device=cpu.")
    apple = name == "auto" and count == 1 and not (wanted or elsewhere) and torch.backends.mps.is_available()
    if name == "mps" or (apple and not _earlier(job, command, "trainer.device=mps", "cpu")):
        return (torch.device("mps", 0),)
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


def precision_of(job: Job, device: torch.device, elsewhere: bool, command: str) -> str:
    if job.trainer.precision not in ("auto", None):
        return job.trainer.precision
    # A V100 or a T4 only emulates bfloat16, which is slower than float32.
    narrow = device.type == "cuda" and (elsewhere or torch.cuda.is_bf16_supported(including_emulation=False))
    if narrow and (job.trainer.precision or not _earlier(job, command, "trainer.precision=auto", "cuda")):
        return "bf16-mixed"
    return "32-true"


def _earlier(job: Job, command: str, faster: str, device: str) -> bool:
    """Tell whether an earlier release trained in this output folder in float32, on this kind of device.

    Later jobs then do so too. Otherwise they would compute its stored stages again, and not average with its seeds.
    """
    if not has_earlier_entries(root := job.output_dir / "store", command):
        return False
    from unlearn_lab.migration.store import float32_devices

    if found := device in float32_devices(root, command):
        notify(
            f"An earlier release trained in float32 on {device} in {job.output_dir}, so this job does too, and those "
            f"results stay valid. {faster} is faster, and trains again."
        )
    return found


def described(devices: tuple[torch.device, ...]) -> str:
    """Describe the devices, as in `cpu`, `cpu, in 2 processes` or `cuda:0 and cuda:1 (NVIDIA H100)`."""
    if devices[0].type != "cuda":
        return devices[0].type + f", in {len(devices)} processes" * (len(devices) > 1)
    here = devices[0].index < torch.cuda.device_count()
    return " and ".join(map(str, devices)) + (f" ({torch.cuda.get_device_name(devices[0])})" if here else "")
