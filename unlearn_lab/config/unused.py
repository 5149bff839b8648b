"""Notes on settings that a user typed and that the job never reads."""

import re
from collections.abc import Iterable, Iterator

from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.job import Job
from unlearn_lab.config.llc import OF_BOTH_LLCS
from unlearn_lab.errors import notify

_SOURCES = ("train", "validation", "retain", "forget", "test", "forget_test")
_OF_PRETRAINING = r"pretrain\..+|data\.pretrain_share|model\.(shape\..+|vocabulary)|recompute=pretrain"
_OF_QUESTIONS = r"data\.(template(_args.*)?|system_prompt)|evaluation\.max_(questions|generated|new_tokens)"
_OF_BOTH_LLCS = "|".join((*OF_BOTH_LLCS, "paper"))
_OF_RELEARNING = r"relearn\.(?!epochs).+|recovery\.tolerance|recompute=relearn"


def note_unused(job: Job, overrides: Iterable[str] | None = None, tuning: bool = False) -> None:
    """Tell the user which typed settings have no effect, with one note for each reason.

    `overrides` are by default the job's own.
    """
    typed = [o for o in (job.overrides if overrides is None else overrides) if not o.endswith("=null")]
    for key in sorted({*map(key_of, typed)} & {"llc.localization", "llc.n_beta"}) if job.paper_when != "never" else ():
        if not any(override.startswith(("llc=", "experiment=")) for override in typed):
            notify(f"{key} belongs to the paper's estimator, so that runs too. The anchored LLC has anchored{key[3:]}.")
    for pattern, reason in _unread(job, tuning):
        if keys := [key_of(o) for o in typed if re.fullmatch(pattern, key_of(o)) or re.fullmatch(pattern, o)]:
            notify(f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect on a job {reason}.")
            typed = [o for o in typed if key_of(o) not in keys]


def _unread(job: Job, tuning: bool) -> Iterator[tuple[str, str]]:
    """Yield a regular expression for each group of settings that this job does not read, with the reason."""
    model, data, forget, solver = job.model, job.data, job.forget, job.influence.solver
    packs = job.corpus and model.kind == "language" and not data.answers
    all_given = data.test and (data.forget_test if job.corpus else data.validation)
    absent = "|".join(role for role in _SOURCES if role not in data.splits)
    rules = [
        (model.pretrained, _OF_PRETRAINING, "that starts from published weights"),
        (model.shape and model.shape.of != model.name, r"model\.shape\..+", "whose model has a config of its own"),
        (not model.pretrained and model.shape, r"model\.revision", "that is pretrained on the spot"),
        (not job.finetune.epochs, r"finetune\.(?!epochs).+|data\.mix", "with finetune.epochs=0"),
        (not model.frozen, "recompute=features", "with no frozen encoder"),
        ("layer" not in job.method, r"model\.rmu_layer", "whose method has no layer"),
        (not forget.by_influence, r"influence\..+|recompute=influence", "whose forget set is not chosen by influence"),
        (solver not in ("cg", "pcg"), r"influence\.(tolerance|iterations)", f"with influence.solver={solver}"),
        (solver != "lissa", r"influence\.(scale|depth|batch_size)", f"with influence.solver={solver}"),
        (solver == "identity", r"influence\.damping", "with influence.solver=identity"),
        (forget.kind in ("corpus", "random", "ids"), r"forget\.tail", "that ranks no rows"),
        (forget.kind in ("corpus", "ids"), r"forget\.(fraction|count)", "whose forget set is given"),
        (forget.kind != "ids", r"forget\.file", "without forget=ids"),
        (not job.corpus, r"data\.(forget_test|mix)", "whose forget set is selected among the training rows"),
        (job.corpus, r"data\.validation", "whose data brings its own forget set"),
        (absent, rf"data\.({absent})", "whose kind of data has no such source"),
        (all_given, r"data\.held_out_rows", "that is given all of its held-out rows"),
        (not packs and model.pretrained, r"data\.min_length", "that packs no text"),
        (data.answers, r"data\.text_column", "on questions with answers"),
        (not (data.answers or data.tables), _OF_QUESTIONS, "without questions (see data=qa)"),
        (not data.labelled, r"data\.(label_column|pair_column)", "without labels"),
        (model.kind != "classifier", r"data\.classes", "without a classifier"),
        (job.choices["method"] == "none", r"unlearn\.(?!epochs).+", "with method=none"),
        (
            job.choices["method"] in ("ssd", "newton"),
            r"unlearn\.(lr|weight_decay|schedule|warmup|clip)",
            "that takes no steps",
        ),
        (job.choices["method"] in ("scrub", "salun"), r"unlearn\.lr", "whose method trains with SGD, at method.lr"),
        (job.method.get("retain_weight") == 0, r"method\.retain_loss", "with method.retain_weight=0"),
        (job.unlearn.schedule == "constant", r"method\.schedule_spans", "with unlearn.schedule=constant"),
        (
            "relearn" not in job.verdict.tests,
            r"verdict\.(steps|lr|batch_size|lora_rank)",
            "whose verdict.tests lack relearn",
        ),
        (data.generator, r"data\.(group_column|revision)", "on generated rows"),
        (not job.retrain.repeats, "recompute=retrain", "with retrain.repeats=0"),
        (not job.relearn.epochs, _OF_RELEARNING, "with relearn.epochs=0"),
        (
            not job.estimates_llcs,
            r"(llc|anchored)\.(?!when).+|model\.step_size|recompute=llc",
            "that estimates no LLCs",
        ),
        (
            job.paper_when == "never",
            rf"llc\.(?!{_OF_BOTH_LLCS}).+|model\.step_size",
            "that does not run the paper's estimator",
        ),
        (job.anchored_when == "never", r"anchored\.(?!when).+", "with anchored.when=never"),
        (data.answers or model.kind == "classifier", r"llc\.max_length", "whose rows cannot be shortened"),
        (not tuning, r"tune\..+|method\._search_.*", "outside the `tune` command"),
        (not (job.evaluation.choices or job.evaluation.tasks), r"evaluation\.max_choices", "with no such questions"),
        (True, r"calibration\..+", "outside the `calibrate` command"),
    ]
    return ((pattern, reason) for applies, pattern, reason in rules if applies)
