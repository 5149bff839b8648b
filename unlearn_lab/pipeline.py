"""One job, top to bottom.

base ──> finetune ──> choose forget set ──> unlearn ──> relearn
  │                          │                 ^
  └──────────────────────────┴──> retrain      │
                             └──> a method's helper models
"""

import platform
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from unlearn_lab import seeds, terminal
from unlearn_lab.config import Job
from unlearn_lab.errors import cause_of
from unlearn_lab.lab import Lab
from unlearn_lab.mirror import Mirror
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.phases.training import (
    RECOVERIES,
    Finetune,
    FinetuneOnCorpus,
    Pretrain,
    Relearn,
    Retrain,
    RetrainOnCorpus,
)
from unlearn_lab.recorder import Recorder
from unlearn_lab.results import JobFolder, Outcome
from unlearn_lab.selection import selection_step
from unlearn_lab.stages import Stage, checkpoint_of
from unlearn_lab.store import Step, digest

_VERSIONS = (
    "unlearn-lab",
    "torch",
    "pytorch-lightning",
    "transformers",
    "datasets",
    "devinterp",
    "hydra-core",
    "numpy",
)


@dataclass(frozen=True)
class Plan:
    """A job's stages, none of them computed yet. An audit knows no base."""

    base: Stage | Checkpoint | None
    original: Stage
    retrained: Sequence[Stage]
    unlearned: Stage
    relearned: Sequence[Stage] = ()
    recoveries: Sequence[Stage] = ()

    def steps(self, lab: Lab) -> dict[str, Step]:
        """By label, parents first."""
        stages = [self.base, self.original, *self.retrained, *self.unlearned.helpers.values(), self.unlearned]
        steps = {s.label: s.step for s in (*stages, *self.relearned, *self.recoveries) if isinstance(s, Stage)}
        if lab.selection and (scoring := lab.selection.parents.get("scores")):
            steps[f"{scoring.kind.replace('_', ' ')} scores"] = scoring
        return steps


def plan(lab: Lab) -> Plan:
    """The lab then knows how its forget set is chosen."""
    job, method = lab.job, lab.materials.method
    finetune, retrain = (FinetuneOnCorpus, RetrainOnCorpus) if job.corpus else (Finetune, Retrain)

    base: Stage | Checkpoint = lab.inputs.base.start(job.seed)
    if not job.model.pretrained:
        base = Stage(lab, "pretrain", Pretrain, job.pretrain, base)
    original = Stage(lab, "finetune", finetune, job.finetune, base)
    if not job.corpus:
        lab.selection = selection_step(lab, original)
    retrained = [
        Stage(lab, "retrain", retrain, job.finetune, _with_new_head(lab, base, repeat), repeat=repeat)
        for repeat in range(1, job.retrain.repeats + 1)
    ]
    helpers = {
        name: Stage(lab, "helper", module, job.finetune, _with_new_head(lab, base, name), name=name)
        for name, module in method.helpers.items()
    }
    unlearned = Stage(lab, "unlearn", method, job.unlearn, original, lab.materials.arguments, helpers)
    relearned = [Stage(lab, "relearn", Relearn, job.relearn, unlearned)] if job.relearn.epochs else []
    # What a model that never knew the rows gains from the same training is the control.
    recoveries = [
        Stage(lab, "relearn", RECOVERIES[test], job.relearn, start, repeat=start.repeat, name=f"relearn_{test}")
        for test in job.recovery.tests
        for start in (unlearned, *retrained[:1])
    ]
    return Plan(base, original, retrained, unlearned, relearned, recoveries)


def follow(lab: Lab, record: Recorder, stages: Plan | None = None) -> str:
    """Compute and record a whole job, and return its status."""
    stages = stages or plan(lab)
    announce(lab, stages.steps(lab))
    if lab.selection:
        record.forget_set()
    if stages.base:
        record.base(checkpoint_of(stages.base))
    for stage in (stages.original, *stages.retrained):
        record.follow(stage)
    record.compare_with(stages.original, stages.retrained)
    for stage in (stages.unlearned, *stages.relearned):
        record.follow(stage)
        if stage.diverged:
            break
    for recovery in () if stages.unlearned.diverged else stages.recoveries:
        record.recovery(recovery)
    record.conclude()
    return "diverged" if stage.diverged else "finished"


