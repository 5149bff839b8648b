"""Lightning's strategies, without their last step of copying the model and the optimizer's state to the host."""

import torch
from pytorch_lightning.strategies import ModelParallelStrategy, SingleDeviceStrategy, Strategy


class _LeavesAllInPlace(Strategy):
    def teardown(self) -> None:
        self.precision_plugin.teardown()
        if self.accelerator:
            self.accelerator.teardown()


class _OneDevice(_LeavesAllInPlace, SingleDeviceStrategy):
    pass


class _Sharded(ModelParallelStrategy, _LeavesAllInPlace):
    pass


def strategy_for(devices: tuple[torch.device, ...]) -> Strategy:
    return _OneDevice(devices[0]) if len(devices) == 1 else _Sharded(len(devices), 1)
