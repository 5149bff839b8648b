"""An estimate of how long a job takes, from the model's shapes, its rows and a short trial of this device.

The constants were fitted to benchmarks/whole_commands.py on a CPU.
"""

import math
import time
from collections.abc import Iterator

import torch

from unlearn_lab.attacks.relearn import MOST_RETRAINED, RATES
from unlearn_lab.job.decoys import FOR_SUBJECTS, FOR_THE_SET
from unlearn_lab.job.setup import Setup
from unlearn_lab.methods.method import Method
from unlearn_lab.models.fast import kernels, shared_tokens
from unlearn_lab.models.rows import Rows
from unlearn_lab.sweep.memory import shape_of
from unlearn_lab.training.given import Given
from unlearn_lab.training.stage import Stage

_EFFICIENCY = 0.6  # the share of a bare matrix product's rate that a whole model reaches
_ELEMENTWISE = 1500  # a block's norms and attention take as long as this many weights for each unit of its width
_CALLS = 100  # the small operations in one block's forward pass, each of which takes as long as a tiny product does
_ANCHORED = 30_000, 1_500  # one split's anchored LLCs take about as long as this many tokens in this many passes
_PATCHES = 10  # the forward passes that patching takes for one model
STARTING, _ENDING = 15, 5  # seconds for a command's start and its report, and for a job's verdict and W&B run


class Speed:
    """Times a matrix product of the model's width on the job's device, or on the CPU if that device is elsewhere."""

    def __init__(self, setup: Setup) -> None:
        self.shape, self.inputs = shape_of(setup.inputs), setup.inputs
        device = setup.device if torch.get_device_module(setup.device).is_available() else torch.device("cpu")
        kind, width = torch.bfloat16 if setup.precision == "bf16-mixed" else torch.float32, min(self.shape.width, 2048)
        rows = 128 if device.type == "cpu" and width > 256 else 512  # a busy CPU would interrupt every longer product
        self.operation = _seconds(rows, width, device, kind) / (2 * rows * 4 * width**2) / _EFFICIENCY
        self.forward = _CALLS * (self.shape.depth + 2) * _seconds(1, 1, device, kind)  # a pass's overhead
        self.shares_tokens = device.type == "cpu" and self.shape.width >= 4 * shared_tokens.NARROWEST

    def token(self, rows: Rows | None = None) -> float:
        """Return the seconds for one token's forward pass, less what these rows save by beginning alike."""
        shape, distinct, targets = self.shape, 1.0, 1.0
        if rows is not None and len(rows):
            batch = rows.batch(range(min(len(rows), 16)))
            real = batch["attention_mask"].bool()
            targets = float(self.inputs.task.counts(batch).sum() / real.sum())
            if self.shares_tokens:
                distinct = len(shared_tokens.distinct_tokens(batch["input_ids"], real)[0]) / int(real.sum())
        weights = distinct * shape.adaptable + targets * shape.head + _ELEMENTWISE * shape.depth * shape.width
        return 2 * weights * self.operation

    def scoring(self, tokens: float, rows: Rows | None = None) -> float:
        return tokens * self.token(rows)

    def training(self, rows: Rows, size: int, steps: int, rank: int | None) -> float:
        """Return the seconds for `steps` batches of `size` rows. A batch is as long as its longest row."""
        tokens = size * float(_lengths(rows).quantile(size / (size + 1)))
        # An update of AdamW moves as much memory for each weight as about 50 tokens' products take time.
        update = 0 if rank else 300 * self.shape.parameters * self.operation
        return steps * ((2 if rank else 3) * tokens * self.token(rows) + update + 3 * self.forward)

    def relearning(self, setup: Setup, rows: Rows, models: int) -> float:
        """Return the seconds for the relearning test's two runs on each of some models."""
        job = setup.job
        steps = 2 * models * RATES * job.verdict.steps * ("relearn" in job.verdict.tests)
        scored = models * RATES * FOR_THE_SET[2] * bool(steps)
        return self.training(rows, job.verdict.batch_size, steps, job.verdict_lora_rank) + self.scoring(scored, rows)


