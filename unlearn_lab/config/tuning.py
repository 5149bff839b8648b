"""The settings under `tune`, and the search space that a method's YAML file declares under `_search_`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from unlearn_lab.config.base import Positive, Settings


class TuneSettings(Settings):
    trials: Annotated[int, Field(ge=1, le=1000)]
    """The number of trials that `tune` runs for each method. The first trial uses the job's own settings."""
    seeds: Annotated[int, Field(ge=1, le=100)]
    """The number of new unlearning seeds on which the best trial's settings then run as whole jobs."""


class Range(Settings):
    factor: Annotated[float, Field(gt=1, allow_inf_nan=False)] | None = None
    """The range runs from the job's own value divided by this factor to that value multiplied by it."""
    low: Positive | None = None
    """The lowest value. Values are drawn evenly in their logarithm."""
    high: Positive | None = None
    """The highest value."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        ends = self.low and self.high and self.low < self.high
        if not (ends and not self.factor) and not (self.factor and not (self.low or self.high)):
            raise ValueError("give either `factor`, or both `low` and `high` with low < high")
        return self


Options = Annotated[list[bool | int | float | str | None], Field(min_length=1)]
Space = dict[Literal["unlearn", "method"], dict[str, Range | Options]]
