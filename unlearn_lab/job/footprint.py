"""The formulas for a job's peak memory and its disk, and the settings that lower them. docs/models.md checks them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from unlearn_lab.models.limits import BYTES_PER_UNIT

GB = 2**30
_FLOOR = {"cpu": 0.75 * GB, "cuda": 1.0 * GB}  # Python with its libraries; CUDA's context and workspaces
_KEPT = 1.7  # the numbers that a block keeps for its backward pass, for each input and output of its matrices
_RANK = 8  # of the adapters that are suggested


@dataclass(frozen=True)
class Shape:
    """Counts of parameters, and of the numbers that one token takes."""

    parameters: int
    adaptable: int  # in the blocks' linear layers
    sides: int  # their inputs and outputs
    depth: int
    width: int
    head: int  # the vocabulary's matrix, or 0
    flow: int  # the inputs and outputs of all matrices of one block
    tokens: int  # in the longest row


@dataclass(frozen=True)
class Training:
    """One stage. `share` is that of the parameters which the method trains, and `frozen` counts its further models."""

    label: str
    group: str  # of its settings
    epochs: int
    rows: int  # that a step runs with a gradient
    rank: int | None
    share: float = 1.0
    frozen: int = 0
    from_base: bool = False  # whether it starts from the base's own weights
    extra: int = 0  # further float32 copies of what trains
    adaptable: bool = True
    shards: bool = True


@dataclass(frozen=True)
class Footprint:
    """All that the estimate reads."""

    shape: Shape
    stages: tuple[Training, ...]
    on_gpu: bool
    narrow: bool
    mixed: bool
    checkpointed: bool
    devices: int
    accumulates: bool
    live: bool  # whether it measures while it trains
    llcs: tuple[bool, bool]  # the paper's, and the anchored ones
    llc_bytes: float
    given: int  # the whole checkpoints that it copies into the store

    @property
    def weights(self) -> float:
        return self.shape.parameters * (2 if self.narrow else 4)

    def peak(self) -> tuple[float, str]:
        """The most bytes on one GPU, or in the machine's memory; and the work that takes them."""
        found = {stage.label: self._training(stage) for stage in self.stages if stage.share}
        beside = max((self._state(stage) for stage in self.stages), default=0) if self.live else 0
        found |= {name: size + beside for name, size in self._measurements()}
        label = max(found, key=found.__getitem__)
        processes = 1 if self.on_gpu or self.devices == 1 else self.devices + 1
        resident = _FLOOR["cuda"] if self.on_gpu else _FLOOR["cpu"] + self.weights
        return found[label] + processes * resident, label

    def disk(self) -> float:
        """The checkpoints, and the largest state for resuming, of which two lie on the disk for a moment."""
        kept = sum(s.epochs * self._trained(s) * (2 if self.narrow else 4) for s in self.stages if s.group != "verdict")
        return kept + self.given * self.weights + 24 * max(map(self._trained, self.stages), default=0)

    def _trained(self, stage: Training) -> float:
        return stage.share * (stage.rank * self.shape.sides if stage.rank else self.shape.parameters)

    def _copy(self, from_base: bool = False) -> float:
        """Of one more model. On a CPU it shares with the base the weights that no stage has replaced."""
        if self.on_gpu:
            return self.weights
        changed = [
            1.0 if not s.rank else 0 if self.narrow else self.shape.adaptable / self.shape.parameters
            for s in self.stages
        ]
        return (
            0
            if from_base
            else self.weights
            * max(
                [
                    bool(self.given),
                    *(s.share * part for s, part in zip(self.stages, changed, strict=True) if s.group != "verdict"),
                ]
            )
        )

    def _state(self, stage: Training) -> float:
        """The weights, the frozen models and AdamW's two moments."""
        copy = self._copy(stage.from_base)
        shared = bool(stage.rank and stage.frozen and self.devices == 1)
        return 12 * self._trained(stage) + copy * ((1 if stage.rank else 1 - stage.share) + stage.frozen - shared)

    def _training(self, stage: Training) -> float:
        shape, number = self.shape, 2.7 if self.mixed else 4
        block = _KEPT * shape.flow * number
        per_token = shape.depth * 4 * shape.width + block if self.checkpointed else shape.depth * block
        activations = stage.rows * shape.tokens * per_token
        gradients = 4 * self._trained(stage)
        passing = activations + (gradients if self.accumulates else max(gradients - activations / 2, 0))
        passing += 4 * shape.head * (self.narrow if stage.rank else 2) + 2 * self._trained(stage) * self.mixed
        total = self._state(stage) + passing + 4 * stage.extra * self._trained(stage)
        if self.devices == 1 or not (self.on_gpu and stage.shards):
            return total
        gathered = (
            8
            * (shape.parameters - shape.adaptable + 2 * shape.adaptable / shape.depth)
            * (1 if not stage.rank else 0.5)
        )
        loading = 4 * self._trained(stage) + (self.weights if stage.rank else 0)
        return max(total / self.devices + gathered, loading)

    def _measurements(self) -> Iterator[tuple[str, float]]:
        shape, copy = self.shape, self._copy()
        passes = BYTES_PER_UNIT * shape.width * (8192 if self.on_gpu else 2048) + 4 * shape.head * (1 + self.narrow)
        given_original = any(stage.label == "unlearn" and stage.from_base for stage in self.stages)
        yield "comparing two models", copy + self._copy(given_original and len(self.stages) <= 2) + passes
        exact = 4 * shape.parameters
        if self.llcs[0]:  # its chain of the whole model has weights, noise and gradients
            yield "the paper's LLCs", copy + exact * self.narrow + min(self.llc_bytes, 100 * exact) + 5 * exact
        if self.llcs[1]:
            chains = max(min(self.llc_bytes, 30 * exact), 17 * exact / max(shape.depth, 1))
            yield "the anchored LLCs", copy + exact * self.narrow + chains + passes


