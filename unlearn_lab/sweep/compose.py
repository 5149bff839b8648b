"""From a parsed command line to typed jobs, through Hydra. Nothing here imports torch."""

import difflib
import itertools
import json
import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from unlearn_lab.config import Job
from unlearn_lab.config.base import explain
from unlearn_lab.config.dotted import flatten, key_of
from unlearn_lab.config.llc import OF_BOTH_LLCS
from unlearn_lab.errors import UserError, first_line
from unlearn_lab.sweep.arguments import CONF, GROUPS, refuse_tokens

MOST_JOBS = 10_000

OmegaConf.register_new_resolver("tenth", lambda value: float(f"{float(value) / 10:.12g}"), replace=True)
OmegaConf.register_new_resolver("tofu", lambda role, split: _tofu_subset(role, split), replace=True)
OmegaConf.register_new_resolver("local", lambda name: _local_copy(name), replace=True)


def jobs_of(parsed: Namespace) -> list[Job]:
    """Compose and validate every job that the command line describes."""
    sys.path += [path for path in parsed.import_paths if path not in sys.path]
    overrides = OverridesParser.create().parse_overrides(parsed.overrides)
    if not parsed.multirun and (swept := [o for o in overrides if o.is_sweep_override()]):
        raise UserError(f"{swept[0].input_line} has several values. Add -m to sweep them, or quote it if it is one.")
    sizes = (len(list(itertools.islice(o.sweep_iterator(), MOST_JOBS + 1))) for o in overrides if o.is_discrete_sweep())
    if math.prod(sizes) > MOST_JOBS:
        raise UserError(f"This sweep has more than {MOST_JOBS:,} jobs, which is the limit. Sweep fewer values.")
    with hydra_session():
        try:
            return list(_jobs(overrides, parsed.search, parsed.config_dir))
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            cause = str(error) if isinstance(error, UserError) else first_line(error)
            raise UserError(cause.removeprefix("UserError raised while resolving interpolation: ")) from None


def _jobs(overrides: list[Override], search: list[str], config_dir: str | None) -> Iterator[Job]:
    """Yield the sweep's jobs, composing each choice of config files only once, since composing is slow.

    A swept value is then set in the composed config, as Hydra itself would set it, and only that value and the
    interpolations are read again.
    """
    plain = {place: o.key_or_group for place, o in enumerate(overrides) if _is_plain_sweep(o, overrides)}
    value_of = cache(lambda text: OverridesParser.create().parse_override(text).value())
    composed = {}
    # Hydra has no public way to list a grid without launching it, and a copy of its rules would drift from them.
    for cell in BasicSweeper.split_arguments(overrides, None)[0]:
        if (files := tuple(text for place, text in enumerate(cell) if place not in plain)) not in composed:
            config = _compose([*cell, *search])
            composed[files] = config, _unresolved(config, plain.values()), _facts(config.hydra)
        config, unresolved, facts = composed[files]
        for place, key in plain.items():
            OmegaConf.update(config, key, value_of(cell[place]))
        typed = [text for text in cell if not re.match(r"[+~]*hydra[./]", text)]
        yield _validated(_resolved(config, unresolved), facts | {"overrides": typed, "config_dir": config_dir})


def _is_plain_sweep(override: Override, overrides: list[Override]) -> bool:
    """Tell whether the override sweeps a single setting that no other override touches.

    A key with no dot may be a config group, so among those only `seed` qualifies.
    """
    key = override.key_or_group
    if not override.is_sweep_override() or override.is_delete() or key.startswith("hydra") or override.package:
        return False
    others = (o.key_or_group for o in overrides if o is not override and o.key_or_group not in GROUPS)
    touched = any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)
    merges = any(isinstance(value, dict) for value in override.sweep_iterator())
    return (key == "seed" or "." in key) and not (touched or merges)


def _unresolved(config: DictConfig, changing: Iterable[str] = ()) -> dict[str, Any]:
    """Return the job's settings as plain values, with their interpolations left unresolved.

    A group that holds a `changing` key is replaced by `${}`, so that `_resolved` reads it from the config again.
    """
    tree = cast(dict[str, Any], OmegaConf.to_container(config))
    tree.pop("hydra", None)
    return tree | {key.partition(".")[0]: "${}" for key in changing}


def _resolved(config: Any, unresolved: dict[str, Any]) -> dict[str, Any]:
    def read(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _resolved(config[key], value)
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node := config[key]) else node

    return {key: read(key, value) if "${" in repr(value) else value for key, value in unresolved.items()}


def _facts(hydra: Any) -> dict[str, Any]:
    choices = {group: hydra.runtime.choices.get(group) for group in GROUPS}
    return {"choices": choices, "overrides": list(hydra.overrides.task), "launcher": _launcher(hydra.launcher)}


