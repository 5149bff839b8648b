"""The settings that say where a job runs and logs, and what an audit was given."""

from typing import Literal

from unlearn_lab.config.base import Settings


class LoggerSettings(Settings):
    project: str
    """The Weights & Biases (W&B) project that the runs go to."""
    entity: str | None
    """The W&B user or team that owns the project. By default it is that of the login."""


class LauncherSettings(Settings):
    """The part of `hydra.launcher` that a job needs to know."""

    kind: Literal["basic", "joblib", "slurm"]
    """Whether the jobs run in turn, side by side, or on a SLURM cluster."""
    gpus: int
    """How many GPUs the launcher asks for."""
    memory_set: bool = False
    """Whether any setting of the launcher asks for memory."""
    memory_gb: float | None = None
    """How much memory the launcher asks for, in GB."""
    workers: int | None = None
    """The `n_jobs` of joblib's launcher, where -1 leaves the choice to us."""


class AuditSettings(Settings):
    unlearned: str
    """The folder or Hub id of the unlearned model."""
    retrained: tuple[str, ...]
    """The folders or Hub ids of the retrained models."""
