"""What all parts of a job work with: its checked settings and inputs, its device and its store."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unlearn_lab.config import Job
from unlearn_lab.config.dotted import key_of
from unlearn_lab.errors import Pruned
from unlearn_lab.evaluation.metric import Metric
from unlearn_lab.job.inputs import Inputs
from unlearn_lab.job.questions import Questions
from unlearn_lab.job.sample import Sample
from unlearn_lab.methods.method import Method
from unlearn_lab.models.base import Checkpoint, move_together
from unlearn_lab.models.fast.modules import accelerate
from unlearn_lab.models.pass_sizes import share
from unlearn_lab.store.code import Code, code_of
from unlearn_lab.store.entries import Store


@dataclass(frozen=True, eq=False)
class Setup:
    """Holds a job's checked settings and inputs. `prepare` makes one, and writes nothing in doing so."""

    job: Job
    store: Store
    inputs: Inputs
    method: type[Method]
    arguments: dict[str, Any]  # of the method's constructor
    metrics: dict[str, Metric]
    requested: list[int]  # the row numbers in `forget.file`
    forget_count: int
    devices: tuple[torch.device, ...]  # the devices that train together
    precision: str
    given: Mapping[str, str]  # the digest of each model that is given, by its location
    questions: Questions

    @property
    def device(self) -> torch.device:
        """The device on which measurements run."""
        return self.devices[0]

    @property
    def llc_memory_gb(self) -> float:
        """The memory for the LLC's chains: `llc.memory_gb`, or on a GPU half of what is free unless that was typed."""
        if self.device.type != "cuda" or "llc.memory_gb" in map(key_of, self.job.overrides):
            return share() * self.job.llc.memory_gb
        torch.cuda.empty_cache()
        return share() * torch.cuda.mem_get_info(self.device)[0] / 2**31

    def load(self, checkpoint: Checkpoint) -> nn.Module:
        """Load a new model at the checkpoint, with our faster modules, which take right-padded rows only."""
        return accelerate(self.load_plain(checkpoint))

    def load_pair(self, *checkpoints: Checkpoint) -> list[nn.Module]:
        """Load two models as `load` does. The weights that both have from the base take memory only once."""
        require_files(file for checkpoint in checkpoints for file in checkpoint.files)
        models = [accelerate(self.inputs.base.load(checkpoint, "cpu", True)) for checkpoint in checkpoints]
        move_together(models, self.device)
        return models

    def load_plain(self, checkpoint: Checkpoint, shared: bool = True) -> nn.Module:
        """Load a new model at the checkpoint, as transformers builds it.

        A `shared` model may share memory with the base, so nothing may write into its weights.
        """
        require_files(checkpoint.files)
        return self.inputs.base.load(checkpoint, self.device, shared)

    @torch.no_grad()
    def answers(self, checkpoint: Checkpoint, shown: Sample) -> list[str]:
        """Return the model's answer to each of a few rows, as text."""
        inputs = self.inputs
        return inputs.task.answers(self.load_plain(checkpoint), shown.rows, shown.about, inputs.encoding)

    def code(self, plug_in: Any) -> Code:
        """Find the user's own code behind a class or a function."""
        return code_of(plug_in.__module__, self.store.command)


def require_files(files: Iterable[Path]) -> None:
    for path in files:
        if not path.exists():
            remedy = f"Add recompute={path.parent.parent.name} to the job's command to train it again."
            raise Pruned(f"The checkpoint {path} has been pruned or deleted. {remedy}")
