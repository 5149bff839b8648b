"""Plan and run the stages of one job. No other module trains a stage.

base ──> finetune ──> choose forget set ──> unlearn ──> relearn
  │                          │                 ^   └──> attacks ──> verdict
  └──────────────────────────┴──> retrain      │
                             └──> a method's helper models
"""

import time
import traceback
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pandas as pd

from unlearn_lab import seeds, terminal
from unlearn_lab.attacks.attack import Attack, Targets
from unlearn_lab.attacks.outputs import Outputs
from unlearn_lab.attacks.table import MOST_REFERENCES, attacks_named, facts_of, turns_of, values_of
from unlearn_lab.callbacks.epochs import EpochEnd
from unlearn_lab.config import Job
from unlearn_lab.errors import cause_of, is_full_disk, is_out_of_memory, notify
from unlearn_lab.job.devices import described
from unlearn_lab.job.prepare import prepare
from unlearn_lab.job.provenance import provenance
from unlearn_lab.job.selection import selection_step
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
from unlearn_lab.measure.examples import examples
from unlearn_lab.measure.recorder import Recorder
from unlearn_lab.measure.search_score import losses_beside, trial_of
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.phases import training as phases
from unlearn_lab.results.folder import JobFolder
from unlearn_lab.results.record import Outcome
from unlearn_lab.results.rows import FILE as ROWS_FILE
from unlearn_lab.store.entries import Busy, Step
from unlearn_lab.store.files import digest
from unlearn_lab.store.sweep_marks import note_uses
from unlearn_lab.tracking.run import WandbRun
from unlearn_lab.training.given import given
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.training.train import train
from unlearn_lab.training.trial import Trial
from unlearn_lab.verdict.distance import Models
from unlearn_lab.verdict.rules import Decision, decide
from unlearn_lab.verdict.sentences import verdict_for
from unlearn_lab.verdict.tables import case_of


@dataclass(frozen=True)
class Plan:
    """A job's rows and stages. `base` is None in an audit, and in a job that is given its original."""

    splits: Splits
    base: Stage | Checkpoint | None
    original: Stage
    retrained: Sequence[Stage]
    unlearned: Stage
    relearned: Sequence[Stage] = ()
    recoveries: Sequence[Stage] = ()
    attacks: Sequence[type[Attack]] = ()

    @property
    def stages(self) -> list[Stage]:
        """List all stages, each after the stages that it starts from."""
        stages = [self.base, self.original, *self.retrained, *self.unlearned.helpers.values(), self.unlearned]
        return [stage for stage in (*stages, *self.relearned, *self.recoveries) if isinstance(stage, Stage)]

    @property
    def scoring(self) -> Step | None:
        """Return the step that scores the training rows with the original, if the scores choose the forget set."""
        return self.splits.selection.parents.get("scores") if self.splits.selection else None

    @property
    def steps(self) -> dict[str, Step]:
        """Return the slow steps by label: each stage's training, and the scoring if there is one."""
        scoring = {f"{self.scoring.kind.replace('_', ' ')} scores": self.scoring} if self.scoring else {}
        return {stage.label: stage.step for stage in self.stages} | scoring


