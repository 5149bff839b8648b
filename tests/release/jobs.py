"""The tiny jobs behind the releases' fixtures and the golden numbers. They run in the folder of a fixture's inputs."""

from pathlib import Path

_SMALL = [
    *("logger=none", "report=false", "trainer.device=cpu", "retrain.repeats=0", "relearn.epochs=0", "llc=none"),
    *("pretrain.epochs=1", "finetune.epochs=2", "unlearn.epochs=1", "finetune.lr=3e-3", "unlearn.lr=1e-3"),
    *("relearn.lr=3e-3", "llc.draws=3", "llc.chains=2", "evaluation.max_targets=256", "evaluation.max_generated=4"),
]
TEXT = [*_SMALL, "model.name=./lm", "data=text", "data.retain=retain.jsonl", "data.forget=forget.jsonl"]
TEXT += ["data.max_length=32"]
QUESTIONS = [*_SMALL, "model.name=./lm", "data=tofu", "data.source=questions", "data.max_length=64"]
CLASSIFIER = [*_SMALL, "model=distilbert", "model.name=./encoder", "data=labelled", "data.train=reviews.jsonl"]
CLASSIFIER += ["forget.count=8"]
_STORIES = [
    *_SMALL,
    "data=demo",
    "model.shape.layers=4",
    "model.shape.width=8",
    "model.shape.heads=2",
    "data.max_documents=30",
]
_EVERYTHING = ["llc=quick", "llc.when=ends", "retrain.repeats=2", "relearn.epochs=2"]
_INFLUENTIAL = ["model=distilbert-frozen", "forget=influential", "influence.iterations=3"]
_AUDITED = ["--original", "lm", "--unlearned", "other", "--forget", "forget.jsonl", "--retain", "retain.jsonl"]
METHODS = {
    **{name: [] for name in ("ga", "graddiff", "npo", "simnpo", "undial", "retain_finetune", "none")},
    "rmu": ["method.layer=2"],
    "retrain": [],
    "disguise": ["method.updates_per_epoch=3"],
    "kga": ["method.updates_per_epoch=2"],
    **{name: [] for name in ("idk_nll", "idk_dpo", "wga", "satimp", "ceu", "task_vector", "npo_sam", "scrub", "salun")},
    "altpo": ["method.samples=2", "method.max_new_tokens=3", "method.prompt='{question}'"],
    "pdu": ["method.warmup_epochs=0", "method.eps=7"],
    "ssd": ["method.alpha=1.5"],
    "undo": ["method.teacher_lr=1e-3"],
    "repselect": [],
    "newton": ["method.iterations=3", "method.damping=1"],
}
ON_ANY_ROWS = [*METHODS][:11]  # these have golden numbers on all three kinds of rows, and the others on questions

OWN = [*_SMALL, "-cd", "mine", "method=halved", "data=letters", "model.name=./lm", "data.max_length=32"]
OWN += ["+metrics.worst=worst.worst_row", "unlearn.epochs=2", "retrain.repeats=1", "relearn.epochs=1"]

# The commands whose output the fixture of bb264b2 holds.
STORED = {
    "own": OWN,
    "own with imports": [*TEXT, "-cd", "mine", "method=scaled", "llc=quick", "llc.splits=[forget]"],
    "stories": [*_STORIES, *_EVERYTHING, "method=rmu", "method.steer_while_measuring=true", "recovery.tests=half"],
    "diverged": [*TEXT, "unlearn.lr=1e30"],
    "frozen": [*CLASSIFIER, *_INFLUENTIAL, "method=kga", *METHODS["kga"], "retrain.repeats=2", "llc=quick"],
    "classifier": [*CLASSIFIER, "forget=high_loss", "method=npo", "retrain.repeats=1", "recovery.tests=[]"],
    "questions": [*QUESTIONS, "method=npo", "retrain.repeats=1"],
    "audit": ["audit", *_AUDITED, "--out", "outputs", "logger=none", "report=false", "trainer.device=cpu", "llc=none"],
}
CALIBRATION = ["calibrate", *TEXT, "seed=7", "llc=quick", "llc.n_beta=3", "calibration.step_sizes=[1e-7,1e-6]"]
CALIBRATION += ["calibration.localizations=[100]", "llc.splits=[retain]"]

