"""A control that really forgets: a model that is trained again from the base, without the forget rows."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt

from unlearn_lab.methods.none import Unchanged
from unlearn_lab.models.edits import put_tensors, tensors_of
from unlearn_lab.phases.phase import Context, Phase
from unlearn_lab.phases.training import AsRetrained

DIGEST = "8dc0f7b7f0991f59"


class Retrained(Unchanged):
    """Takes the weights of a helper that trains as the job's retrained models do. Each `repeat` has its own seed."""

    def __init__(self, repeat: NonNegativeInt = 0) -> None:
        super().__init__()

    @classmethod
    def helpers_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, type[Phase]]:
        return {f"control {arguments['repeat']}": AsRetrained}

    def bind(self, context: Context) -> None:
        super().bind(context)
        (load,) = context.helpers.values()
        put_tensors(self.model, tensors_of(load()), tensors_of(self.model))
