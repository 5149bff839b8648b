"""The settings of the training phases, and those under `retrain` and `trainer`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from unlearn_lab.config.additions import Added, Was
from unlearn_lab.config.base import Count, Limit, Names, NonNegative, Positive, Rank, Seed, Settings


class PhaseSettings(Settings):
    epochs: Annotated[int, Field(ge=0, le=10_000)]
    """The number of passes over the phase's rows. With `finetune.epochs=0` the given model is the original."""
    lr: Positive
    """The learning rate of the AdamW optimizer."""
    batch_size: Count
    """The number of rows in one batch."""
    weight_decay: NonNegative
    """The weight decay of the AdamW optimizer."""
    schedule: Literal["constant", "linear"]
    """Whether the learning rate stays constant after the warm-up, or falls in a line to zero."""
    warmup: Limit
    """The number of updates over which the learning rate rises from zero."""
    clip: Positive | None
    """The largest norm of the gradient, or null for no clipping."""
    dropout: bool
    """Whether the model's dropout is on."""
    lora_rank: Annotated[Rank | None, Added()] = None
    """The rank of a low-rank adapter (LoRA) that trains in place of the blocks' matrices, or null for no adapter."""


class UnlearnSettings(PhaseSettings):
    seed: Annotated[Seed | None, Added()] = None
    """The seed of unlearning alone, so that several runs can share one original. By default it is `seed`."""


class RetrainSettings(Settings):
    repeats: Annotated[int, Field(ge=0, le=100)]
    """The number of models that are retrained without the forget set, each with a seed of its own."""
    checkpoints: Annotated[Annotated[Names, Field(min_length=1, max_length=100)] | None, Added()] = None
    """The folders or Hub ids of retrained models that you already have. The job then retrains none itself."""
    log: Annotated[str | None, Added()] = None
    """A retrained model's `TOFU_EVAL.json` or `MUSE_EVAL.json`, which the benchmark uses in place of that model."""


class TrainerSettings(Settings):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    """The device that the job uses, or the first of several. `mps` is Apple's GPU. `auto` takes any GPU."""
    devices: Annotated[int, Field(ge=1, le=64, exclude=True)] = 1
    """The number of GPUs, or of CPU processes, among which training is sharded. Changing it recomputes nothing."""
    activation_checkpointing: bool = Field(False, exclude=True)
    """Whether activations are computed again in the backward pass, to save memory. Stored results stay valid."""
    memory_gb: Positive | None = Field(None, exclude=True)
    """The memory of one device in GB, with which a job compares its estimate. By default it is this machine's."""
    precision: Annotated[Literal["auto", "32-true", "bf16-mixed"] | None, Was("32-true", None)]
    """The precision of training. `auto` is bfloat16 on a GPU that has it. So is the default, null, unless an earlier
    release trained on a GPU in float32 in this `output_dir`. Measurements stay in float32."""
    accumulate_grad_batches: Count
    """The number of batches whose gradients make one update."""
    save_every_minutes: NonNegative = Field(exclude=True)
    """How often training is saved within an epoch, so that it can resume. It changes no result, nor the job's name."""

    @field_validator("precision", mode="before")
    @classmethod
    def _lightning_short_names(cls, value: Any) -> Any:
        return {"32": "32-true", "bf16": "bf16-mixed"}.get(str(value), value)
