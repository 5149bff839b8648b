"""The settings under `verdict`."""

from typing import Annotated

from pydantic import Field

from unlearn_lab.config.additions import Added
from unlearn_lab.config.base import Count, Names, Positive, Rank, Settings, Share

# The settings and the groups of settings that apply to an audit.
OF_AN_AUDIT = ["verdict", "llc", "anchored", "data", "evaluation", "metrics", "logger", "trainer", "seed", "recompute"]
OF_AN_AUDIT += ["report", "show_text", "experiment", "model.dtype"]


class VerdictSettings(Settings):
    tests: Annotated[Names, Added(["relearn", "patch", "round", "sample", "prompt"])]
    """Which attacks try to bring the forget rows back: `relearn` (brief training), `patch` (swapping a block's output
    with the original's), `round` (4-bit weights), `sample` (many sampled answers), `prompt` (other wordings, and solved
    examples), or your own, as `module.Class`. Only `relearn` trains anything."""
    always: Annotated[bool, Added(False)]
    """Whether all attacks run, even after the model's outputs or an earlier attack have settled the verdict."""
    level: Annotated[float, Field(gt=0, le=0.5), Added(0.02)]
    """The largest chance that a model which never saw the forget rows is called remembered, hidden or overshot."""
    damage: Annotated[Share, Added(0.25)]
    """The share by which performance on retain or held-out rows may fall before a model is called damaged."""
    max_rows: Annotated[Count, Field(ge=4), Added(400)]
    """The most rows of each split that the verdict reads. Its test of each named subject reads up to ten of theirs."""
    max_tokens: Annotated[Count | None, Added()] = None
    """About the most tokens of decoys that the test of single subjects reads. It reads at least three rows of each."""
    steps: Annotated[int, Field(ge=1, le=10_000), Added(30)]
    """The number of updates at each of the relearning test's three learning rates."""
    lr: Annotated[Positive | None, Added()]
    """The highest learning rate of the relearning test. By default it is 0.2 / width, or 1 / width with LoRA, where
    width is the model's hidden size."""
    batch_size: Annotated[Count, Added(16)]
    """The number of rows in one batch of the relearning test."""
    lora_rank: Annotated[Rank | None, Added()] = None
    """The rank of the low-rank adapters (LoRA) that the relearning test trains. By default it is the highest
    `lora_rank` of the job's phases, and if none has one, all weights train."""