@lru_cache(maxsize=64)
def remedy(job: Footprint, room: float) -> tuple[list[str], float] | None:
    """The fewest settings under which the job fits, and its peak then. Those that change no result come first."""
    ways = [*_ways(job)]
    for chosen in (some for count in range(1, len(ways) + 1) for some in itertools.combinations(ways, count)):
        changes = [change for _, change in chosen]
        if sum("devices" in change for change in changes) > 1:
            continue
        changed = replace(
            job, **{name: value for change in changes for name, value in change.items() if name != "each"}
        )
        for edit in (change["each"] for change in changes if "each" in change):
            changed = replace(changed, stages=tuple(map(edit, changed.stages)))
        if (peak := changed.peak()[0]) <= room:
            return [words for words, _ in chosen], peak
    return None


def _ways(job: Footprint) -> Iterator[tuple[str, dict[str, Any]]]:
    if not job.checkpointed:
        yield "trainer.activation_checkpointing=true", {"checkpointed": True}
    if job.llcs[0]:
        yield "llc.when=never anchored.when=ends", {"llcs": (False, job.llcs[1])}
    if job.llcs[1]:
        yield "llc=none", {"llcs": (False, False)}
    if not job.narrow:
        yield "model.dtype=bfloat16", {"narrow": True}
    if groups := {stage.group: None for stage in job.stages if not stage.rank and stage.adaptable}:
        words = " ".join(f"{group}.lora_rank={_RANK}" for group in groups if group != "verdict" or len(groups) == 1)
        yield words, {"each": lambda stage: replace(stage, rank=stage.rank or (_RANK if stage.adaptable else None))}
    if any(stage.rows > 2 for stage in job.stages):
        sizes = " ".join(
            f"{group}.batch_size=1" for group in dict.fromkeys(s.group for s in job.stages) if group != "verdict"
        )
        changes = {"accumulates": True, "each": lambda stage: replace(stage, rows=min(stage.rows, 2))}
        yield f"{sizes} trainer.accumulate_grad_batches=16", changes
    for count in (count for count in (2, 4, 8) if job.on_gpu and count > job.devices):
        yield f"trainer.devices={count}", {"devices": count, "live": False}
