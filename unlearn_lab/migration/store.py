"""Takes over the entries of store format 1, which the releases `bb264b2` and `7cf0c09` wrote.

Their entry.json holds today's settings, beside hashes of source code. So each is listed once, under the settings that
it would have today, and a step with no entry under its key is looked for in that list. No entry is moved or changed.
All that is written goes into `.migration/`, one whole file at a time, and can be worked out again if it is missing.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, cast

from safetensors import safe_open

from unlearn_lab.config.additions import without_additions
from unlearn_lab.errors import UserError, notify
from unlearn_lab.job.setup import Setup
from unlearn_lab.methods.rmu import RMU
from unlearn_lab.migration.digests import was_shipped
from unlearn_lab.migration.jobs import faults_by_settings
from unlearn_lab.models.base import Base, architecture_of
from unlearn_lab.models.blocks import blocks, fan_in, matrices, mlp_outputs
from unlearn_lab.models.edits import has_place
from unlearn_lab.store.entries import RECORD, STAGES, Entry, Step, read_entry
from unlearn_lab.store.files import arrays_in, digest, read_json, write_shared
from unlearn_lab.store.source import running_source
from unlearn_lab.store.sweep_marks import mark, sweeps_by_entry

_RENAMED = {"Ladder": "FirstHalf", "OtherLadder": "SecondHalf"}
_OF_CODE = ("code", "loading", "scoring")
_ADDED = {
    "recovery": ("parts", "sizes"),
    "attempt": ("show", "base", "sizes"),
}  # settings that follow from those which they had
_MOST_ADDED = 3  # the most defaults that transformers may have added to a config which the store did not keep


class EarlierEntries:
    """Finds a job's steps among the entries of format 1."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.root, self.command = setup, setup.store.root, setup.store.command

    def __call__(self, step: Step, parents: Mapping[str, Entry]) -> Entry | None:
        settings = {name: value for name, value in step.settings.items() if name not in _ADDED.get(step.kind, ())}
        inputs = {name: [self._old_key(step.parents[name]), entry.files] for name, entry in parents.items()}
        found: dict[str | None, Entry] = {}
        for key in _index(self.root, step.kind, self.command).get(digest(settings), ()) if step.version == 1 else ():
            old = read_json(self.root / step.kind / key / RECORD).get("settings", {})
            name = _RENAMED.get(old.get("module"), old.get("module", step.name))
            # Its own key proves that it was made from these very parents.
            if name == step.name and key == digest([1, step.kind, old, inputs])[:24] and self._is_sound(step, old):
                entry = read_entry(self.root / step.kind / key)
                found |= {_own_code(old): entry} if _scored_as_many(entry, step) else {}
        if not step.code.files:
            return found.get(None)
        dates = {old: _written(entry.folder) for old, entry in found.items() if old}
        same = [old for old in dates if self._owners.get(old, step.code.module) == step.code.module]
        same = [old for old in same if self._is_unchanged(old, step.code.digests, step.code.files, dates[old])]
        if len(same) != 1 or (step.kind == "unlearn" and self._lost_a_tensor(found[same[0]])):
            return None
        if not (self.root / ".migration" / f"{same[0]}.json").exists():
            notify(
                f"An earlier release's results of {step.code.module} are used, since its files are older than they "
                f"are. Copying a store renews its dates: if you edited that code before such a copy, add "
                f"recompute={step.kind}."
            )
        _keep(self.root, same[0], step.code.digests)
        return found[same[0]]

    def _old_key(self, step: Step) -> str:
        """Return the key of a stored step in format 1, even if it has since been computed again."""
        look_up = self.setup.store.look_up
        key = self.setup.store.name(step).partition("/")[2]
        old = len(key) > 24 and self(step, {name: cast(Entry, look_up(p)[1]) for name, p in step.parents.items()})
        return old.folder.name if old else key

    def same_code(self, codes: Mapping[str, tuple[str, Iterable[Path]]]) -> dict[str, str]:
        """Map the hashes in earlier jobs' records to this job's, where the code is the same, so that seeds average.

        `codes` has this job's hash of its `method` and of the `rest`, each with the user's files that it covers.
        """
        job, found = self.setup.job, {}
        for date, settings, earlier, _ in _jobs_with_own_code(job.output_dir, self.command):
            alike = {
                "method": settings["method"]["_target_"] == job.method["_target_"] and codes["method"][0],
                "rest": without_additions(settings["metrics"], "metrics") == without_additions(job.metrics, "metrics"),
            }
            for part, (now, files) in codes.items():
                if (
                    alike[part]
                    and not was_shipped(old := earlier[part])
                    and self._is_unchanged(old, [now], files, date)
                ):
                    _keep(self.root, old, [now])
                    found[old] = now
        return found

    def _is_unchanged(self, old: str, digests: Iterable[str], files: Iterable[Path], since: float) -> bool:
        """Tell whether the user's code is what had the hash `old`: it was found so before, or it is old enough."""
        known = read_json(self.root / ".migration" / f"{old}.json").get("value")
        return all(file.stat().st_mtime <= since for file in files) if known is None else known == [*digests]

    @cached_property
    def _owners(self) -> dict[str, str]:
        """Map the hashes of users' methods to their modules, since an entry names only the class."""
        return {
            read_json(self.root / name / RECORD).get("settings", {}).get("code"): settings["method"][
                "_target_"
            ].rpartition(".")[0]
            for _, settings, _, names in _jobs_with_own_code(self.setup.job.output_dir, self.command)
            for name in names
            if name.startswith("unlearn/")
        }

    def _is_sound(self, step: Step, old: Mapping[str, Any]) -> bool:
        """Tell whether the entry is free of the faults of `bb264b2`. One of `7cf0c09` lists those that it corrected."""
        return all(name in old.get("corrections", ()) for name, kinds in self.faults.items() if step.kind in kinds)

    @cached_property
    def faults(self) -> dict[str, tuple[str, ...]]:
        """Map each fault that touches this job to the kinds of step that it touched. See docs/upgrading.md."""
        setup, stack = self.setup, blocks(self.setup.inputs.base.template)
        unlike = len({type(block) for block in stack}) > 1
        edits = (
            issubclass(setup.method, RMU) or mlp_outputs.__module__ in running_source(setup.method.__module__).imports
        )
        of_the_model = {
            "blocks": (unlike, ("evaluation", "llc")),
            "mlp_output": (edits and (unlike or any(map(_has_a_wider_matrix, stack))), ("unlearn",)),
            "rounding": (
                any(_flat_matrices(block).keys() != matrices(block).keys() for block in stack),
                ("evaluation",),
            ),
        }
        found = {name: kinds for name, (touched, kinds) in of_the_model.items() if touched}
        return found | faults_by_settings(setup.job.settings(), setup.precision)

    def _lost_a_tensor(self, entry: Entry) -> bool:
        """Tell whether `bb264b2` measured a user's method without a tensor that the method had added."""
        template = self.setup.inputs.base.template
        for file in itertools.islice(entry.folder.glob("epoch-*.safetensors"), 1):
            with safe_open(file, "pt") as stored:
                names, own = set(stored.keys()), dict(template.named_parameters()).keys()
                if stored.metadata() == {"edits": "all"}:  # the mark of `7cf0c09`
                    return False
            owners = tuple(name.rpartition(".")[0] for name in own - names)
            if any(has_place(template, name) or name.rpartition(".")[0].startswith(owners) for name in names - own):
                return True
            if owners:
                notify(
                    f"An earlier release trained {self.setup.method.__name__}, and saved none of its frozen tensors. "
                    "If it edits any, the results lack those edits: add recompute=unlearn."
                )
        return False


