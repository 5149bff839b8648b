"""Loads what is measured beside a job's own rows: multiple-choice questions, lm-eval tasks, and `retrain.log`."""

import json
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from unlearn_lab.config import Job
from unlearn_lab.data.choices import read_choices
from unlearn_lab.data.source import Source
from unlearn_lab.errors import UserError
from unlearn_lab.evaluation.abilities import harness, task_digest
from unlearn_lab.evaluation.logs import Log, read_log, values
from unlearn_lab.job.inputs import no_download_bars
from unlearn_lab.store.files import digest


@dataclass(frozen=True)
class Questions:
    choices: dict[str, pd.DataFrame]
    tasks: dict[str, str]  # the digest of each lm-eval task
    log: Log | None

    @cached_property
    def digest(self) -> str | None:
        """A hash of the questions, the tasks and the log, or None if the job has none of them."""
        sets = {name: rows.to_dict("list") for name, rows in self.choices.items()}
        return digest([sets, [*self.tasks.values()], self.log]) if sets or self.tasks or self.log else None


def questions_of(job: Job, command: str) -> Questions:
    """Read and check the job's questions, tasks and log, so that a fault is known before anything trains."""
    settings = job.evaluation.model_dump(include={"choices", "tasks"}) | {"max_gb": job.data.max_gb}
    return _questions(json.dumps(settings), job.retrain.log, bool(job.data.forget_split), command)


@cache
def task_manager() -> Any:
    return harness().tasks.TaskManager()


@lru_cache(maxsize=1)
def _questions(key: str, log: str | None, of_tofu: bool, _command: str) -> Questions:
    settings, choices = json.loads(key), {}
    for name, one in (settings["choices"] or {}).items():
        source = Source(
            f"evaluation.choices.{name}",
            one["source"],
            one["split"],
            one["subset"],
            answers=True,
            verbatim=True,
            max_gb=settings["max_gb"],
        )
        with no_download_bars():
            choices[name] = read_choices(source, one["subject"])
    for task in settings["tasks"] or ():
        if not (harness() and Path(task).is_file()) and task not in task_manager().all_tasks:
            raise UserError(
                f"evaluation.tasks has {task}, which is no file and no task. `lm-eval ls tasks` lists them."
            )
        if Path(task).stem in choices:
            raise UserError(f"{Path(task).stem} names both a task and a set of evaluation.choices. Rename that set.")
    with no_download_bars():
        tasks = {task: task_digest(task, task_manager()) for task in settings["tasks"] or ()}
    content = read_log(log) if log else None
    if content and ("forget_Q_A_PERT_Prob" in content) != of_tofu:
        raise UserError(f"retrain.log={log} is {'not ' * of_tofu}a log of TOFU, so it does not fit this data.")
    if content:
        values(content, "mia_min_k/forget", "score")
    return Questions(choices, tasks, content)