class JobTime:
    """Estimates the seconds of each part of one job."""

    def __init__(self, setup: Setup, speed: Speed) -> None:
        self.setup, self.job, self.speed, tokens = setup, setup.job, speed, setup.inputs.tokens
        self.rows = tokens["forget" if "forget" in tokens else "train"]
        self.length, self.counts = float(_lengths(self.rows).mean()), {role: len(rows) for role, rows in tokens.items()}
        self.counts.setdefault("forget", setup.forget_count)
        self.counts.setdefault("retain", self.counts.get("train", 0))
        self.targets = float(setup.inputs.task.counts(self.rows.batch(range(min(len(self.rows), 64)))).float().mean())

    def stage(self, stage: Stage) -> float:
        """Return the seconds for training a stage and for its measurements."""
        return sum(self._measuring(stage)) + (0 if isinstance(stage, Given) else self._training(stage))

    def outputs(self, with_references: bool) -> float:
        """Return the seconds for the verdict's tests of the outputs, on the unlearned model or on the others too."""
        judged, (fewest, most, budget) = self._judged(), FOR_SUBJECTS
        tokens = min(max(budget, fewest * judged), most * judged) * self.setup.inputs.task.has_decoys + 2 * judged
        others = tokens + (self.job.retrain.repeats + 1) * (min(FOR_THE_SET[2], FOR_THE_SET[1] * judged) + 2 * judged)
        return self.speed.scoring(tokens + others * with_references, self.rows) + _ENDING

    def attacks(self, with_references: bool) -> float:
        """Return the seconds for all attacks, likewise."""
        references = self.job.retrain.repeats
        passes = _PATCHES * bool(references and "patch" in self.job.verdict.tests) + 3 * bool(self.job.verdict.tests)
        tokens = passes * 2 * self._judged() * (1 + references * with_references)
        models = 1 + (1 + min(references, MOST_RETRAINED)) * with_references
        return self.speed.scoring(tokens, self.rows) + self.speed.relearning(self.setup, self.rows, models)

    def _judged(self) -> float:
        return min(self.counts["forget"], self.job.verdict.max_rows) * self.length

    def _training(self, stage: Stage) -> float:
        settings, is_method = stage.settings, issubclass(stage.module, Method)
        evenly = is_method or stage.phase == "relearn" or (self.job.data.mix == "even" and stage.phase != "pretrain")
        rows = 2 * self.counts["forget"] if evenly else sum(self.counts.get(role, 0) for role in stage.module.roles)
        steps = 2 * stage.arguments.get("updates_per_epoch", 0) or math.ceil(rows / settings.batch_size)
        steps *= settings.epochs if stage.module.takes_steps else 0
        own = self.setup.inputs.tokens["pretrain"] if stage.phase == "pretrain" else self.rows
        return self.speed.training(own, settings.batch_size, steps, settings.lora_rank) / len(self.setup.devices)

    def _measuring(self, stage: Stage) -> Iterator[float]:
        job, speed, settings = self.job, self.speed, self.job.evaluation
        if stage.phase == "helper":
            return
        epochs = 1 if stage.phase == "pretrain" or isinstance(stage, Given) else stage.settings.epochs

        def read(most: float, *roles: str) -> float:
            return speed.scoring(
                sum(min(self.counts.get(r, 0), most / self.targets) for r in roles) * self.length, self.rows
            )

        yield epochs * read(settings.max_targets, "forget", "retain", "forget_test", "test", "holdout")
        yield 2 * read(settings.max_targets, "forget", "retain")  # with rounded weights
        if stage.phase in ("unlearn", "relearn"):
            weights = 1000 * speed.shape.parameters * speed.operation  # they are compared in float64
            yield (
                epochs
                * (1 + job.retrain.repeats)
                * (2 * read(settings.max_compared_targets, "forget", "test") + weights)
            )
        if job.data.answers and (asked := min(settings.max_generated, self.counts["forget"])):
            yield settings.max_new_tokens * (asked * speed.token() + speed.forward)  # two splits, which end half-way
        paper = job.llc.chains * job.llc.draws * job.llc.batch_size * min(self.length, job.llc.max_length or math.inf)
        anchored = speed.scoring(_ANCHORED[0]) + _ANCHORED[1] * speed.forward
        anchored *= 1 + 30 * len({*job.anchored.scales} - {1})
        paper = speed.scoring(3 * paper * (speed.shape.depth + 1))
        for when, seconds in ((job.anchored_when, anchored), (job.paper_when, paper)):
            times = epochs if when == "epochs" and stage.phase != "retrain" else when != "never"
            yield times * len(job.llc.splits) * seconds


def _lengths(rows: Rows) -> torch.Tensor:
    return rows.columns["attention_mask"][:100_000].sum(1).float()


def _seconds(rows: int, width: int, device: torch.device, kind: torch.dtype) -> float:
    left, right = (torch.ones(shape, device=device, dtype=kind) for shape in ((rows, width), (4 * width, width)))
    times, until = list[float](), time.monotonic() + 0.1
    while len(times) < 3 or time.monotonic() < until:
        began = time.perf_counter()
        kernels.linear(left, right)[0, 0].item()
        times.append(time.perf_counter() - began)
    return min(times)  # other programs can only slow it down


def in_words(seconds: float) -> str:
    """Round a duration, as in `40 seconds`, `12 minutes` or `3.5 hours`."""
    size, unit = next(
        ((s, u) for s, u in ((86_400, "days"), (3_600, "hours"), (60, "minutes")) if seconds >= 2 * s), (1, "seconds")
    )
    return f"{float(f'{seconds / size:.2g}'):g} {unit}"