@lru_cache(maxsize=1)
def float32_devices(root: Path, _command: str) -> set[str]:
    """Return the kinds of device on which any stage of format 1 was trained in float32, which was then the default."""
    records = (read_json(path) for kind in STAGES for path in root.glob(f"{kind}/{'?' * 24}/{RECORD}"))
    return {own["device"] for one in records if (own := one.get("settings", {})).get("precision") == "32-true"}


def earlier_configs(base: Base, output_dir: Path, remembered: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each digest in the records of `bb264b2` that this base matches, with the config that matches it.

    That release kept no configs, so they are found by removing a few entries from today's.
    """
    digests = {read_json(path).get("provenance", {}).get("base") for path in output_dir.glob("runs/*/*/job.json")}
    digests |= {
        read_json(path).get("settings", {}).get("encoder") for path in output_dir.glob(f"store/features/*/{RECORD}")
    }
    digests -= {None, *remembered}
    architecture = architecture_of(base.template.config)
    for count in range(_MOST_ADDED + 1) if digests else ():
        for added in itertools.combinations(architecture, count):
            shorter = {key: value for key, value in architecture.items() if key not in added}
            if (found := base.digest_with(shorter)) in digests:
                yield found, shorter


@lru_cache(maxsize=32)
def _index(root: Path, kind: str, _command: str) -> dict[str, list[str]]:
    """List the keys of the entries of one kind, under the digest of the settings that they would have today."""
    keys = sorted(folder.name for folder in root.glob(f"{kind}/{'?' * 24}"))
    known = read_json(root / ".migration" / f"{kind}.json").get("value", {})
    if new := [key for key in keys if key not in known]:
        if kind in STAGES:  # `bb264b2` marked no sweep, so its jobs may be anywhere, and pruning must not assume less
            marked = sweeps_by_entry(root)
            mark(root, "unknown", [name for key in new if (name := f"{kind}/{key}") not in marked])
        for key in new:
            if not (old := read_json(root / kind / key / RECORD).get("settings")):
                continue  # it may be readable next time
            today = {name: value for name, value in old.items() if name not in (*_OF_CODE, "module", "corrections")}
            known |= {key: digest(today | ({"probe": old["probe"][:3] + old["probe"][4:]} if old.get("probe") else {}))}
        _keep(root, kind, known, again=True)
    found = defaultdict(list)
    for key in keys:
        found[known.get(key, "")].append(key)
    return found


@lru_cache(maxsize=1)
def _jobs_with_own_code(output_dir: Path, _command: str) -> list[tuple[float, Any, dict[str, str], list[str]]]:
    """List the date, settings, hashes and entries of each earlier job that ran code which was not shipped."""
    records = ((path, read_json(path)) for path in output_dir.glob("runs/*/*/job.json"))
    return [
        (path.stat().st_mtime, record["settings"], code, [*record["store"]])
        for path, record in records
        if "keys" not in record and (code := record.get("provenance", {}).get("code"))
        if not all(map(was_shipped, code.values()))
    ]


def _scored_as_many(entry: Entry, step: Step) -> bool:
    """Tell whether a run of the relearning attack has the rows that it would score today, which may include decoys."""
    files = [name for name in entry.files if name.startswith("losses-")][:1]
    return all([*map(len, arrays_in(entry.file(name)))] == step.settings["sizes"] for name in files)


def _own_code(old: Mapping[str, Any]) -> str | None:
    hashes = [*filter(None, map(old.get, _OF_CODE)), *(old.get("probe") or ())[3:4]]
    return next(itertools.filterfalse(was_shipped, hashes), None)


def _written(folder: Path) -> float:
    return min(path.stat().st_mtime for path in folder.iterdir())  # pruning writes entry.json again


def _keep(root: Path, name: str, value: Any, again: bool = False) -> None:
    with suppress(OSError):  # a store that cannot be written to is still read
        if again or not (root / ".migration" / f"{name}.json").exists():
            write_shared(root / ".migration" / f"{name}.json", {"format": 1, "value": value})


def _flat_matrices(block: Any) -> dict[str, int]:
    return {name: fan_in(block, name) for name, weight in block.named_parameters() if weight.ndim == 2}


def _has_a_wider_matrix(block: Any) -> bool:
    """`bb264b2` took the matrix with the widest input for the MLP's output, even if it belonged to the attention."""
    widths = _flat_matrices(block)
    widest = [name for name in widths if widths[name] == max(widths.values())]
    with suppress(UserError):
        return len(widest) == 1 and widest != list(mlp_outputs(block))
    return False