def plan(setup: Setup) -> Plan:
    """List the job's stages, without training any."""
    job, splits = setup.job, Splits(setup)
    attacks, (finetune, retrain) = attacks_named(job.verdict.tests), phases.MIXES[job.data.mix]

    base: Stage | Checkpoint = setup.inputs.base.start(job.seed)
    if not job.model.pretrained:
        base = Stage(splits, "pretrain", phases.Pretrain, job.pretrain, base)
    original = Stage(splits, "finetune", finetune, job.finetune, base)
    if job.given_original:
        original = given(splits, "finetune", job.model.name if job.audit else None)
    if not job.corpus:
        splits = Splits(setup, selection_step(splits, original.step, partial(checkpoint_of, original)))
    retrained = [
        given(splits, "retrain", location, repeat) for repeat, location in enumerate(job.given_retrained, start=1)
    ] or [
        Stage(splits, "retrain", retrain, job.finetune, _with_new_head(setup, base, repeat), repeat=repeat)
        for repeat in range(1, job.retrain.repeats + 1)
    ]
    helpers = {
        name: Stage(splits, "helper", module, job.finetune, _with_new_head(setup, base, name), name=name)
        for name, wanted in setup.method.helpers_for(setup.arguments).items()
        for module in [retrain if wanted is phases.AsRetrained else wanted]
    }
    unlearned = Stage(splits, "unlearn", setup.method, job.unlearn, original, setup.arguments, helpers)
    if job.audit:
        unlearned = given(splits, "unlearn", job.audit.unlearned)
    relearned = [Stage(splits, "relearn", phases.Relearn, job.relearn, unlearned)] if job.relearn.epochs else []
    # Each test also runs on the first retrained model, as a control: it shows what the training alone teaches.
    recoveries = [
        Stage(
            splits, "relearn", phases.RECOVERIES[test], job.relearn, start, repeat=start.repeat, name=f"relearn_{test}"
        )
        for test in job.recovery.tests
        for start in (unlearned, *retrained[:1])
    ]
    start = None if job.given_original else base
    return Plan(splits, start, original, retrained, unlearned, relearned, recoveries, attacks)


def run_whole(plan: Plan, record: Recorder) -> str:
    """Train and measure every stage of the plan, and return the job's status. No measurement can cost the verdict.

    A large model is judged first, since measuring it may take so much memory that the system ends the job.
    """
    setup = plan.splits.setup
    judged = bool(setup.job.audit or setup.inputs.large)
    if setup.inputs.large and not setup.job.audit:
        _train_and_judge(plan, record.folder)
    try:
        _begin(plan, record)
        for stage in (plan.original, *plan.retrained):
            _run(stage, record, plan.stages[plan.stages.index(stage) + 1 : plan.stages.index(plan.unlearned) + 1])
        record.compare_with(plan.original, plan.retrained)
        for helper in plan.unlearned.helpers.values():
            train(helper)
        _run(plan.unlearned, record)
    except Exception as error:
        if record.failed and not judged and not is_full_disk(error):
            terminal.say(f"  A measurement failed: {cause_of(error)}\n  The job goes on until its verdict.", "yellow")
            traceback.clear_frames(error.__traceback__)  # they hold that measurement's memory
            _train_and_judge(plan, record.folder)
        raise
    if not judged:
        _judge(plan, record.folder)
    for stage in () if plan.unlearned.diverged else plan.relearned:
        _run(stage, record)
    for test in () if plan.unlearned.diverged else plan.recoveries:
        record.recovery_epoch(test, EpochEnd(0, checkpoint_of(test.start), {}, last=False))
        train(test, partial(record.recovery_epoch, test))
        record.stage_end(test)
    record.conclude()
    return "diverged" if plan.unlearned.diverged or any(stage.diverged for stage in plan.relearned) else "finished"


def _train_and_judge(plan: Plan, folder: JobFolder) -> None:
    train_unmeasured(plan, with_original=True)
    train_all(*plan.retrained, *plan.unlearned.helpers.values(), plan.unlearned)
    _judge(plan, folder)


def train_all(*stages: Stage) -> None:
    """Train the stages in turn, without measuring any."""
    for stage in stages:
        train(stage)


def _judge(plan: Plan, folder: JobFolder) -> None:
    """Reach the verdict, and save and print it."""
    job, targets = folder.job, Targets(plan.unlearned, plan.original, plan.retrained[:MOST_REFERENCES], plan.base)
    if plan.unlearned.diverged:
        (folder.path / ROWS_FILE).unlink(missing_ok=True)
        return
    rows, decision, trials = tested(Outputs(targets), plan.attacks)
    folder.save_rows(rows)
    verdict = verdict_for(decision)
    terminal.say(f"  verdict: {verdict.word}. {verdict.because}\n  {verdict.who}")
    if job.show_text:
        rows.attrs["examples"] = examples(plan.original, plan.unlearned, trials)
        folder.save_rows(rows)


