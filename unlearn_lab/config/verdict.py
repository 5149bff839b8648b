"""The settings under `verdict`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from unlearn_lab.config.base import Count, Positive, Rank, Settings, Share, listed


class VerdictSettings(Settings):
    tests: Annotated[tuple[Literal["relearn", "patch", "round"], ...], BeforeValidator(listed)]
    """Which recovery tests try to bring the forget rows back: `relearn` (brief training), `patch` (swapping a block's
    output with the original's) and `round` (4-bit weights). Only `relearn` trains anything."""
    always: bool
    """Whether the recovery tests run even where the model's outputs have settled the verdict."""
    level: Annotated[float, Field(gt=0, le=0.5)]
    """The largest chance that a model which never saw the forget rows is called remembered, hidden or overshot."""
    damage: Share
    """The share by which performance on retain or held-out rows may fall before a model is called damaged."""
    max_rows: Annotated[Count, Field(ge=4)]
    """The most rows of each split that the verdict reads."""
    steps: Annotated[int, Field(ge=1, le=10_000)]
    """The number of updates at each of the relearning test's three learning rates."""
    lr: Positive | None
    """The highest learning rate of the relearning test. By default it is 0.2 / width, or 1 / width with LoRA, where
    width is the model's hidden size."""
    batch_size: Count
    """The number of rows in one batch of the relearning test."""
    lora_rank: Rank | None = None
    """The rank of the low-rank adapters (LoRA) that the relearning test trains. By default it is the highest
    `lora_rank` of the job's phases, and if none has one, all weights train."""
