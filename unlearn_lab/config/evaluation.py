"""The settings under `evaluation` and `recovery`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from unlearn_lab.config.base import Limit, Names, NonNegative, Settings, listed

_TAKEN = ("forget", "retain", "test", "unseen", "forget_test", "holdout")  # the names of a job's own splits


class ChoiceSet(Settings):
    source: str
    """The file, folder or Hub id of the multiple-choice questions."""
    subset: str | None = None
    """The subset to read, as for `data.subset`."""
    split: str = "test"
    """The split to read, where the source has several."""
    subject: str | None = None
    """The subject that the prompt names, for rows that have none of their own."""
    kept: bool = True
    """Whether a fall in accuracy counts as damage in the verdict. Turn it off for questions that should be
    forgotten."""


def _as_sets(value: Any) -> Any:
    """Let a user type a source alone, for one set or for all."""
    named = {"choices": value} if isinstance(value, str) else value
    if not isinstance(named, dict):
        return named
    if odd := [name for name in named if name in _TAKEN]:
        raise ValueError(f"{odd[0]} is the name of a split. Name the questions otherwise.")
    return {name: {"source": one} if isinstance(one, str) else one for name, one in named.items() if one} or None


class EvaluationSettings(Settings):
    max_targets: Annotated[Limit, Field(gt=0)]
    """About how many targets (tokens, or a classifier's rows) of a split the loss and the metrics use."""
    max_compared_targets: Annotated[Limit, Field(gt=0)]
    """About how many targets of a split the divergence between two models uses."""
    max_questions: PositiveInt
    """The most questions of a split that the truth ratio uses, and the most rows of a benchmark's table."""
    max_generated: NonNegativeInt
    """The most questions of a split for which an answer is generated."""
    max_new_tokens: Annotated[int, Field(ge=1, le=100_000)]
    """The most tokens in a generated answer, or twice the true answer's tokens where that is more."""
    choices: Annotated[dict[str, ChoiceSet] | None, BeforeValidator(_as_sets)] = None
    """Sets of multiple-choice questions, by the name under which their `choice_accuracy` is recorded."""
    tasks: Names | None = None
    """Tasks of lm-evaluation-harness, by name or as YAML files. A fall in one's accuracy counts as damage."""
    max_choices: PositiveInt | None = None
    """The most rows of each set of multiple-choice questions, and of each task, or null for all."""


class RecoverySettings(Settings):
    tests: Annotated[tuple[Literal["retain", "half"], ...], BeforeValidator(listed)]
    """Which further relearning to run: on the retain rows alone, or on half of the forget rows."""
    tolerance: NonNegative
    """How near the original's forget loss counts as recovered, as a share of that loss."""