def tested(outputs: Outputs, kinds: Sequence[type[Attack]]) -> tuple[pd.DataFrame, Decision, list[Trial]]:
    """Measure the outputs, and run the attacks until the verdict is settled. Return the per-row values too."""
    job, attacks = outputs.setup.job, [kind(outputs.targets) for kind in kinds]
    planned, parts, trials = [one for one in attacks if not one.obstacle()], [values_of(outputs)], list[Trial]()
    facts = facts_of(outputs, planned)

    def decided() -> tuple[pd.DataFrame, Decision]:
        rows = pd.concat([part for part in parts if len(part)], ignore_index=True)
        rows.attrs = facts
        return rows, decide(case_of(rows, job.verdict.level, job.verdict.damage))

    rows, decision = decided()
    if not (planned and decision.case.findings) or (decision.settled and not job.verdict.always):
        return rows, decision, trials
    names = (one.name + (f" (left out: it needs {need})" if (need := one.obstacle()) else "") for one in attacks)
    terminal.say(f"  attacks: {', '.join(names)}")
    failed = set()
    for attack, models in turns_of(planned):
        if attack in failed or (values := _attacked(attack, models)) is None:
            failed.add(attack)
            parts = [part for part in parts if not (len(part) and (part.test == attack.name).all())]
            continue
        trials += attack.trials_for(models)
        parts.append(values)
        if not job.verdict.always and decided()[1].settled:
            break
    return *decided(), trials


def _attacked(attack: Attack, models: Sequence[Stage]) -> pd.DataFrame | None:
    """Train what the attack needs and return its values, or None if even its smallest batches do not fit in memory."""
    try:
        trials = attack.trials_for(models)
        with terminal.progress(f"verdict: {attack.name}", len(trials)) as advance:
            for number, trial in enumerate(trials):
                if not trial.setup.store.has(trial.step):
                    terminal.log(f"    {trial.label} (run {attack.trials.index(trial) + 1} of {len(attack.trials)})")
                _without_waiting(partial(_train_trial, trial), (partial(_train_trial, t) for t in trials[number + 1 :]))
                advance(1)
        return values_of(attack, models)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    remedy = " Set verdict.lora_rank=8." * bool(attack.trials)
    notify(f"The attack {attack.name} ran out of memory, so the model cannot be cleared.{remedy}")
    return None


def _without_waiting(training: Callable[..., None], others: Iterable[Callable[..., None]]) -> None:
    """Do the training. For as long as another job is at it, do the `others`, which this job needs later."""
    for other in others:
        with suppress(Busy):
            return training(wait=False)
        with suppress(Busy):
            other(wait=False)
    return training()


def _train_trial(trial: Trial, wait: bool = True) -> None:
    train(trial, trial.score, wait)
    trial.setup.store.get(trial.step).discard_weights()


def run_trial(plan: Plan) -> Models | None:
    """Run one trial of `tune`, and return its losses with the other models', or None if it diverged."""
    train_unmeasured(plan, with_original=True)
    train_all(*plan.retrained, *plan.unlearned.helpers.values())
    _train_trial(trial := trial_of(plan.unlearned))
    return losses_beside(trial, plan.original, plan.retrained[:MOST_REFERENCES])


def run_shared(labels: Collection[str], plan: Plan, record: Recorder) -> str:
    """Compute only the steps with these labels, and measure any original or retrained model among them."""
    if measured := [stage for stage in (plan.original, *plan.retrained) if stage.label in labels]:
        _begin(plan, record)
        for stage in dict.fromkeys([plan.original, *measured]):
            _run(stage, record)
    for stage in (stage for stage in plan.stages if stage.label in labels):
        if stage.phase != "relearn" or not plan.unlearned.diverged:
            train(stage)
    if plan.scoring and plan.scoring in map(plan.steps.get, labels):
        plan.splits.setup.store.get(plan.scoring)
    return "unfinished"


def train_unmeasured(plan: Plan, with_original: bool) -> None:
    """Train the base if it is a stage, and the original if `with_original`, without measuring either."""
    if isinstance(plan.base, Stage):
        train(plan.base)
    if with_original:
        train(plan.original)


