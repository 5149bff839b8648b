"""An estimate of how long training and scoring take, from the model's shapes and a short trial of this device."""

import time

import torch

from unlearn_lab.attacks.relearn import RATES
from unlearn_lab.job.setup import Setup
from unlearn_lab.models.rows import Rows
from unlearn_lab.sweep.memory import shape_of

_EFFICIENCY = 0.6  # the share of a bare matrix product's rate that a whole model reaches
_CALLS = 50  # the small operations in one block's forward pass, each of which takes as long as a tiny product does
_STARTING = 15  # seconds


class Speed:
    """Times a matrix product of the model's width on the job's device, or on the CPU if that device is elsewhere."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.shape = setup, shape_of(setup.inputs)
        device = setup.device if torch.get_device_module(setup.device).is_available() else torch.device("cpu")
        kind, width = torch.bfloat16 if setup.precision == "bf16-mixed" else torch.float32, min(self.shape.width, 2048)
        self.operation = _seconds(512, width, device, kind) / (2 * 512 * 4 * width**2) / _EFFICIENCY
        self.call = _seconds(1, 1, device, kind)
        self.weights = self.shape.adaptable + self.shape.head  # those that each token is multiplied by

    def scoring(self, tokens: float) -> float:
        return _STARTING + 2 * self.weights * tokens * self.operation

    def training(self, rows: Rows, size: int, steps: int, rank: int | None) -> float:
        """Return the seconds for `steps` batches of `size` rows. A batch is as long as its longest row."""
        lengths = rows.columns["attention_mask"].sum(1).float()[:100_000]
        tokens = size * float(lengths.quantile(size / (size + 1)))
        # An update of AdamW moves as much memory for each weight as about 50 tokens' products take time.
        work = 4 * self.weights * tokens if rank else 6 * (self.weights * tokens + 50 * self.shape.parameters)
        return steps * (work * self.operation + 3 * _CALLS * (self.shape.depth + 2) * self.call)

    def attacks(self, rows: Rows) -> float:
        """Return the seconds for the attacks on two models, most of which go to the four runs of relearning."""
        job = self.setup.job
        steps = 4 * RATES * job.verdict.steps * ("relearn" in job.verdict.tests)
        return self.training(rows, job.verdict.batch_size, steps, job.verdict_lora_rank) + self.scoring(300_000) * bool(
            steps
        )


def _seconds(rows: int, width: int, device: torch.device, kind: torch.dtype) -> float:
    left, right = (torch.ones(shape, device=device, dtype=kind) for shape in ((rows, width), (width, 4 * width)))
    times, until = list[float](), time.monotonic() + 0.2
    while len(times) < 3 or time.monotonic() < until:
        began = time.perf_counter()
        (left @ right)[0, 0].item()
        times.append(time.perf_counter() - began)
    return sorted(times)[len(times) // 2]


def in_words(seconds: float) -> str:
    """Round a duration, as in `40 seconds`, `12 minutes` or `3.5 hours`."""
    size, unit = next(
        ((s, u) for s, u in ((86_400, "days"), (3_600, "hours"), (60, "minutes")) if seconds >= 2 * s), (1, "seconds")
    )
    return f"{float(f'{seconds / size:.2g}'):g} {unit}"
