"""Records what one forward pass says about each target of some rows. Most metrics are computed from this record."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from unlearn_lab import seeds
from unlearn_lab.models.precision import exact
from unlearn_lab.models.rows import IGNORE, Batch, Rows
from unlearn_lab.tasks.task import Task


@dataclass(frozen=True)
class Predictions:
    """Holds a model's prediction at each target, in arrays of shape [rows, most targets in a row].

    A row's targets come first. The padding after them is -1 in `target`, and 0 in the other arrays.
    """

    target: np.ndarray
    guess: np.ndarray  # the likeliest class
    log_prob: np.ndarray  # the target's log-probability
    standardised: np.ndarray  # `log_prob` as a z-score, by its mean and spread under the model's own distribution

    @property
    def real(self) -> np.ndarray:
        return self.target >= 0

    @property
    def counts(self) -> np.ndarray:
        return self.real.sum(1)

    @property
    def losses(self) -> np.ndarray:
        """Return each row's mean negative log-likelihood, as [rows]."""
        return -self.log_prob.sum(1) / self.counts

    def only(self, kept: np.ndarray) -> "Predictions":
        """Keep only the targets that `kept` marks. A row with none of them is left out."""
        order, rows = np.argsort(~kept, axis=1, kind="stable"), kept.any(1)
        columns = {name: np.where(kept, column, -1 if name == "target" else 0) for name, column in vars(self).items()}
        return Predictions(**{name: np.take_along_axis(column, order, 1)[rows] for name, column in columns.items()})

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **vars(self))

    @classmethod
    def load(cls, path: Path) -> "Predictions":
        with np.load(path, allow_pickle=False) as stored:
            return cls(*(stored[field.name] for field in fields(cls)))


def subsample(task: Task, rows: Rows, max_targets: int) -> Rows:
    """Draw rows with about `max_targets` targets in all, the same for every model. A row with no target is left out."""
    order = seeds.draw(len(rows), len(rows), 0, "evaluation")[:max_targets]
    counts = rows.take(order).map(task.counts).numpy()
    return rows.take(np.sort(order[(counts.cumsum() - counts < max_targets) & (counts > 0)]))


@torch.no_grad()
def predict(model: nn.Module, task: Task, rows: Rows) -> Predictions:
    width = int(rows.map(task.counts).max())

    def per_row(batch: Batch) -> Tensor:
        targets, done, parts = task.targets(batch), 0, []
        targets = targets[targets != IGNORE]
        for log_p in task.log_distributions_in_parts(model, batch):
            parts.append(_facts(log_p, targets[done : (done := done + len(log_p))]))
        padded = pad_sequence(list(torch.cat(parts).split(task.counts(batch).tolist())), batch_first=True)
        return nn.functional.pad(padded, (0, 0, 0, width - padded.shape[1]))

    found = task.over(model, rows, per_row)
    target, guess, log_prob, standardised = found.unbind(2)
    return Predictions(target.int().numpy() - 1, guess.int().numpy(), log_prob.numpy(), standardised.numpy())


def _facts(log_p: Tensor, targets: Tensor) -> Tensor:
    """Return the four fields of `Predictions`, as [targets, 4]. The target counts from one, so that 0 is padding."""
    own, p, guess = log_p.gather(1, targets[:, None])[:, 0], log_p.exp(), log_p.argmax(1)
    mean = torch.linalg.vecdot(p, log_p)
    spread = torch.linalg.vecdot(p, log_p.sub_(mean[:, None]).square_()).sqrt().clamp(min=1e-6)
    return torch.stack([exact(column) for column in (targets + 1, guess, own, (own - mean) / spread)], dim=1)
