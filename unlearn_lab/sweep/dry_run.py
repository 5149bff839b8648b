"""The dry run: which weights and rows each job would use, what it would compute, and what that would take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from unlearn_lab import terminal
from unlearn_lab.config import Job
from unlearn_lab.job.setup import Setup
from unlearn_lab.pipeline import Plan, plan
from unlearn_lab.sweep.check import Stages, first_uses, setups, stages_of
from unlearn_lab.sweep.duration import STARTING, JobTime, Speed, in_words
from unlearn_lab.sweep.launch import workers_for
from unlearn_lab.sweep.memory import needs_of
from unlearn_lab.training.stage import Stage

_PAPERS = "For the geometry paper's published weights and its data, add data=tinystories_hp, which downloads them."


def dry_run(jobs: Sequence[Job], command: str) -> None:
    """Check the jobs without loading any weights, and print what each would do."""
    stages, lines, needs, clock = {}, {}, {}, _Clock(workers_for(jobs))
    for setup in setups(jobs, command, weights=False):
        folder, planned = setup.job.folder, plan(setup)
        stages[folder], lines[folder] = stages_of(planned, dry_run=True), [*_inputs_of(setup)]
        needs[folder] = needs_of(setup, planned.stages)
        clock.add(planned, stages[folder])
    _show(jobs, [stages[job.folder] for job in jobs], lines, needs)
    if any(
        job.data.generator and job.model.name.startswith("roneneldan/") and not job.model.pretrained for job in jobs
    ):
        terminal.say(f"These models start from random weights, and learn generated text. {_PAPERS}")
    terminal.say(f"{clock.sentence(jobs[0].launcher.kind == 'slurm')} Nothing was run.")


def _inputs_of(setup: Setup) -> Iterator[str]:
    job, inputs = setup.job, setup.inputs
    size = f"{sum(weight.numel() for weight in inputs.base.template.parameters()):,} parameters"
    origin = f"those of {job.model.name}" if job.model.pretrained else "random, and then pretrained here"
    yield f"weights: {origin} ({size})" + ", as the original" * job.given_original
    counts = [
        f"{role} {len(rows):,}" + (f" from {source}" if (source := getattr(job.data, role, None)) else "")
        for role, rows in inputs.tokens.items()
    ]
    counts = [text + " chunks" * text.startswith("pretrain") for text in counts]
    counts += [f"forget {setup.forget_count:,} of the train rows"] * (not job.corpus)
    yield "rows" + f" (generated: {job.data.generator})" * bool(job.data.generator) + f": {', '.join(counts)}"
    if not job.data.generator and (own := [role for role in inputs.tokens if not getattr(job.data, role, None)]):
        yield f"set aside from those files: {', '.join(own)} (see docs/data.md)"


class _Clock:
    """Adds up the seconds of the jobs. Work that they share counts once, and a stored stage counts as measured."""

    def __init__(self, workers: int) -> None:
        self.workers, self.sure, self.attacks = workers, 0.0, 0.0
        self.seen: set[str] = set()
        self.speed: Speed | None = None

    def add(self, planned: Plan, stages: Stages) -> None:
        setup, known = planned.splits.setup, len(self.seen)
        if self.speed is None or self.speed.inputs is not setup.inputs:
            with _threads(max(torch.get_num_threads() // self.workers, 1)):
                self.speed = Speed(setup)
        time, new = JobTime(setup, self.speed), set[Stage]()
        for stage in planned.stages:
            own = stages.get(stage.label)
            key = own.key if own else f"{setup.job.model.name} {stage.label}"  # a given model
            if key not in self.seen and not (own and own.stored):
                self.sure, new = self.sure + time.stage(stage), new | {stage}
            self.seen.add(key)
        if planned.unlearned in new:
            first = planned.original in new or not known
            self.sure += time.outputs(first) + time.attacks(first) * setup.job.verdict.always
            self.attacks += time.attacks(first) * (not setup.job.verdict.always)

    def sentence(self, on_slurm: bool) -> str:
        sure, attacks = STARTING + self.sure / self.workers, self.attacks / self.workers
        where = (
            " of work in all, at this machine's speed"
            if on_slurm
            else f" in {self.workers} processes" * (self.workers > 1)
        )
        more = f" Attacks add up to {in_words(attacks)} where a model's outputs do not settle its verdict."
        return f"It takes about {in_words(sure)}{where}.{more * (attacks >= 2)}"


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _show(jobs: Sequence[Job], stages: Sequence[Stages], inputs: dict[Path, list[str]], needs: dict[Path, str]) -> None:
    for number, (job, own, fresh) in enumerate(zip(jobs, stages, first_uses(stages), strict=True), start=1):
        kinds: dict[str, list[str]] = {"stored": [], "from an earlier job": [], "to compute": []}
        for label, stage in own.items():
            kinds["stored" if stage.stored else "to compute" if label in fresh else "from an earlier job"].append(label)
        lines = [
            *inputs[job.folder],
            *(f"{heading}: {', '.join(labels)}" for heading, labels in kinds.items() if labels),
        ]
        lines += [stage.why for stage in fresh.values() if stage.why]
        terminal.say("\n  ".join([f"Job {number}/{len(jobs)}: {job.name}", *lines, needs[job.folder]]))
    distinct = {stage.key: stage.stored for own in stages for stage in own.values()}
    stored = sum(distinct.values())
    terminal.say(
        f"\n{len(jobs)} job{'s' * (len(jobs) > 1)}: {len(distinct) - stored} stages to compute, {stored} stored."
    )
