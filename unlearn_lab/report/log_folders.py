"""Finds OpenUnlearning's logs in a folder, and works out which are of originals and of retrained models."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unlearn_lab.errors import UserError, notify
from unlearn_lab.evaluation import logs
from unlearn_lab.results.load import walk
from unlearn_lab.results.record import RECORD

_FILE = re.compile(r"(?i)(TOFU|MUSE)_EVAL\.json(\.gz)?")
_INSIDE = re.compile(r"evals?(_\w+)?|checkpoint-\d+")  # the folders in which a model's own folder keeps its logs
_ENDINGS = {"original": r"(^|[_-])(full|target|original)$", "retrained": r"(^|[_-])(retain\d*|retrain(ed)?_?\d*)$"}


@dataclass(frozen=True, eq=False)
class Logged:
    """One model's log. `stem` is the name of the model's folder without the ending that gives its `role`."""

    name: str
    path: Path
    role: str
    stem: str
    log: logs.Log


@dataclass(frozen=True)
class Comparison:
    """The logs of one base model on one forget split. The `judged` ones include the original."""

    title: str
    is_tofu: bool
    original: Logged | None
    retrained: Sequence[Logged]
    judged: Sequence[Logged]


def logs_in(folder: Path) -> list[Path]:
    """List the logs at or below the folder, apart from those that our own jobs have written."""
    found = [*walk(folder)]
    jobs = {parent for parent, files in found if RECORD in files}
    return [
        parent / name
        for parent, files in found
        for name in sorted(files)
        if _FILE.fullmatch(name)
        and jobs.isdisjoint(parent.parents)
        and name.removesuffix(".gz") not in {*files} - {name}
    ]


def lookalikes_in(folder: Path) -> list[Path]:
    """List a file of each folder that has no log, but a summary or a renamed log."""
    others = ((parent, sorted(files)) for parent, files in walk(folder) if not any(map(_FILE.fullmatch, files)))
    found = ([parent / name for name in files if re.match(r"(?i)(TOFU|MUSE)_.*json", name)] for parent, files in others)
    return [files[0] for files in found if files]


def comparisons_in(folder: Path, originals: Sequence[Path] = (), retrained: Sequence[Path] = ()) -> list[Comparison]:
    """Group the folder's logs. `originals` and `retrained` are logs or their folders, to take in those roles."""
    roles: dict[Path, str] = {}
    for role, places in (("original", originals), ("retrained", retrained)):
        for place in places:
            if not (found := [place] if place.is_file() else logs_in(place)):
                raise UserError(f"--{role} {place} has no TOFU_EVAL.json and no MUSE_EVAL.json.")
            roles |= dict.fromkeys(map(Path.resolve, found), role)
    splits, faults = list[list[Logged]](), []
    for path in {path.resolve(): path for path in (*roles, *logs_in(folder))}.values():
        try:
            model = _logged(path, folder, roles)
        except UserError as error:
            faults.append(str(error))
            continue
        if model.role == "unfinished":
            notify(f"{model.name} is left out, since it is from the middle of a training. Name it to use it.")
            continue
        alike = next((split for split in splits if _same_split(split[0].log, model.log)), None)
        if alike is None:
            splits.append(alike := [])
        alike.append(model)
    if faults:
        raise UserError("\n".join([*faults, "Mend or remove each such log. It may be empty, or cut off."]))
    if not (groups := [one for split in splits for one in _by_base(split, bool(roles))]):
        raise UserError(f"{folder} has only the logs of retrained models, so there is nothing to judge.")
    return groups


def _logged(path: Path, folder: Path, roles: dict[Path, str]) -> Logged:
    owner = next(parent.name for parent in path.absolute().parents if not _INSIDE.fullmatch(parent.name))
    named = next((role for role, ending in _ENDINGS.items() if re.search(ending, owner.lower())), "unlearned")
    inside = path.parent.relative_to(folder) if path.is_relative_to(folder) else Path()
    if named in roles.values() or re.search(r"forget\d", owner) or "unlearn" in inside.parts:
        named = "unlearned"
    elif named != "unlearned" and any(part.startswith("checkpoint-") for part in inside.parts):
        named = "unfinished"  # of an original or a retraining
    role = roles.get(path.resolve(), named)
    name = "/".join(part for part in inside.parts if part != "evals") or owner
    return Logged(name, path, role, re.sub("|".join(_ENDINGS.values()), "", owner.lower()), logs.read_log(path))


def _forget_rows(log: logs.Log) -> int:
    parts = [log.get("forget_Q_A_Prob"), log.get("forget_knowmem_ROUGE")]
    parts += [own.get("forget") for name, own in log.items() if name.startswith("mia_") and isinstance(own, dict)]
    return next((len(part.get("value_by_index", ())) for part in parts if isinstance(part, dict)), 0)


def _is_tofu(log: logs.Log) -> bool:
    return any("_Q_A_" in part for part in log)


def _same_split(one: logs.Log, other: logs.Log) -> bool:
    same = (_is_tofu(one), _forget_rows(one)) == (_is_tofu(other), _forget_rows(other))
    return same and not logs.answers_differ(logs.forget_answers(one), other)


def _by_base(models: Sequence[Logged], named: bool) -> Iterator[Comparison]:
    """Divide one split's logs by their base models: those of the originals, or else those of the retrained models."""
    originals = [model for model in models if model.role == "original"]
    heads = originals or [*{model.stem: model for model in models if model.role == "retrained"}.values()]
    owned: dict[Logged | None, list[Logged]] = {head: [head] for head in heads}
    for model in (model for model in models if model not in heads):
        owners = [head for head in heads if head.stem in model.stem]
        owners = [one for one in owners if len(one.stem) == max(len(other.stem) for other in owners)]
        names_a_base = model.role == "retrained" or re.search("^(tofu|muse)_|news|books", model.stem)
        if named and names_a_base and heads and not owners and model.role == "unlearned":
            notify(f"{model.name} is taken to have the base of {heads[0].name}. If not, its verdict means nothing.")
        owners = owners or heads * (named or not names_a_base)
        if len(owners) > 1 or (heads and not owners):
            raise UserError(
                f"The name of {model.name} does not show that it has the base of {(owners or heads)[0].name}. "
                "Give a folder with one base model's logs, and name them with --original and --retrained."
            )
        owned.setdefault(next(iter(owners), None), []).append(model)
    for head, own in owned.items():
        if judged := [model for model in own if model.role != "retrained"]:
            tofu, rows = _is_tofu(own[0].log), _forget_rows(own[0].log)
            title = f"{'TOFU' if tofu else 'MUSE'}, {rows} forget rows" + (f", beside {head.name}" if head else "")
            references = [model for model in own if model.role == "retrained"]
            yield Comparison(title, tofu, head if originals else None, references, judged)
