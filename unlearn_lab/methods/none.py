"""A control: the original, unchanged."""

from typing import Any

from unlearn_lab.methods.method import Method
from unlearn_lab.phases.phase import Context


class Unchanged(Method):
    """Nothing trains, so not even weight decay moves a weight."""

    def bind(self, context: Context) -> None:
        super().bind(context)
        self.model.requires_grad_(False)

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return None
