"""A device that is not the CPU, for machines that have none.

Its tensors say that they are on `meta`, and hold real numbers. As on a GPU, an operation that mixes them with the CPU's
fails, unless the CPU's are single numbers or indices, and NumPy cannot read them. As on Apple's, there is no float64.
"""

import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CPUAccelerator
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, aten = torch.device("meta"), torch.ops.aten
_MAY_MIX = (aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        far = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        far.values_ = values
        return far

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _Moving().__torch_dispatch__(func, types, args, kwargs)

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        return torch.nn.Parameter(copied, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copied

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.values_ = other.values_

    def tolist(self):
        return self.cpu().tolist()


class _Moving(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        far, asked = any(isinstance(tensor, Far) for tensor in tensors), kwargs.get("device")
        if not far and asked != DEVICE:
            return func(*args, **kwargs)
        near = [tensor for tensor in tensors if not isinstance(tensor, Far) and tensor.ndim]
        allowed = func.overloadpacket in _MAY_MIX and (isinstance(args[0], Far) or func.overloadpacket is aten.copy_)
        assert not (far and near) or allowed, f"{func} mixes devices"
        assert not (source := kwargs.get("generator")) or source.initial_seed() in _FAR_SEEDS, "a CPU's generator"
        near_args, near_kwargs = tree_map_only(Far, lambda tensor: tensor.values_, (args, kwargs))
        result = func(*near_args, **near_kwargs | ({"device": torch.device("cpu")} if asked else {}))
        if (asked and asked != DEVICE) or (func.overloadpacket is aten.copy_ and not isinstance(args[0], Far)):
            return result
        made = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        assert all(tensor.dtype != torch.float64 for tensor in made), f"{func} makes float64"
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Far, result))


_FAR_SEEDS = set()


@contextmanager
def device():
    plain, autocast, enabled, tensor = torch.Generator, torch.autocast, torch.is_autocast_enabled, torch.tensor

    class Generator(plain):
        def __new__(cls, device="cpu"):
            (source := super().__new__(cls)).far = torch.device(device) == DEVICE
            _FAR_SEEDS.update([source.initial_seed()] * source.far)
            return source

        def __init__(self, device="cpu"):
            pass

        def manual_seed(self, seed):
            _FAR_SEEDS.update([seed] * self.far)
            return super().manual_seed(seed)

    with pytest.MonkeyPatch.context() as patch, _Moving():
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch, "tensor", lambda *a, device=None, **k: tensor(*a, **k).to(device))
        patch.setattr(
            torch,
            "autocast",
            lambda *a, **k: nullcontext() if "meta" in (*a, k.get("device_type")) else autocast(*a, **k),
        )
        patch.setattr(torch, "is_autocast_enabled", lambda *a: a != ("meta",) and enabled(*a))
        yield DEVICE


def moved(model, device):
    """`Module.to` would swap each parameter's `data`, which the stand-in's tensors do not follow."""
    copies = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            far = torch.nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
            module._parameters[name] = copies.setdefault(parameter, far)
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer.to(device)
    return model


@contextmanager
def jobs():
    """Have whole jobs take the stand-in for their device. Lightning is told that it is a CPU."""
    plain = torch.nn.Module.to

    def to(module, place):
        if torch.device(place) == DEVICE and not all(isinstance(p, Far) for p in module.parameters()):
            moved(module, DEVICE)
        return plain(module, place)

    def single(*arguments, accelerator, **options):
        return Trainer(*arguments, accelerator="cpu", **options)

    with device(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("unlearn_lab.job.prepare.devices_of", lambda *_: (DEVICE,))
        patch.setattr("unlearn_lab.sweep.memory._available", lambda _: None)
        patch.setattr("unlearn_lab.training.fit.Trainer", single)
        patch.setattr(CPUAccelerator, "setup_device", lambda *_: None)
        patch.setattr(torch.nn.Module, "to", to)
        patch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
        yield
