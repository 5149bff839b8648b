"""The settings under `evaluation` and `recovery`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from unlearn_lab.config.base import Limit, NonNegative, Settings, listed


class EvaluationSettings(Settings):
    max_targets: Annotated[Limit, Field(gt=0)]
    """About how many targets (tokens, or a classifier's rows) of a split the loss and the metrics use."""
    max_compared_targets: Annotated[Limit, Field(gt=0)]
    """About how many targets of a split the divergence between two models uses."""
    max_questions: PositiveInt
    """The most questions of a split that the truth ratio uses."""
    max_generated: NonNegativeInt
    """The most questions of a split for which an answer is generated."""
    max_new_tokens: Annotated[int, Field(ge=1, le=100_000)]
    """The most tokens in a generated answer, or twice the true answer's tokens where that is more."""


class RecoverySettings(Settings):
    tests: Annotated[tuple[Literal["retain", "half"], ...], BeforeValidator(listed)]
    """Which further relearning to run: on the retain rows alone, or on half of the forget rows."""
    tolerance: NonNegative
    """How near the original's forget loss counts as recovered, as a share of that loss."""
