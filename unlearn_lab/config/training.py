"""The settings of the training phases, and those under `retrain` and `trainer`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from unlearn_lab.config.base import Count, Limit, NonNegative, Positive, Settings


class PhaseSettings(Settings):
    epochs: Annotated[int, Field(ge=0, le=10_000)]
    """The number of passes over the phase's rows."""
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


class RetrainSettings(Settings):
    repeats: Annotated[int, Field(ge=0, le=100)]
    """The number of models that are retrained without the forget set, each with a seed of its own."""


class TrainerSettings(Settings):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    """The device that the job uses. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "32-true", "bf16-mixed"]
    """The precision of training. `auto` is bfloat16 on a GPU that has it. Weights and measurements stay float32."""
    accumulate_grad_batches: Count
    """The number of batches in one update."""
    save_every_minutes: NonNegative = Field(exclude=True)
    """How often a stage is saved within an epoch. It has no bearing on results, or on the job's name."""

    @field_validator("precision", mode="before")
    @classmethod
    def _lightning_short_names(cls, value: Any) -> Any:
        return {"32": "32-true", "bf16": "bf16-mixed"}.get(str(value), value)
