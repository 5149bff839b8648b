"""The settings under `evaluation` and `recovery`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from unlearn_lab.config.additions import Added
from unlearn_lab.config.base import Limit, Names, NonNegative, Settings, listed

_TAKEN = ("forget", "retain", "test", "unseen", "forget_test", "holdout")  # the names of a job's own splits


class ChoiceSet(Settings):
    source: str
    """The file, folder or Hub id of the multiple-choice questions."""
    subset: str | None = None
    """The subset (the Hub's "config") of the questions' source to read."""
    split: str = "test"
    """The split to read, where the source has several."""
    subject: str | None = None
    """The subject that the prompt names ("questions about biology"), for rows that have none of their own."""
    kept: bool = True
    """Whether a fall in accuracy counts as damage in the verdict. Turn it off for questions that should be
    forgotten."""


def _as_sets(value: Any) -> Any:
    """Let a user type a bare source in place of one set's settings, or of all of `evaluation.choices`."""
    named = {"choices": value} if isinstance(value, str) else value
    if not isinstance(named, dict):
        return named
    if odd := [name for name in named if name in _TAKEN]:
        raise ValueError(f"{odd[0]} is the name of a split. Give this set of questions another name.")
    return {name: {"source": one} if isinstance(one, str) else one for name, one in named.items() if one} or None


class EvaluationSettings(Settings):
    max_targets: Annotated[Limit, Field(gt=0)]
    """About how many targets (predicted tokens, or a classifier's rows) of each split the loss and the metrics use."""
    max_compared_targets: Annotated[Limit, Field(gt=0)]
    """About how many targets (predicted tokens, or a classifier's rows) of a split are used to compare two models."""
    max_questions: PositiveInt
    """The most questions of a split that are scored against wrong answers (for the truth ratio), and the most rows read
    from a benchmark's table."""
    max_generated: NonNegativeInt
    """The most questions of a split for which an answer is generated."""
    max_new_tokens: Annotated[int, Field(ge=1, le=100_000), Added(200)]
    """The most tokens in a generated answer. For the job's own questions, it is at least twice the true answer's."""
    choices: Annotated[dict[str, ChoiceSet] | None, BeforeValidator(_as_sets), Added()] = None
    """Sets of multiple-choice questions, by the name under which their `choice_accuracy` is recorded."""
    tasks: Annotated[Names | None, Added()] = None
    """Tasks of lm-evaluation-harness, by name or as YAML files. The verdict counts a fall in accuracy as damage."""
    max_choices: Annotated[PositiveInt | None, Added()] = None
    """The most rows of each set of multiple-choice questions, and of each task, or null for all."""


class RecoverySettings(Settings):
    tests: Annotated[tuple[Literal["retain", "half"], ...], BeforeValidator(listed)]
    """Further relearning runs, which test whether forgetting lasts: `retain` trains on the retain rows alone, and
    `half` trains on half of the forget rows and scores the other half."""
    tolerance: NonNegative
    """How far above the original's forget loss still counts as recovered in relearning, as a share of that loss."""
