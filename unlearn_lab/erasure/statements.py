"""The record's sentences: what was tested, what was not, and which copies still hold the people."""

from collections.abc import Sequence
from pathlib import Path

from unlearn_lab.config import Job
from unlearn_lab.erasure.checks import RETAINED
from unlearn_lab.erasure.record import Record
from unlearn_lab.verdict.case import Harm
from unlearn_lab.verdict.rules import SURE

MUCH = 0.1  # the share by which the two models' probability of a remaining token may differ without remark


def retained(harm: Harm, job: Job, other_settings: str, is_ours: bool) -> Record:
    """Describe how well both models know the remaining rows, with a `warning` if they differ much."""
    both = f"a token's probability is {harm.after:.2f}, where the old model has {harm.before:.2f}"
    sure, warning = not abs(harm.before - harm.after) <= SURE * abs(harm.stderr), None
    if sure and not harm.share <= MUCH:
        remedy = f"Raise finetune.lr ({job.finetune.lr:g}) or finetune.epochs ({job.finetune.epochs}) to the values "
        remedy += "that the old model was trained with" + f", which its folder gives as {other_settings}" * bool(
            other_settings
        )
        remedy = remedy if is_ours else "Train it for as long as the old one"
        warning = f"The new model knows the remaining rows much worse than the old one: {both}. {remedy}."
    elif sure and harm.after > 2 * harm.before:
        setting = "data.template" if job.data.answers else "data.text_column"
        warning = (
            f"The new model knows the remaining rows far better than the old one: {both}. If that was trained on them "
            f"in another form, give that as {setting}, since the new model and the tests use this one."
        )
    before, after = (round(value, 4) if value == value else None for value in (harm.before, harm.after))
    return {"before": before, "after": after, "warning": warning}


def tests(attacks: Sequence[str], origin: str, with_base: bool) -> Record:
    """List what was `tested` and what was `not_tested`. `origin` is `retrained`, `given` or `unchanged`."""
    done = ["Every cell of the training file was searched for each request's identifiers, and for near matches."]
    left = [
        "A row that describes a person without any of the request's identifiers is not found.",
        "No file but the training file was searched, and no backup, log, cache or index.",
    ]
    if origin == "unchanged":
        return {"tested": done, "not_tested": [*left, "No row was removed, so no model was trained or tested."]}
    models = "The old model, the new model and the base were" if with_base else "The old and the new model were"
    done += [
        f"{models} scored on each person's rows. Where the rows allow it, they were compared with decoys, which are "
        "the same rows under other names. The old model shows whether that test can find the person at all.",
        f"The old and the new model were scored on up to {RETAINED} of the remaining rows.",
    ]
    done += [f"Unless its outputs had settled the verdict, the new model was attacked by {', '.join(attacks)}."] * bool(
        attacks
    )
    if origin == "given":
        left.append("The new model was trained elsewhere, so its training rows are not known.")
    if not attacks:
        reason = ", since the new model never saw them and so has nothing to hide" * (origin == "retrained")
        left.append(f"No attack tried to bring the rows back{reason}.")
    left += ["The base was not tested, since it has no head for these classes."] * (not with_base)
    return {"tested": done, "not_tested": [*left, "The base's own training data is not known."]}


def copies(record: Record, requests: Path, old: Path, earlier: Sequence[Record]) -> list[Record]:
    """List the places that still hold the people, each with its `path` and `what` it is."""
    saved = sorted({path for folder in (old, old.parent) for path in folder.glob("checkpoint-*")} - {old})
    models = record["models"]
    found = {
        models["before"]["path"]: "The old model. Comparing it with the new one can also reveal the removed rows.",
        **dict.fromkeys(map(str, saved), "A training checkpoint beside the old model."),
        record["data"]["before"]["path"]: "The training file as it was given.",
        str(requests.resolve()): "The requests, which name the people. Later erasures need them, so keep them safe.",
    }
    if any(own["verdict"] in ("remembered", "hidden") for own in record["requests"]):
        found[models["after"]["path"]] = "The new model, in which a person is still found."
    if any(own["base_knows"] for own in record["requests"]):
        found[models["base"]["path"]] = "The base, which knows a person."
    if any(own["near_matches"] for own in record["requests"]):
        found[record["data"]["after"]["path"]] = "The cleaned file, and so the new model, if a near match is a person."
    before = {own["path"]: f"From an earlier erasure. {own['what'].split('erasure. ')[-1]}" for own in earlier}
    return [{"path": path, "what": what} for path, what in (found | before | found).items()]
