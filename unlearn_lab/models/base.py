"""The model that a job starts from, and the checkpoints that are laid over it."""

import copy
import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.models.edits import put_tensors, tensors_of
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
    """`new` names the matrices that have no published values: a classifier's head, or all of an untrained model.

    `known_as` is the digest that this base had under another version of transformers, if a store remembers one.
    """

    template: Any
    new: frozenset[str]
    known_as: str | None = None

    @cached_property
    def digest(self) -> str:
        """A hash of the architecture and the published weights, and not of where they were read from."""
        return self.known_as or self.digest_with(architecture_of(self.template.config))

    def digest_with(self, architecture: dict[str, Any]) -> str:
        return _joined(type(self.template).__name__, repr(sorted(architecture.items())), self.weights_digest)

    @cached_property
    def weights_digest(self) -> str:
        return tensor_digest({name: p for name, p in self.template.named_parameters() if name not in self.new})

    def start(self, seed: int) -> Checkpoint:
        return Checkpoint(_joined(self.digest, str(seed) if self.new else ""), seed)

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint, device: torch.device | str = "cpu") -> nn.Module:
        """A model of its own, in eval mode."""
        # Every module has a dozen empty tables of hooks, and copying those one by one is slow.
        empty = (v for part in self.template.modules() for v in vars(part).values() if type(v) is OrderedDict and not v)
        model = copy.deepcopy(self.template, {id(table): OrderedDict() for table in empty})
        own, seen = tensors_of(model), set[str]()
        for path in reversed(checkpoint.files):
            with safe_open(path, "pt") as file:
                for name in set(file.keys()) - seen:
                    put_tensors(model, {name: file.get_tensor(name)}, own)
                    seen.add(name)
        spread = getattr(model.config, "initializer_range", 0.02)
        for name in self.new - seen:
            source = torch.Generator().manual_seed(seeds.derive(checkpoint.seed, "weights", name))
            own[name].normal_(std=spread, generator=source)
        return model.to(device).eval()


def architecture_of(config: Any) -> dict[str, Any]:
    """A model's config, without where it was read from and which version of transformers wrote it."""
    return {key: value for key, value in config.to_dict().items() if key[0] != "_" and "version" not in key}


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path, metadata)


def _joined(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
