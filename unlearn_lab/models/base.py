"""The model that a job starts from, and the checkpoints that are laid over it."""

import copy
import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from unlearn_lab import seeds
from unlearn_lab.models.rows import tensor_digest


@dataclass(frozen=True)
class Checkpoint:
    """A base with its new matrices drawn from `seed`, then the tensors of each file in turn."""

    digest: str
    seed: int
    files: tuple[Path, ...] = ()

    def then(self, file: Path, file_digest: str) -> "Checkpoint":
        return Checkpoint(_joined(self.digest, file_digest), self.seed, (*self.files, file))


@dataclass(frozen=True, eq=False)
class Base:
    """`new` names the matrices that have no published values: a classifier's head, or all of an untrained model."""

    template: Any
    new: frozenset[str]

    @cached_property
    def digest(self) -> str:
        """Of the architecture and the published weights, and not of where they were read from."""
        config = {k: v for k, v in self.template.config.to_dict().items() if k[0] != "_" and "version" not in k}
        return _joined(type(self.template).__name__, repr(sorted(config.items())), self.weights_digest)

    @cached_property
    def weights_digest(self) -> str:
        return tensor_digest({name: p for name, p in self.template.named_parameters() if name not in self.new})

    def start(self, seed: int) -> Checkpoint:
        return Checkpoint(_joined(self.digest, str(seed) if self.new else ""), seed)

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint, device: torch.device | str = "cpu") -> nn.Module:
        """A model of its own, in eval mode."""
        model = copy.deepcopy(self.template)
        unset = dict(model.named_parameters())
        for path in reversed(checkpoint.files):
            with safe_open(path, "pt") as file:
                for name in unset.keys() & file.keys():
                    unset.pop(name).copy_(file.get_tensor(name))
        spread = getattr(model.config, "initializer_range", 0.02)
        for name in unset.keys() & self.new:
            source = torch.Generator().manual_seed(seeds.derive(checkpoint.seed, "weights", name))
            unset[name].normal_(std=spread, generator=source)
        return model.to(device).eval()


def save_trained(model: nn.Module, path: Path) -> None:
    save_file({name: p.detach().cpu().contiguous() for name, p in model.named_parameters() if p.requires_grad}, path)


def _joined(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
