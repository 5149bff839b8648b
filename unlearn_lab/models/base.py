"""The base, which is the model that a job starts from, and the checkpoints that are loaded on top of it."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from unlearn_lab import seeds
from unlearn_lab.models.blocks import other_modalities
from unlearn_lab.models.edits import put_tensors, sharing_copy, tensors_of
from unlearn_lab.models.half_precision import add_delta, is_delta
from unlearn_lab.models.limits import length_boundary
from unlearn_lab.models.lora import Factors, factors_in, is_factor
from unlearn_lab.models.rows import tensor_digest


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint is a recipe for a model's weights.

    Start from the base, draw its new matrices from `seed`, then apply the tensors or the adapter of each file in turn.
    """

    digest: str
    seed: int
    files: tuple[Path, ...] = ()

    def then(self, file: Path, file_digest: str) -> "Checkpoint":
        return Checkpoint(_joined(self.digest, file_digest), self.seed, (*self.files, file))


@dataclass(frozen=True, eq=False)
class Base:
    """A base holds the starting model, as a `template` that `load` copies for each checkpoint.

    `new` names the matrices that have no published values: a classifier's head, or all of an untrained model.
    `known_as` is the digest that this base had under another version of transformers, if a store remembers one. In a
    dry run the template has no weights, and `assumed` stands in for their digest.

    Where the base was given as an adapter, that is merged into the template. `under` then names the model under the
    adapter, and `adapter` holds its low-rank factors, if those are all that it changes.
    """

    template: Any
    new: frozenset[str]
    known_as: str | None = None
    assumed: str | None = None
    commits: dict[str, str] = field(default_factory=dict)  # the commit of each Hub repository that it was read from
    under: str | None = None
    adapter: Factors | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The type in which its published weights are kept."""
        return self.template.config.dtype or torch.float32

    @cached_property
    def corrected(self) -> bool:
        """Whether a correction touches all that is measured on this base, and so raises the versions of those steps."""
        model = self.template
        return bool(getattr(model, "has_exact_constants", False) or length_boundary(model) or other_modalities(model))

    @cached_property
    def digest(self) -> str:
        """Hash the architecture and the published weights. Where they were read from does not count."""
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
        """Build the checkpoint as a new model in eval mode.

        If `shared`, the weights that no file changes may use the template's own memory, so nothing may write into them.
        """
        model: Any = sharing_copy(self.template)
        held = [*map(names_in, checkpoint.files)]
        spread, own = getattr(model.config, "initializer_range", 0.02), tensors_of(model)
        for name in self.new.difference(*held):
            source = torch.Generator().manual_seed(seeds.derive(checkpoint.seed, "weights", name))
            drawn = torch.empty_like(own[name], dtype=torch.float32).normal_(std=spread, generator=source)
            own[name].data = drawn.to(self.dtype).to(own[name].dtype)
        for number, (path, names) in enumerate(zip(checkpoint.files, held, strict=True)):
            factors, own = {*filter(is_factor, names)}, tensors_of(model)
            with safe_open(path, "pt", backend="pread") as file:  # a memory-mapped file would add to the memory in use
                for name in names.difference(factors, *held[number + 1 :]):
                    put_tensors(model, {name: file.get_tensor(name)}, own)
                for layer, pair in factors_in({name: file.get_tensor(name) for name in factors}).items():
                    add_delta(model.get_submodule(layer), *pair)
        model.to(device)
        theirs = {parameter.data_ptr() for parameter in self.template.parameters()}
        for parameter in () if shared or torch.device(device).type != "cpu" else model.parameters():
            if parameter.data_ptr() in theirs:
                parameter.data = parameter.data.clone()
        return model.eval()


@torch.no_grad()
def move_together(models: Sequence[nn.Module], device: torch.device) -> None:
    """Move the models to the device, where the weights that they share take memory only once."""
    sharing = defaultdict(list)
    for parameter in (parameter for model in models for parameter in model.parameters()):
        sharing[parameter.data_ptr(), parameter.shape, parameter.stride()].append(parameter)
    for parameters in sharing.values():
        moved = parameters[0].detach().to(device)
        for parameter in parameters if moved.device != parameters[0].device else ():
            torch.utils.swap_tensors(parameter, nn.Parameter(moved.detach(), parameter.requires_grad))
    for model in models:
        model.to(device)


def names_in(path: Path) -> set[str]:
    with safe_open(path, "pt", backend="pread") as file:
        return set(file.keys())


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Return all that a whole checkpoint holds: the parameters, and any adapter that is kept beside them."""
    return dict(model.named_parameters()) | {name: t for name, t in model.named_buffers() if is_delta(name)}


def not_finite(model: nn.Module) -> str | None:
    """Name the first weight that holds a NaN or an infinity, if one does."""
    return next((name for name, weight in weights_of(model).items() if not weight.isfinite().all()), None)


def architecture_of(config: Any) -> dict[str, Any]:
    """Return a model's config, without where it was read from and which version of transformers wrote it."""
    return {key: value for key, value in config.to_dict().items() if key[0] != "_" and "version" not in key}


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path, metadata)


def _joined(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