def _begin(plan: Plan, record: Recorder) -> None:
    # A forget set that is chosen by scores needs the original first. Its epochs are then measured from the store.
    train_unmeasured(plan, with_original=plan.scoring is not None)
    if plan.splits.selection:
        record.forget_set()
    if plan.base:
        record.base(checkpoint_of(plan.base))


def _run(stage: Stage, record: Recorder, later: Sequence[Stage] = ()) -> None:
    ready = (one for one in later if all(map(stage.setup.store.has, one.step.parents.values())))
    _without_waiting(partial(train, stage, partial(record.epoch, stage)), (partial(train, one) for one in ready))
    record.stage_end(stage)


def _with_new_head(setup: Setup, base: Stage | Checkpoint, purpose: object) -> Stage | Checkpoint:
    return base if isinstance(base, Stage) else setup.inputs.base.start(seeds.derive(setup.job.seed, "head", purpose))


def run_job(
    job: Job, command: str, position: str = "", planned: Plan | None = None, shared: Collection[str] = ()
) -> Outcome:
    """Run the job, or only the `shared` steps with these labels, and write its results to its folder."""
    *_, outcome = job_in_parts(job, command, position, planned, shared)
    return outcome


def job_in_parts(
    job: Job, command: str, position: str = "", planned: Plan | None = None, shared: Collection[str] = ()
) -> Generator[Outcome, None, None]:
    """Run the job, and yield its outcome. An audit also pauses before that, once its verdict is saved.

    The job is prepared here unless it is `planned`. A failure is recorded in the folder, and then raised.
    """
    started = time.monotonic()
    named = job.identity | ({} if job.unlearn.seed is None else {"unlearn.seed": job.unlearn.seed})
    terminal.say(f"\nJob {position}".rstrip() + ": " + " ".join(f"{k}={v}" for k, v in named.items()), "bold")
    with JobFolder.open(job, command) as folder:
        wandb, status, error = WandbRun(job), "unfinished", None
        try:
            planned = planned or plan(prepare(job, command))
            setup = planned.splits.setup
            folder.save(provenance=(origins := provenance(planned.splits)), store=setup.store.used)
            announce(planned, shared or planned.steps)
            if job.audit:
                _train_and_judge(planned, folder)
                yield Outcome(job.folder, status)
            if not shared:
                wandb.start(digest([origins, job.llc.paper, job.recompute and command]))
            folder.save(wandb=wandb.description)
            record = Recorder(planned.splits, folder, wandb)
            status = run_shared(shared, planned, record) if shared else run_whole(planned, record)
            note_uses(setup.store.root, job.folder.parent, setup.store.used)
        except SystemExit:
            wandb.abandon()
            raise
        except Exception as failure:
            status, error = "failed", cause_of(failure)
            raise
        finally:
            try:
                folder.save(status=status, error=error)
            finally:
                wandb.finish(status)
    computed, found = setup.store.tally("evaluation", "llc")
    terminal.say(f"  measurements: {computed} computed, {found} from the store; {time.monotonic() - started:.0f} s")
    yield Outcome(job.folder, status, None, (wandb.description or {}).get("where"))


def announce(plan: Plan, labels: Collection[str]) -> None:
    """Print what the job starts from, and which of the steps with these labels are already in the store."""
    setup, job = plan.splits.setup, plan.splits.setup.job
    published = f"published weights of {job.model.name} (retraining is exact only if they never saw the forget rows)"
    base = published if job.model.pretrained else "pretrained on the spot"
    base = base if plan.base else f"none; the original is {job.model.name}"
    terminal.say(f"  base: {base}; on {described(setup.devices)}")
    terminal.say("  rows: " + ", ".join(f"{role} {len(rows):,}" for role, rows in setup.inputs.tokens.items()))
    steps = {label: step for label, step in plan.steps.items() if label in labels}
    for heading, stored in (("from the store", True), ("to read" if job.audit else "to compute", False)):
        if found := [label for label, step in steps.items() if setup.store.has(step) == stored]:
            terminal.say(f"  {heading}: {', '.join(found)}")
