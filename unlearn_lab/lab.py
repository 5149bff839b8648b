"""One job's workbench: its materials and its store."""

from torch import nn

from unlearn_lab.config import Job
from unlearn_lab.materials import prepare
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.rows import Rows
from unlearn_lab.models.speedups import accelerate
from unlearn_lab.store import Store


class Lab:
    def __init__(self, job: Job, command: str) -> None:
        self.job, self.materials = job, prepare(job, command)
        self.inputs, self.device = self.materials.inputs, self.materials.device
        self.store = Store(job.output_dir / "store", command, job.recompute)

    def rows(self, role: str) -> Rows:
        return self.inputs.tokens[role]

    def load(self, checkpoint: Checkpoint) -> nn.Module:
        return accelerate(self.inputs.base.load(checkpoint, self.device))