def _validated(settings: dict[str, Any], facts: dict[str, Any]) -> Job:
    refuse_tokens(json.dumps(settings, default=str))
    try:
        return Job.model_validate(_with_estimators(settings | facts))
    except ValidationError as error:
        raise explain(error) from None


def _with_estimators(raw: dict[str, Any]) -> dict[str, Any]:
    """Settle which estimators of the Local Learning Coefficient run. The paper's does only if it is asked for."""
    if not (llc := raw.get("llc")):
        raise UserError("The group `llc` cannot be removed. Use llc=none.")
    choice, typed, model = raw["choices"]["llc"], {*map(key_of, raw["overrides"])}, raw.get("model", {})
    if llc.get("paper") is None:
        usual = {key: value for key, value in _quick().items() if key not in ("paper", *OF_BOTH_LLCS)}
        usual["step_size"] = model.get("step_size")
        of_the_model = ["batch_size"] * (model.get("kind") == "classifier")
        changed = any(llc.get(key) != value for key, value in usual.items() if key not in of_the_model)
        llc = llc | {"paper": changed or not typed.isdisjoint(["model.step_size", *(f"llc.{key}" for key in usual)])}
    # The default has the settings of `quick`, and its jobs average with those.
    choices = raw["choices"] | {"llc": "quick" if choice == "anchored" else choice}
    return raw | {"llc": llc | {"when": "never"} if choice == "none" else llc, "choices": choices}


@cache
def _quick() -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(CONF / "llc" / "quick.yaml")))


def _launcher(settings: DictConfig) -> dict[str, Any]:
    kind = next((kind for kind in ("slurm", "joblib") if kind in settings._target_.rpartition(".")[2].lower()), "basic")
    asked = {key: int(settings[key]) for key in ("gpus_per_node", "gpus_per_task") if settings.get(key)}
    if found := re.search(r"\bgpu(?::[^:,]+)??(?::(\d+))?(?:,|$)", settings.get("gres") or ""):
        asked["gres"] = int(found[1] or 1)
    if "gres" in asked and len(asked) > 1:
        raise UserError(
            f"SLURM would be asked for GPUs twice, by hydra.launcher.{' and '.join(asked)}. Set one to null."
        )
    named = {key: settings.get(key) for key in ("mem_gb", "mem_per_gpu", "mem_per_cpu")}
    named |= settings.get("additional_parameters") or {}
    memory = {"memory_set": any(key.startswith("mem") and value is not None for key, value in named.items())}
    return (
        {"kind": kind, "gpus": max(asked.values(), default=0), "memory_gb": settings.get("mem_gb")}
        | memory
        | {"workers": settings.get("n_jobs")}
    )


def _compose(overrides: list[str]) -> DictConfig:
    try:
        return compose("config", overrides, return_hydra_config=True)
    except MissingConfigException as error:
        if not error.options:
            raise
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        raise UserError(f"There is no {group}={option}. The options are: {', '.join(error.options)}.") from None
    except HydraException as error:
        if not (refused := re.match(r"Could not override '(.+?)'", str(error))):
            raise
        key = refused[1]
        chosen = [o for o in overrides if key_of(o) in (*GROUPS, "hydra.searchpath")]
        known = flatten(cast(dict[str, Any], OmegaConf.to_container(compose("config", chosen))))
        if key.startswith("hydra.launcher."):
            raise UserError(
                f"{key} is not a setting of this launcher. `--cfg hydra -p hydra.launcher` lists them."
            ) from None
        where = "".join(f" with {o}" for o in chosen if key_of(o) == key.partition(".")[0])
        close = difflib.get_close_matches(key, [*known, *GROUPS], n=1, cutoff=0.75)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"{key} is not a setting{where}.{hint} `--cfg job` lists them all.") from None


def _tofu_subset(role: str, split: str) -> str:
    """Name the subset of the TOFU benchmark that goes with a forget split, such as retain90 for forget10."""
    if split not in ("forget01", "forget05", "forget10"):
        raise UserError(f"data.forget_split={split}: it should be forget01, forget05 or forget10.")
    return f"retain{100 - int(split[-2:])}" if role == "retain" else f"{role}{split[-2:]}"


def _local_copy(name: str) -> str:
    if not (folder := os.environ.get("UNLEARN_LAB_DATA")):
        raise UserError(f"Set UNLEARN_LAB_DATA to the folder that holds {name}. docs/replication.md lists its files.")
    return str(Path(folder, name))


@contextmanager
def hydra_session() -> Iterator[Any]:
    """Start Hydra on our config folder, and afterwards restore the caller's own Hydra, if it has one."""
    state = GlobalHydra.instance()
    callers = state.hydra
    state.clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield GlobalHydra.instance().hydra
    finally:
        GlobalHydra.instance().hydra = callers
