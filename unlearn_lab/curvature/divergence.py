"""Measures how far a model's predictions have moved from those at its anchor, which is its own checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unlearn_lab.models.fast.head import log_sum_exp
from unlearn_lab.models.pass_sizes import MOST_LOGITS
from unlearn_lab.models.precision import back_on, exact
from unlearn_lab.models.rows import IGNORE, Batch
from unlearn_lab.tasks.causal_lm import LanguageModel, cap_of
from unlearn_lab.tasks.task import Task

# Maps the outputs of several copies of a batch, [copies, rows, ...], to each row's divergence, [copies, rows].
FromAnchor = Callable[[Tensor], Tensor]
# This column multiplies each row's divergence, to make up for some rows being drawn more often than others.
WEIGHT = "row weight"


class Divergence(ABC):
    """A divergence is called like a loss, with (model, batch), and gives each row's distance from the anchor.

    The first call on each batch records the anchor's predictions, so it must be made at the anchor's weights.
    """

    # The rounding error of a batch's mean divergence: the part that all batches share, and the last batch's own.
    shared_rounding: float = 0.0
    own_rounding: Tensor | float = 0.0
    _batch: Batch | None = None

    @abstractmethod
    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return what determines the predictions, as [rows, ...]. The model may return stacked copies of the rows."""

    @abstractmethod
    def from_anchor(self, model: nn.Module, batch: Batch, anchor: Tensor) -> FromAnchor:
        """Return a function that measures the divergence from the predictions that the outputs `anchor` give."""

    @abstractmethod
    def noisy(self, model: nn.Module, batch: Batch, source: torch.Generator) -> Tensor:
        """Return a random number for each row, whose gradient's covariance is the Hessian of the row's divergence."""

    def probe(self, model: nn.Module, batch: Batch, source: torch.Generator) -> Tensor:
        """Return `noisy`, scaled so that the Fisher matrix fitted from it counts each row by its `WEIGHT`."""
        return self.noisy(model, _bare(batch), source) * batch.get(WEIGHT, 1.0) ** 0.5

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs = self.outputs(model, _bare(batch))
        if batch is not self._batch:
            self._batch, self._shape, self._from = batch, outputs.shape, self.from_anchor(model, batch, outputs)
            return back_on(next(model.parameters()).device, outputs.new_zeros(len(outputs)))
        return (
            self._from(outputs.view(len(outputs) // self._shape[0], *self._shape)) * batch.get(WEIGHT, 1.0)
        ).flatten()


def _bare(batch: Batch) -> Batch:
    return {name: column for name, column in batch.items() if name != WEIGHT}


class KL(Divergence):
    """A row's divergence is the Kullback-Leibler divergence KL(anchor, prediction), averaged over its targets."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return exact(self.task.logits_at(model, batch, self._places(batch))).log_softmax(-1)

    def from_anchor(self, model: nn.Module, batch: Batch, anchor: Tensor) -> FromAnchor:
        weighted = anchor.exp() * self.shares(batch).gather(1, self._places(batch))[..., None].to(anchor.device)
        device = next(model.parameters()).device
        return lambda outputs: back_on(device, (weighted * (anchor - outputs)).sum((-2, -1)))

    def noisy(self, model: nn.Module, batch: Batch, source: torch.Generator) -> Tensor:
        """Use random signs in place of labels drawn from the model, which are heavy-tailed where it is confident."""
        return _by_row(_signed(self.task.log_distributions(model, batch), source), self.shares(batch).sqrt())

    @torch.no_grad()
    def entropies(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the mean entropy of each row's predictions, in nats, as [rows]."""
        parts, shares = self.task.log_distributions_in_parts(model, batch), self.shares(batch)
        return _by_row(torch.cat([torch.special.entr(log_p.exp()).sum(1) for log_p in parts]), shares)

    def shares(self, batch: Batch) -> Tensor:
        """Return each target's weight in its row's mean, as [rows, positions], with 0 where there is no target."""
        real = self.task.targets(batch) != IGNORE
        return real / real.sum(1, keepdim=True).clamp(min=1)

    def _places(self, batch: Batch) -> Tensor:
        """Return the positions of each row's targets, followed by others up to the most that any row has."""
        real = self.task.targets(batch) != IGNORE
        return real.byte().argsort(dim=1, descending=True, stable=True)[:, : max(int(real.sum(1).max()), 1)]


def _signed(log_p: Tensor, source: torch.Generator) -> Tensor:
    signs = torch.empty_like(log_p).random_(2, generator=source).mul_(2).sub_(1)
    return (signs.mul_(log_p.detach().mul(0.5).exp_()) * log_p).sum(1)


def _by_row(each: Tensor, weights: Tensor) -> Tensor:
    """Sum each row's target values with `weights`, which is [rows, positions] and 0 where there is no target."""
    return (each.new_zeros(weights.shape).masked_scatter(weights > 0, each) * weights).sum(1)


class _HiddenKL(KL):
    """Computes the same divergence as `KL` without keeping logits, provided that the output matrix W is fixed.

    With h the last hidden state, h* the anchor's, and m the mean row of W under the anchor's prediction, the divergence
    is `logsumexp(W h) - logsumexp(W h*) - m . (h - h*)`.
    """

    task: LanguageModel
    shared_rounding = 2e-8  # the kernels' exponentials differ in their last bits

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.task.before_head(model, batch)[0]

    def noisy(self, model: Any, batch: Batch, source: torch.Generator) -> Tensor:
        """Give the gradient of `KL.noisy`, in W too, with the logits of only a few targets in memory at a time."""
        head, shares = model.get_output_embeddings(), self.shares(batch)
        parts = self.outputs(model, batch)[shares > 0].split(max(MOST_LOGITS // head.out_features // 4, 1))

        def signed(part: Tensor, state: Tensor) -> Tensor:
            logits = nn.functional.linear(part, head.weight, head.bias)
            return _signed(logits.log_softmax(-1), source.set_state(state))

        run = partial(checkpoint, signed, use_reentrant=False) if parts[1:] else signed
        each = [run(part, source.get_state()) for part in parts]
        return _by_row(torch.cat(each), shares.sqrt())

    def from_anchor(self, model: Any, batch: Batch, anchor: Tensor) -> FromAnchor:
        head, shares = model.get_output_embeddings(), self.shares(batch).flatten()
        # A CPU skips the positions that have no target. A GPU would have to wait to learn which those are.
        kept = (
            shares.nonzero()[:, 0] if anchor.device.type == "cpu" else torch.arange(len(shares), device=anchor.device)
        )
        with torch.enable_grad():
            start = anchor.flatten(0, 1)[kept].detach().requires_grad_()
            level = log_sum_exp(start, head.weight, head.bias)
            (mean,) = torch.autograd.grad(level.sum(), start)
        start, level, shares, rows = start.detach(), level.detach(), shares[kept], kept // anchor.shape[1]
        self.own_rounding = torch.finfo(anchor.dtype).eps * (level.abs() * shares).norm() / len(anchor)

        def divergence(outputs: Tensor) -> Tensor:
            hidden = outputs.flatten(1, 2).index_select(1, kept)
            rise = log_sum_exp(hidden.flatten(0, 1), head.weight, head.bias, near=level.repeat(len(hidden)))
            rise = rise.view(hidden.shape[:2]) - level
            each = (rise - ((hidden - start) * mean).sum(-1)) * shares
            return each.new_zeros(outputs.shape[:2]).index_add(1, rows, each)

        return divergence


def kl_for(model: Any, task: Task) -> KL:
    """Choose the fastest form of `KL`. In a language model only the blocks may then change, and not the head."""
    plain_head = isinstance(task, LanguageModel) and task.attention_head
    return _HiddenKL(task) if plain_head and not cap_of(model) else KL(task)