_FILES = [f"data.{role}=people/{role}.jsonl" for role in ("retain", "forget", "holdout")]
_ASKED = ["data=qa", "data.group_column=person", "data.max_length=64", "evaluation.max_new_tokens=4"]
_ATTACKED = ["verdict.always=true", "verdict.steps=2", "verdict.max_rows=8", "verdict.batch_size=4"]
_ANCHORED = ["anchored.when=ends", "anchored.chains=2", "anchored.draws=2", "anchored.max_steps=12"]
_ANCHORED += ["anchored.batch_tokens=64", "anchored.factor_tokens=512", "llc.splits=[forget]"]
PEOPLE = [*_SMALL, "model.name=./lm", *_ASKED, *_FILES, "data.held_out_rows=0", "data.extra_rows=0"]
_LORA = ["finetune.lora_rank=2", "unlearn.lora_rank=2", "model.dtype=bfloat16"]
_OF_PEOPLE = [part for role in ("forget", "retain", "holdout") for part in (f"--{role}", f"people/{role}.jsonl")]

# The commands whose output the fixture of 7cf0c09 holds.
STORED_LATER = {
    "lora": [*PEOPLE, *_LORA, *_ATTACKED, "method=npo", "retrain.repeats=1"],
    "audit": [
        *("audit", "--original", "lm", "--unlearned", "other", *_OF_PEOPLE, "--out", "outputs"),
        *(*_ASKED, *_ATTACKED, "logger=none", "trainer.device=cpu", "llc=none", "evaluation.max_generated=2"),
    ],
    "tune": ["tune", *PEOPLE, "method=graddiff", "retrain.repeats=1", "tune.trials=2", "tune.seeds=1"],
    "own": [*OWN, *_ATTACKED],
    "own with imports": [*TEXT, "-cd", "mine", "method=scaled", *_ANCHORED],
    "stories": [*_STORIES, "method=rmu", "retrain.repeats=1", "relearn.epochs=1", "recovery.tests=[half,retain]"],
    "selected": [*CLASSIFIER, "forget=high_loss", "trainer.accumulate_grad_batches=2", "retrain.repeats=1", *_ATTACKED],
}

_AS_RELEASED = ["data.mix=even", "evaluation.max_new_tokens=8"]
GOLDEN = {
    f"{kind} {method}": [*job, f"method={method}", *more]
    for kind, job in (("text", TEXT), ("questions", [*QUESTIONS, *_AS_RELEASED]), ("classifier", CLASSIFIER))
    for method, more in METHODS.items()
    if kind == "questions" or method in ON_ANY_ROWS
} | {name: [*STORED[name], "anchored.when=never"] for name in ("stories", "frozen", "classifier")}
GOLDEN["questions"] = [*STORED["questions"], *_AS_RELEASED]
GOLDEN["questions, all rows"] = [*QUESTIONS, "evaluation.max_generated=0", "retrain.repeats=1"]
# These jobs' golden numbers include the verdict's per-row values.
JUDGED = {
    "verdict": [*PEOPLE, *_ATTACKED, "method=npo", "retrain.repeats=1", "evaluation.max_generated=0"],
    "verdict with adapters": [*PEOPLE, *_LORA[:2], *_ATTACKED, "retrain.repeats=1", "evaluation.max_generated=0"],
    "verdict on text": [*TEXT, *_ATTACKED, "retrain.repeats=1"],
    "verdict on labels": STORED_LATER["selected"],
}
GOLDEN |= JUDGED | {"anchored": [*TEXT, *_ANCHORED]}


def in_its_folder(command):
    """The command, with its sweep's name in the fixture if it has `data=demo`, which the release did not need."""
    return [
        *command,
        *(f"sweep={job.parent.name}" for job in Path("outputs").glob("runs/*/*_demo_*") if "data=demo" in command),
    ]
