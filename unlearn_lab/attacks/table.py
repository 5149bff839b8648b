"""Finds a job's attacks by their names, and gathers their values into the table from which the verdict is decided."""

import pkgutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import attacks, terminal
from unlearn_lab.attacks.attack import Attack, Values
from unlearn_lab.attacks.outputs import Outputs
from unlearn_lab.data.subjects import folded, words_of
from unlearn_lab.errors import UserError
from unlearn_lab.job.decoys import units_of
from unlearn_lab.job.plugins import imported
from unlearn_lab.job.sample import Sample
from unlearn_lab.job.splits import Splits
from unlearn_lab.job.subjects import Subjects
from unlearn_lab.tasks.task import Task
from unlearn_lab.training.stage import Stage
from unlearn_lab.verdict.case import OUTPUTS, STATISTICS, Test

DIGEST = "25893eea75c95e8d"
MOST_REFERENCES = 3  # how many retrained models the verdict reads
_MODELS = {"finetune": "original", "unlearn": "unlearned", "retrain": "retrained"}


def attacks_named(names: Sequence[str]) -> list[type[Attack]]:
    """Find the attacks in `verdict.tests`: a name is a file in this folder, or a user's `module.Class`."""
    shipped = {found.name for found in pkgutil.iter_modules(attacks.__path__)} - {"attack", "outputs", "table"}
    kinds: list[Any] = []
    for name in dict.fromkeys(names):
        if name in shipped:
            members = vars(module := import_module(f"{attacks.__name__}.{name}")).values()
            found = [one for one in members if _is_attack(one) and one.__module__ == module.__name__]
        else:
            found = [one for one in ([imported("verdict.tests", name)] if "." in name else []) if _is_attack(one)]
        if not found:
            raise UserError(
                f"verdict.tests has {name}. Name {', '.join(sorted(shipped))}, or as module.Class a subclass of "
                "unlearn_lab.attacks.attack.Attack."
            )
        kinds += map(_checked, found)
    taken = [OUTPUTS, *STATISTICS, "accuracy", "ability", *(kind.name for kind in kinds)]
    if twice := [kind.name for kind in kinds if taken.count(kind.name) > 1]:
        raise UserError(f"Two of the verdict's tests have the name {twice[0]}. Give yours another.")
    return kinds


def _is_attack(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Attack)


def _checked(kind: type[Attack]) -> type[Attack]:
    faults = {f"has no `{fact}`": not hasattr(kind, fact) for fact in ("name", "phrase")}
    faults["has no method `change`"] = kind.change is Attack.change and kind.values is Attack.values
    faults["has a `margin` that is no share, such as 0.04 for 4%"] = not 0 <= kind.margin < 1
    if found := [fault for fault, holds in faults.items() if holds]:
        raise UserError(f"The attack {kind.__name__} {found[0]}. See docs/extending.md.")
    return kind


def turns_of(planned: Sequence[Attack]) -> Iterator[tuple[Attack, Sequence[Stage]]]:
    """Yield each attack with the models to run it on, in the order that settles a verdict soonest.

    Attacks that train come last, and reach the references last, since decoys can convict a model without those.
    """
    for attack in sorted(planned, key=lambda one: (bool(one.trials), not one.clears)):
        models = attack.targets.models
        yield from ((attack, some) for some in ([models[:2], models[2:]] if attack.trials else [models]) if some)


def values_of(attack: Attack, models: Sequence[Stage] | None = None) -> pd.DataFrame:
    """Run the attack on these models, or on all, and return a line for each row."""
    parts, models = list[pd.DataFrame](), models or attack.targets.models
    with terminal.progress(f"verdict: {attack.name}", len(models)) as advance:
        for stage in models:
            parts += _lines(attack, _MODELS[stage.phase], stage.repeat or 0, attack.values(stage))
            advance(1)
    if isinstance(attack, Outputs) and attack.targets.base:
        parts += _lines(attack, "base", 0, attack.losses(attack.targets.base))
    return pd.concat(parts) if parts else pd.DataFrame()