def share(labels: Collection[str], lab: Lab, record: Recorder) -> str:
    """Compute these stages alone, and measure the base, the original and the retrained models among them."""
    stages = plan(lab)
    steps = {label: step for label, step in stages.steps(lab).items() if label in labels}
    announce(lab, steps)
    if stages.base and (shared := [stage for stage in (stages.original, *stages.retrained) if stage.label in labels]):
        if lab.selection:
            record.forget_set()
        record.base(checkpoint_of(stages.base))
        for stage in dict.fromkeys([stages.original, *shared]):
            record.follow(stage)
    for step in steps.values():
        if step.kind != "relearn" or not stages.unlearned.diverged:
            lab.store.get(step)
    return "unfinished"


def _with_new_head(lab: Lab, base: Stage | Checkpoint, purpose: object) -> Stage | Checkpoint:
    return base if isinstance(base, Stage) else lab.inputs.base.start(seeds.derive(lab.job.seed, "head", purpose))


def run_job(
    job: Job, command: str, position: str = "", work: Callable[[Lab, Recorder], str] = follow, mirrored: bool = True
) -> Outcome:
    """Run the job into its folder. A failure is recorded there, and raised."""
    started = time.monotonic()
    terminal.say(f"\nJob {position}".rstrip() + ": " + " ".join(f"{k}={v}" for k, v in job.identity.items()), "bold")
    with JobFolder.open(job, command) as folder:
        mirror, status, error = Mirror(job), "unfinished", None
        try:
            lab = Lab(job, command)
            provenance = _provenance(lab)
            if mirrored:
                mirror.start(digest([provenance, job.recompute and command]))
            folder.save(provenance=provenance, wandb=mirror.description, store=lab.store.used)
            status = work(lab, Recorder(lab, folder, mirror))
        except SystemExit:
            mirror.abandon()
            raise
        except Exception as failure:
            status, error = "failed", cause_of(failure)
            raise
        finally:
            try:
                folder.save(status=status, error=error)
            finally:
                mirror.finish(status)
    computed, found = lab.store.tally("evaluation", "llc")
    terminal.say(f"  measurements: {computed} computed, {found} from the store; {time.monotonic() - started:.0f} s")
    return Outcome(job.folder, status, None, (mirror.description or {}).get("where"))


def announce(lab: Lab, steps: dict[str, Step]) -> None:
    job = lab.job
    published = f"published weights of {job.model.name} (retraining is exact only if they never saw the forget rows)"
    base = (
        "none, since this is an audit" if job.audit else published if job.model.pretrained else "pretrained on the spot"
    )
    terminal.say(f"  base: {base}; on {lab.device}")
    terminal.say("  rows: " + ", ".join(f"{role} {len(rows):,}" for role, rows in lab.inputs.tokens.items()))
    for heading, stored in (("from the store", True), ("to read" if job.audit else "to compute", False)):
        if labels := [label for label, step in steps.items() if lab.store.has(step) == stored]:
            terminal.say(f"  {heading}: {', '.join(labels)}")


def _provenance(lab: Lab) -> dict[str, Any]:
    inputs = lab.inputs
    return {
        "versions": {"python": platform.python_version()} | {package: version(package) for package in _VERSIONS},
        "device": lab.device.type,
        "precision": lab.materials.precision,
        "code": lab.materials.code,
        "base": inputs.base.digest,
        "published": [part and part.weights_digest for part in (inputs.encoder, inputs.base)],
        "architecture": None if lab.job.model.pretrained else lab.keep_architecture(),
        "classes": inputs.classes,
        "requested": digest(lab.materials.requested),
        "data": {
            role: {"documents": len(inputs.documents[role]), "rows": len(rows), "digest": rows.digest}
            for role, rows in inputs.tokens.items()
        },
    }
