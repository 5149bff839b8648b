"""The settings of the training phases, and those under `retrain` and `trainer`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from unlearn_lab.config.base import Count, Limit, Names, NonNegative, Positive, Rank, Seed, Settings


class PhaseSettings(Settings):
    epochs: Annotated[int, Field(ge=0, le=10_000)]
    """The number of passes over the phase's rows. With `finetune.epochs=0` the given model is the original."""
    lr: Positive
    """AdamW's learning rate."""
    batch_size: Count
    """The rows in one batch."""
    weight_decay: NonNegative
    """AdamW's weight decay."""
    schedule: Literal["constant", "linear"]
    """Whether the learning rate stays constant after the warm-up, or falls in a line to zero."""
    warmup: Limit
    """The number of updates over which the learning rate rises from zero."""
    clip: Positive | None
    """The largest norm of the gradient, or null for no clipping."""
    dropout: bool
    """Whether the model's dropout is on."""
    lora_rank: Rank | None = None
    """The rank of a low-rank adapter (LoRA) that trains in place of the blocks' matrices, or null to train those."""


class UnlearnSettings(PhaseSettings):
    seed: Seed | None = None
    """The seed of unlearning alone, so that several runs share one original. By default it is the job's."""


class RetrainSettings(Settings):
    repeats: Annotated[int, Field(ge=0, le=100)]
    """The number of models that are retrained without the forget set, each with a seed of its own."""
    checkpoints: Annotated[Names, Field(min_length=1, max_length=100)] | None = None
    """The folders or Hub ids of retrained models that you already have. The job then retrains none itself."""
    log: str | None = None
    """A `TOFU_EVAL.json` or `MUSE_EVAL.json` of a retrained model, with which the benchmark's scores compare."""


class TrainerSettings(Settings):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    """The device that the job uses, or the first of several. `auto` takes a GPU if there is one."""
    devices: Annotated[int, Field(ge=1, le=64, exclude=True)] = 1
    """The number of GPUs, or of processes on a CPU, among which training is sharded. It changes no key."""
    activation_checkpointing: bool = Field(False, exclude=True)
    """Whether each block's activations are computed again in the backward pass, to save memory. It changes no key."""
    memory_gb: Positive | None = Field(None, exclude=True)
    """The memory of one device, with which a dry run compares its estimate. By default it is that of this machine's."""
    precision: Literal["auto", "32-true", "bf16-mixed"]
    """The precision of training. `auto` is bfloat16 on a GPU that has it. Measurements stay in float32."""
    accumulate_grad_batches: Count
    """The number of batches in one update."""
    save_every_minutes: NonNegative = Field(exclude=True)
    """How often a stage is saved within an epoch. It has no bearing on results, or on the job's name."""

    @field_validator("precision", mode="before")
    @classmethod
    def _lightning_short_names(cls, value: Any) -> Any:
        return {"32": "32-true", "bf16": "bf16-mixed"}.get(str(value), value)
