"""Accuracy on multiple-choice questions, and on the tasks of lm-evaluation-harness."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unlearn_lab.errors import UserError, first_line
from unlearn_lab.evaluation.metric import Evidence, Score, mean
from unlearn_lab.models.precision import exact
from unlearn_lab.models.rows import IGNORE, Batch, Rows
from unlearn_lab.tasks.task import Task

DIGEST = "0cc7d1fac3992bf5"
_ACCURACIES = ("acc", "exact_match", "acc_norm")  # a task is scored by the first of these that it reports


def abilities(evidence: Evidence) -> Iterator[Score]:
    for name, found in evidence.benchmark.abilities().items() if evidence.last else ():
        yield Score(found.metric, name, *mean(found.correct))


@torch.no_grad()
def continuation_log_probs(model: nn.Module, task: Task, pairs: Sequence[tuple[list[int], list[int]]]) -> np.ndarray:
    """Return the log-probability of each (prompt, continuation) pair's continuation, as [pairs].

    Pairs that differ only in their last token, as the letters of a question's choices do, share one pass.
    """
    lasts: dict[tuple[tuple[int, ...], tuple[int, ...]], list[int]] = {}
    for prompt, rest in pairs:
        lasts.setdefault((tuple(prompt), tuple(rest[:-1])), []).append(rest[-1])
    width = max(map(len, lasts.values()))
    records = [
        {"input_ids": [*prompt, *start, own[0]], "labels": [IGNORE] * len(prompt) + [*start, own[0]]}
        for (prompt, start), own in lasts.items()
    ]
    rows = Rows.collect(records, text=True)
    wanted = torch.tensor([own + own[:1] * (width - len(own)) for own in lasts.values()])

    def of_batch(batch: Batch) -> Tensor:
        log_p, targets, ends = (
            task.log_distributions(model, batch),
            task.targets(batch),
            task.counts(batch).cumsum(0) - 1,
        )
        own = exact(log_p.gather(1, targets[targets != IGNORE][:, None])[:, 0].index_fill(0, ends, 0)).cumsum(0)
        own = own[ends.to(own.device)]
        return own.diff(prepend=own.new_zeros(1))[:, None] + exact(log_p[ends].gather(1, batch["wanted"]))

    found = task.over(model, Rows(rows.columns | {"wanted": wanted}, True), of_batch, whole_logits=True)
    values = {
        (*key, last): value
        for (key, own), row in zip(lasts.items(), found.tolist(), strict=True)
        for last, value in zip(own, row, strict=False)
    }
    return np.array([values[tuple(prompt), tuple(rest[:-1]), rest[-1]] for prompt, rest in pairs])


def harness() -> Any:
    try:
        import lm_eval.models.huggingface
        import lm_eval.tasks
    except ImportError:
        raise UserError("evaluation.tasks needs lm-evaluation-harness. Run: pip install 'unlearn-lab[eval]'") from None
    return lm_eval


def task_digest(task: str, manager: Any) -> str:
    """Hash what one of the harness's tasks or groups asks: its config and its rows. This loads the rows."""
    try:
        tasks = manager.load([task])["tasks"]
        found = [(name, one.dump_config(), [*one.eval_docs]) for name, one in sorted(tasks.items())]
    except Exception as error:  # the harness and `datasets` share no class of errors
        raise UserError(f"Cannot load {task}, which evaluation.tasks names: {first_line(error)}") from None
    return hashlib.sha256(re.sub(" at 0x[0-9a-f]+", "", repr(found)).encode()).hexdigest()


def task_scores(model: Any, tokenizer: Any, task: str, manager: Any, limit: int | None) -> np.ndarray:
    """Return each row's accuracy on one of the harness's tasks, or on all tasks of a group."""
    lm_eval = harness()
    wrapped = lm_eval.models.huggingface.HFLM(pretrained=model, tokenizer=tokenizer, batch_size=8)
    # Unless these are None, the harness seeds the global generators.
    unseeded = dict.fromkeys(("random_seed", "numpy_random_seed", "torch_random_seed"))
    found = lm_eval.simple_evaluate(
        wrapped, tasks=[task], task_manager=manager, limit=limit, bootstrap_iters=0, **unseeded
    )
    samples = [row for rows in found["samples"].values() for row in rows if row["filter"] == rows[0]["filter"]]
    if (name := next((name for name in _ACCURACIES if all(name in row for row in samples)), None)) is None:
        raise UserError(f"evaluation.tasks has {task}, which gives no accuracy for each row. Choose a task that does.")
    return np.array([float(row[name]) for row in samples])
