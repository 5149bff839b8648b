"""A control: the original, unchanged."""

from typing import Any

from unlearn_lab.methods.method import Method

DIGEST = "b74d16564f13f26b"


class Unchanged(Method):
    """Nothing trains, so not even weight decay moves a weight."""

    takes_steps = keeps_reference = False
    moves = False  # whether it is meant to change the weights itself

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return None
