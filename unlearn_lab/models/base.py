"""The model that a job starts from, and the checkpoints that are laid over it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.models.edits import put_tensors, sharing_copy, tensors_of
from unlearn_lab.models.lora import Factors, factors_in, is_factor
from unlearn_lab.models.narrow import add_delta, is_delta
from unlearn_lab.models.rows import tensor_digest


@dataclass(frozen=True)
class Checkpoint:
    """A base with its new matrices drawn from `seed`, then the tensors or the adapter of each file in turn."""

    digest: str
    seed: int
    files: tuple[Path, ...] = ()

    def then(self, file: Path, file_digest: str) -> "Checkpoint":
        return Checkpoint(_joined(self.digest, file_digest), self.seed, (*self.files, file))


@dataclass(frozen=True, eq=False)
class Base:
    """`new` names the matrices that have no published values: a classifier's head, or all of an untrained model.

    `known_as` is the digest that this base had under another version of transformers, if a store remembers one. In a
    dry run the template has no weights, and their digest is `assumed`. Where the base was given as an adapter, that is
    merged into the template: `under` is then the model under it, and `adapter` its factors, if it has only those.
    """

    template: Any
    new: frozenset[str]
    known_as: str | None = None
    assumed: str | None = None
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub's repositories that it was read from
    under: str | None = None
    adapter: Factors | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The type in which its weights and checkpoints are stored."""
        return self.template.config.dtype or torch.float32

    @cached_property
    def digest(self) -> str:
        """A hash of the architecture and the published weights, and not of where they were read from."""
        return self.known_as or self.digest_with(architecture_of(self.template.config))

    def digest_with(self, architecture: dict[str, Any]) -> str:
        return _joined(type(self.template).__name__, repr(sorted(architecture.items())), self.weights_digest)

    @cached_property
    def weights_digest(self) -> str:
        return self.assumed or tensor_digest({n: t for n, t in weights_of(self.template).items() if n not in self.new})

    def start(self, seed: int) -> Checkpoint:
        return Checkpoint(_joined(self.digest, str(seed) if self.new else ""), seed)

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint, device: torch.device | str = "cpu", shared: bool = False) -> nn.Module:
        """A new model in eval mode. If `shared`, the weights that no file changes may be the template's own memory,
        which nothing may then write into."""
        model: Any = sharing_copy(self.template)
        held = [*map(names_in, checkpoint.files)]
        spread, own = getattr(model.config, "initializer_range", 0.02), tensors_of(model)
        for name in self.new.difference(*held):
            source = torch.Generator().manual_seed(seeds.derive(checkpoint.seed, "weights", name))
            drawn = torch.empty_like(own[name], dtype=torch.float32).normal_(std=spread, generator=source)
            own[name].data = drawn.to(self.dtype).to(own[name].dtype)
        for number, (path, names) in enumerate(zip(checkpoint.files, held, strict=True)):
            factors, own = {*filter(is_factor, names)}, tensors_of(model)
            with safe_open(path, "pt", backend="pread") as file:  # a mapped file would count as memory too
                for name in names.difference(factors, *held[number + 1 :]):
                    put_tensors(model, {name: file.get_tensor(name)}, own)
                for layer, pair in factors_in({name: file.get_tensor(name) for name in factors}).items():
                    add_delta(model.get_submodule(layer), *pair)
        model.to(device)
        theirs = set() if shared else {parameter.data_ptr() for parameter in self.template.parameters()}
        for parameter in model.parameters():
            if parameter.data_ptr() in theirs:
                parameter.data = parameter.data.clone()
        return model.eval()


def names_in(path: Path) -> set[str]:
    with safe_open(path, "pt", backend="pread") as file:
        return set(file.keys())


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """All that a whole checkpoint holds: the parameters, and any adapter that is kept beside them."""
    return dict(model.named_parameters()) | {name: t for name, t in model.named_buffers() if is_delta(name)}


def architecture_of(config: Any) -> dict[str, Any]:
    """A model's config, without where it was read from and which version of transformers wrote it."""
    return {key: value for key, value in config.to_dict().items() if key[0] != "_" and "version" not in key}


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path, metadata)


def _joined(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
