"""One job, top to bottom.

base ──> finetune ──> choose forget set ──> unlearn ──> relearn
  │                          │                 ^
  └──────────────────────────┴──> retrain      │
                             └──> a method's helper models
"""

import platform
import time
from importlib.metadata import version
from typing import Any

from unlearn_lab import seeds, terminal
from unlearn_lab.config import Job
from unlearn_lab.errors import UserError, first_line
from unlearn_lab.lab import Lab
from unlearn_lab.mirror import Mirror
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.phases.training import Finetune, FinetuneOnCorpus, Pretrain, Relearn, Retrain, RetrainOnCorpus
from unlearn_lab.recorder import Recorder
from unlearn_lab.results import JobFolder
from unlearn_lab.selection import selection_step
from unlearn_lab.stages import Stage, checkpoint_of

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


def beginning(lab: Lab) -> tuple[Stage | Checkpoint, Stage]:
    """The base, and the original that is fine-tuned from it. The lab then knows how its forget set is chosen."""
    job = lab.job
    base: Stage | Checkpoint = lab.inputs.base.start(job.seed)
    if not job.model.pretrained:
        base = Stage(lab, "pretrain", Pretrain, job.pretrain, base)
    original = Stage(lab, "finetune", FinetuneOnCorpus if job.corpus else Finetune, job.finetune, base)
    if not job.corpus:
        lab.selection = selection_step(lab, original)
    return base, original


def _pipeline(lab: Lab, record: Recorder) -> str:
    job, method, retrain = lab.job, lab.materials.method, RetrainOnCorpus if lab.job.corpus else Retrain

    base, original = beginning(lab)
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

    announce(lab, [base, original, *retrained, *helpers.values(), unlearned, *relearned])
    if lab.selection:
        record.forget_set()
    record.base(checkpoint_of(base))
    for stage in (original, *retrained):
        record.follow(stage)
    record.compare_with(original, retrained)
    for stage in (unlearned, *relearned):
        record.follow(stage)
        if stage.diverged:
            break
    record.signatures()
    return "diverged" if stage.diverged else "finished"


def _with_new_head(lab: Lab, base: Stage | Checkpoint, purpose: object) -> Stage | Checkpoint:
    return base if isinstance(base, Stage) else lab.inputs.base.start(seeds.derive(lab.job.seed, "head", purpose))


def run_job(job: Job, command: str, position: str = "") -> None:
    """Run the job into its folder. A failure is recorded there, and raised."""
    started = time.monotonic()
    lab = Lab(job, command)
    terminal.say(f"\nJob {position}".rstrip() + ": " + " ".join(f"{k}={v}" for k, v in job.identity.items()), "bold")
    folder, mirror = JobFolder(job, command), Mirror(job)
    status, error = "unfinished", None
    try:
        mirror.start()
        folder.save(provenance=_provenance(lab), wandb=mirror.description)
        status = _pipeline(lab, Recorder(lab, folder, mirror))
    except Exception as failure:
        status = "failed"
        error = str(failure) if isinstance(failure, UserError) else f"{type(failure).__name__}: {first_line(failure)}"
        raise
    finally:
        mirror.finish(status)
        folder.save(status=status, error=error, store=lab.store.used)
    computed, found = lab.store.tally("evaluation", "llc")
    terminal.say(f"  measurements: {computed} computed, {found} from the store; {time.monotonic() - started:.0f} s")


def announce(lab: Lab, stages: list[Stage | Checkpoint]) -> None:
    job = lab.job
    published = f"published weights of {job.model.name} (retraining is exact only if they never saw the forget rows)"
    terminal.say(f"  base: {published if job.model.pretrained else 'pretrained on the spot'}; on {lab.device}")
    terminal.say("  rows: " + ", ".join(f"{role} {len(rows):,}" for role, rows in lab.inputs.tokens.items()))
    steps = {stage.label: stage.step for stage in stages if isinstance(stage, Stage)}
    if lab.selection and (scoring := lab.selection.parents.get("scores")):
        steps[f"{scoring.kind.replace('_', ' ')} scores"] = scoring
    for heading, stored in (("from the store", True), ("to compute", False)):
        if labels := [label for label, step in steps.items() if lab.store.has(step) == stored]:
            terminal.say(f"  {heading}: {', '.join(labels)}")


def _provenance(lab: Lab) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version()} | {package: version(package) for package in _VERSIONS},
        "device": str(lab.device),
        "precision": lab.materials.precision,
        "base": lab.inputs.base.digest,
        "encoder": lab.inputs.encoder and lab.inputs.encoder.digest,
        "classes": lab.inputs.classes,
        "data": {
            role: {"documents": len(lab.inputs.documents[role]), "rows": len(rows), "digest": rows.digest}
            for role, rows in lab.inputs.tokens.items()
        },
    }