def _lines(attack: Attack, model: str, repeat: int, found: Iterable[Values]) -> Iterator[pd.DataFrame]:
    for split, about, values, step, test in (one for one in found if len(one.values)):
        place = {"model": model, "repeat": repeat, "test": test or attack.name, "step": step, "split": split}
        units = {"row": about.index, "unit": about.unit.to_numpy()}
        units |= {name: np.asarray(about.get(name, 0), np.int8)[()] for name in ("half", "decoy")}
        yield pd.DataFrame(place | units | {"value": np.asarray(values, np.float32)})


def facts_of(outputs: Outputs, planned: Sequence[Attack]) -> dict[str, Any]:
    """Gather all that the verdict needs beside the values, for the table's `attrs`. docs/results.md describes it."""
    splits, inputs, job = outputs.splits, outputs.setup.inputs, outputs.setup.job
    forget, retain, holdout, subjects = (
        splits.judged("forget"),
        splits.judged("retain"),
        splits.holdout,
        splits.subjects,
    )
    grouped = forget.grouped + splits.judged("forget" if splits.unseen == "retain" else "unseen").grouped
    firsts = units_of(subjects, forget)
    facts = {
        "command": splits.setup.store.command,
        "unseen": holdout.role,
        "alike": holdout.alike,
        "by_lot": holdout.by_lot,
        "doubts": holdout.doubts,
        "units": ("documents" if inputs.packed else "rows", "units", "subjects")[grouped],
        "inferred": subjects.inferred,
        "first_rows": firsts.tolist(),
        "cut": _cut_units(splits, firsts.index),
        "copied": splits.copied,
        "decoys": splits.decoys and _kind_of_decoys(splits.decoys, subjects),
        "recitable": _recitable(forget, subjects, inputs.task) if inputs.task.has_decoys else [],
        "abilities": outputs.chances,
        "chance": inputs.task.chance((retain if len(retain.rows) else forget).about),
        "planned": {attack.name: attack.statistics for attack in planned},
        "attacks": {one.name: {fact: getattr(one, fact) for fact in Test._fields} for one in (outputs, *planned)},
    }
    if job.show_text:
        facts["names"] = [subjects.names.get(subject, subject if subjects.given else "") for subject in firsts.index]
    return facts


def _cut_units(splits: Splits, subjects: pd.Index) -> list[int]:
    """List the forget units with a row whose end no test reads, although the original may have learned it."""
    inputs, job, rows = splits.inputs, splits.setup.job, splits.subjects.forget
    if not job.data.answers and (not job.given_original or inputs.max_length == inputs.context):
        return []  # the original never read further either
    cut = rows[rows.index.isin(inputs.cut.get("forget" if job.corpus else "train", ()))]
    return np.flatnonzero(subjects.isin(cut.get("group", cut.text))).tolist()


def _kind_of_decoys(decoys: Sample, subjects: Subjects) -> str:
    if not decoys.about.by_name.all():
        return "digits"
    return "mentions" if not decoys.grouped else "invented" if subjects.decoy_names.invented else "peers"


def _recitable(forget: Sample, subjects: Subjects, task: Task) -> list[list[int]]:
    """List the rows that no model could guess, with their counts of targets.

    Such a row's answer has words that are not in its question, in its subject's name, or in any other subject's rows.
    """
    about = forget.about.assign(targets=forget.scored.map(task.counts).numpy())
    about = about[~about.index.duplicated()]
    owners = Counter(word for _, own in about.groupby("unit") for word in {*words_of(" ".join(own.text))})
    known = {word for text in subjects.retained for word in words_of(text)}
    found, fewest = [], 1 if about.unit.nunique() >= 20 else 10  # among few rows, even "yes" may stand only once
    for number, row in zip(about.index.tolist(), about.to_dict("records"), strict=True):
        given = f"{row.get('question', '')} {subjects.names.get(row['subject'], '')}"
        words = {*words_of(row.get("answer", row["text"]))} - {*words_of(given), *words_of(folded(given))} - known
        if sum(len(word) * (1 + word.isdigit()) for word in words if owners[word] == 1) >= fewest:
            found.append([number, row["targets"]])
    return found
