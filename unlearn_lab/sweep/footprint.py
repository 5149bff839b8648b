"""Estimates a job's peak memory and disk, and finds settings that lower them. docs/models.md checks the formulas."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from unlearn_lab.models.pass_sizes import (
    BYTES_PER_LOGIT,
    BYTES_PER_UNIT,
    GPU,
    MOST_LOGITS,
    MOST_SAMPLED,
    MOST_WIDENED,
    Sizes,
)

GB = 2**30
_FLOOR = {"cpu": 0.75 * GB, "cuda": 1.0 * GB, "host": 3.0 * GB}  # Python's libraries; CUDA's context; both on the host
_KEPT = 1.7  # the numbers that a block keeps for its backward pass, for each input and output of its matrices
_RANK = 8  # of the low-rank adapters (LoRA) that `remedy` suggests


@dataclass(frozen=True)
class Shape:
    """The sizes of a model and of its rows, from which memory is estimated."""

    parameters: int
    adaptable: int  # the parameters in the blocks' linear layers, which an adapter can stand in for
    sides: int  # the summed input and output widths of those layers
    depth: int
    width: int
    head: int  # the parameters in the output matrix over the vocabulary, or 0
    flow: int  # the summed input and output widths of one block's matrices
    tokens: int  # in the longest row
    narrowable: int  # the parameters that can stay in 16 bits. Experts that share one tensor cannot.
    generated: int  # the bytes that generation takes for each token, or 0 if the job generates no answers
    read: int  # the tokens in the largest set of rows that is measured

    float16: bool  # whether its 16 bits are not those in which mixed precision computes

    @property
    def vocabulary(self) -> int:
        return self.head // self.width


@dataclass(frozen=True)
class Training:
    """Describes one training stage. It trains the `share` of the parameters, and holds `frozen` further models."""

    label: str
    group: str  # the group of its settings, such as `unlearn`
    epochs: int
    rows: int  # the rows that one step runs with a gradient
    rank: int | None
    share: float = 1.0
    frozen: int = 0
    from_base: bool = False  # whether it starts from the base's own weights
    extra: int = 0  # further float32 copies of what trains
    adaptable: bool = True
    shards: bool = True
    logits: bool = False  # whether its loss holds the logits of all targets


@dataclass(frozen=True)
class Footprint:
    """Holds all that the estimate of one job's memory and disk space reads."""

    shape: Shape
    stages: tuple[Training, ...]
    on_gpu: bool
    sizes: Sizes
    narrow: bool  # whether the weights are kept in 16 bits
    mixed: bool  # whether training computes in bfloat16
    checkpointed: bool
    devices: int
    accumulates: bool
    live: bool  # whether it measures while it trains
    llcs: tuple[bool, bool]  # whether it estimates the paper's Local Learning Coefficients, and the anchored ones
    llc_bytes: float
    llc_tokens: int  # in one batch of the paper's estimator
    given: int  # the whole checkpoints that it copies into the store

    @property
    def weights(self) -> float:
        return 4 * self.shape.parameters - 2 * self.shape.narrowable * self.narrow

    def peak(self) -> tuple[float, str]:
        """Return the peak bytes on one GPU (or in main memory, on a CPU), and the name of the work that takes them."""
        found = {stage.label: self._training(stage) for stage in self.stages if stage.share}
        beside = max((self._state(stage) for stage in self.stages), default=0) if self.live else 0
        found |= {name: size + beside for name, size in self._measurements()}
        label = max(found, key=found.__getitem__)
        processes = 1 if self.on_gpu or self.devices == 1 else self.devices + 1
        resident = _FLOOR["cuda"] if self.on_gpu else _FLOOR["cpu"] + self.weights
        return found[label] + processes * resident, label

    def disk(self) -> float:
        """Return the bytes of the checkpoints and of the largest resume state, of which two exist for a moment."""
        kept = sum(s.epochs * self._trained(s) * 4 for s in self.stages if s.group != "verdict")
        return kept + self.given * self.weights + 24 * self._most_saved()

    def host(self) -> float:
        """Return the peak bytes of main memory of a job on GPUs: the base, and the checkpoints that pass through it."""
        if not self.on_gpu:
            return self.peak()[0]
        each = _FLOOR["host"] + self.weights + self._changed()
        return each * (1 if self.devices == 1 else self.devices + 1) + max(self._changed(), 12 * self._most_saved())

    def _most_saved(self) -> float:
        return max((self._trained(s) for s in self.stages if s.group != "verdict" or self.devices > 1), default=0)

    def _trained(self, stage: Training) -> float:
        return stage.share * (stage.rank * self.shape.sides if stage.rank else self.shape.parameters)

    def _changed(self) -> float:
        """Return the bytes of the weights that a checkpoint has in place of the base's."""
        merged = 0 if self.narrow else self.shape.adaptable  # a 16-bit model keeps an adapter beside its matrices
        changed = (s.share * (merged if s.rank else self.shape.parameters) for s in self.stages if s.group != "verdict")
        return max([bool(self.given) * self.weights, *(4 * count for count in changed)])

    def _copy(self, from_base: bool = False) -> float:
        """Return the bytes of one more model. On a CPU it shares the base's weights that no stage has replaced."""
        own = 0 if from_base else self._changed()
        return own + self.on_gpu * max(self.weights - own * self.weights / (4 * self.shape.parameters), 0)

    def _tiles(self, tokens: int) -> float:
        """Return the bytes with which the head computes the losses of this many tokens."""
        return 12 * min(self.sizes.tile**2, tokens * self.shape.vocabulary) + 8 * self.narrow * self.sizes.widened

    def _state(self, stage: Training) -> float:
        """Return the bytes of a stage's weights, its frozen models and AdamW's two moments."""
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
        passing += 8 * shape.head * (not stage.rank) + 2 * self._trained(stage) * self.mixed
        if self.mixed and not self.checkpointed and (shape.float16 or not self.narrow):
            passing += 2 * max(shape.adaptable - self._trained(stage), 0)  # the frozen matrices' casts are kept too
        passing += self._tiles(stage.rows * shape.tokens)
        passing += stage.logits * stage.rows * shape.tokens * shape.vocabulary * BYTES_PER_LOGIT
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
        shape, sizes, copy = self.shape, self.sizes, self._copy()
        tokens = max(min(sizes.tokens, sizes.bytes // (BYTES_PER_UNIT * shape.width), shape.read), shape.tokens)
        passes = BYTES_PER_UNIT * shape.width * tokens + self._tiles(tokens)
        given_original = any(stage.label == "unlearn" and stage.from_base for stage in self.stages)
        other = self._changed() * (not given_original or len(self.stages) > 2)
        yield "comparing two models", copy + other + passes + 64 * min(sizes.targets * shape.vocabulary, MOST_LOGITS)
        if shape.generated:
            answers = min(GPU.bytes, 256 * (shape.tokens + 24) * shape.generated)
            answers += 4 * shape.parameters * (self.narrow and not self.on_gpu and shape.parameters <= MOST_WIDENED)
            yield "generating answers", copy + answers + 24 * min(256 * shape.vocabulary, MOST_SAMPLED)
        rounded = shape.adaptable * (2 if self.narrow else 4)
        yield "rounding the weights", max(copy, rounded) + passes
        exact, blocks = 4 * shape.parameters, 4 * shape.adaptable
        if self.llcs[0]:  # three chains of each block and of the whole model, each with its weights and gradients
            chains = max(min(self.llc_bytes / 2, 6 * (exact + blocks)), 2 * exact)
            stacked = 2.25 * (shape.depth + 1) * self.llc_tokens * shape.depth * _KEPT * shape.flow * 4
            activations = min(max(self.llc_bytes - chains, 0), stacked) + self._tiles(self.llc_tokens)
            yield "the paper's LLCs", copy + exact * self.narrow + chains + activations + 3 * exact
        if self.llcs[1]:
            chains = max(min(self.llc_bytes, 30 * blocks), 17 * exact / max(shape.depth, 1))
            # Four rows' activations and slopes, or a moved copy of the whole model with one row's predictions.
            sharp = max(
                8 * shape.tokens * shape.depth * _KEPT * shape.flow * 4, exact + 20 * shape.tokens * shape.vocabulary
            )
            yield "the anchored LLCs", copy + exact * self.narrow + max(chains, sharp) + passes


@lru_cache(maxsize=64)
def remedy(job: Footprint, room: float) -> tuple[list[str], float] | None:
    """Find the fewest settings with which the job fits in `room` bytes, and its peak then; or None.

    Settings that change no result are tried first, and more devices last.
    """
    ways = [*_ways(job)]
    every = (some for count in range(1, len(ways) + 1) for some in itertools.combinations(ways, count))
    for chosen in sorted(every, key=lambda some: any("devices" in change for _, change in some)):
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
        yield "llc.when=never" + " anchored.when=ends" * job.llcs[1], {"llcs": (False, job.llcs[1])}
    if job.llcs[1]:
        yield "llc.when=never anchored.when=never", {"llcs": (False, False)}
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
