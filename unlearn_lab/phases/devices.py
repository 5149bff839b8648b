"""What a phase does differently when several processes train it together, each on a device of its own."""

from collections.abc import Callable
from typing import Any, TypeVar

from pytorch_lightning import LightningModule
from torch import nn

from unlearn_lab.models.sharding import Gathering, shard_blocks, summed

T = TypeVar("T")


class OnDevices(LightningModule):
    """A module that trains on several devices. Every process must make the same calls, in the same order.

    On one device, its methods need no communication.
    """

    model: nn.Module
    _gathering: tuple[Gathering, ...] = ()  # in a tuple, so that PyTorch does not register it as a submodule

    def configure_model(self) -> None:
        if self._mesh:
            self._gathering = (Gathering(self.model, self._mesh),)

    def gathered(self, function: Callable[[], T]) -> T:
        """Call a function that runs `self.model`, whose weights may be sharded. The loss is called this way already."""
        return self._gathering[0](function) if self._gathering else function()

    def frozen(self, model: nn.Module) -> nn.Module:
        """Freeze another model, and divide its blocks among the devices too."""
        model.requires_grad_(False)
        return shard_blocks(model, self._mesh) if self._mesh else model

    def summed(self, *values: float) -> list[float]:
        """Sum each value over the processes."""
        return summed([*values], self.device) if self._mesh else [*values]

    def anywhere(self, holds: Any) -> bool:
        return self.summed(bool(holds))[0] > 0

    @property
    def processes(self) -> int:
        return self._mesh.size() if self._mesh else 1

    @property
    def _mesh(self) -> Any:
        return self.device_mesh and self.device_mesh["data_parallel"]
