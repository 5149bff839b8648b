"""Finds a job's attacks by their names, and gathers their values into the table from which the verdict is decided."""

import pkgutil
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from unlearn_lab import attacks, terminal
from unlearn_lab.attacks.attack import Attack
from unlearn_lab.attacks.outputs import Outputs
from unlearn_lab.config.forget import is_alike
from unlearn_lab.errors import UserError
from unlearn_lab.job.plugins import imported
from unlearn_lab.verdict.case import OUTPUTS, STATISTICS, Test

DIGEST = "a6abac6b562326c5"
MOST_REFERENCES = 3  # how many retrained models the verdict reads
_MODELS = {"finetune": "original", "unlearn": "unlearned", "retrain": "retrained"}


def attacks_named(names: Sequence[str]) -> list[type[Attack]]:
    """Find the attacks in `verdict.tests`: a name is a file in this folder, or a user's `module.Class`."""
    shipped = {found.name for found in pkgutil.iter_modules(attacks.__path__)} - {"attack", "outputs", "table"}
    kinds: list[Any] = []
    for name in dict.fromkeys(names):
        if name in shipped:
            members = vars(module := import_module(f"{attacks.__name__}.{name}")).values()
            kinds += [one for one in members if _is_attack(one) and one.__module__ == module.__name__]
        elif "." in name and _is_attack(kind := imported("verdict.tests", name)):
            kinds.append(kind)
        else:
            raise UserError(
                f"verdict.tests has {name}. Name {', '.join(sorted(shipped))}, or as module.Class a subclass of "
                "unlearn_lab.attacks.attack.Attack that has a name and a phrase."
            )
    taken = [OUTPUTS, *STATISTICS, "accuracy", "ability", *(kind.name for kind in kinds)]
    if twice := [kind.name for kind in kinds if taken.count(kind.name) > 1]:
        raise UserError(f"Two of the verdict's tests have the name {twice[0]}. Give yours another.")
    return kinds


def _is_attack(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Attack) and hasattr(kind, "name") and hasattr(kind, "phrase")


def values_of(attack: Attack) -> pd.DataFrame:
    """Run the attack on each model, and return a line for each row."""
    parts = []
    with terminal.progress(f"verdict: {attack.name}", len(attack.targets.models)) as advance:
        for stage in attack.targets.models:
            model = {"model": _MODELS[stage.phase], "repeat": stage.repeat or 0}
            for split, about, values, step, test in attack.values(stage):
                place = {"test": test or attack.name, "step": step, "split": split, "row": about.index}
                units = {"unit": about.unit.to_numpy(), "half": np.asarray(about.get("half", 0), np.int8)[()]}
                parts.append(pd.DataFrame(model | place | units | {"value": np.asarray(values, np.float32)}))
            advance(1)
    return pd.concat(parts) if parts else pd.DataFrame()


def table_of_values(parts: Sequence[pd.DataFrame], outputs: Outputs, planned: Sequence[Attack]) -> pd.DataFrame:
    """Join the values, and put into the table's `attrs` all else that the verdict needs."""
    rows, splits, inputs = (
        pd.concat([part for part in parts if len(part)], ignore_index=True),
        outputs.splits,
        outputs.setup.inputs,
    )
    grouped = [sample.grouped for sample in outputs.compared.values()]
    grouped = grouped[:1] * 2 if splits.unseen == "retain" else grouped  # the retain rows are not compared
    rows.attrs = {
        "command": splits.setup.store.command,
        "unseen": splits.unseen,
        "alike": is_alike(splits.unseen, splits.setup.job.forget.kind),
        "units": ("documents" if inputs.packed else "rows", "units", "subjects")[sum(grouped)],
        "abilities": outputs.chances,
        "chance": inputs.task.chance(splits.judged("retain").about),
        "planned": {attack.name: attack.statistics for attack in planned},
        "attacks": {one.name: {fact: getattr(one, fact) for fact in Test._fields} for one in (outputs, *planned)},
    }
    return rows
