"""From command-line arguments to typed jobs, through Hydra. Nothing here imports torch."""

import difflib
import json
import os
import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from unlearn_lab import secrets
from unlearn_lab.config import BOOKKEEPING, Job, explain, slug
from unlearn_lab.errors import UserError, first_line

_PACKAGE = Path(__file__).resolve().parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
SWEEPS = CONF.with_name("sweeps")
OmegaConf.register_new_resolver("tenth", lambda value: float(f"{float(value) / 10:.12g}"), replace=True)
OmegaConf.register_new_resolver("tofu", lambda role, split: _tofu_subset(role, split), replace=True)
OmegaConf.register_new_resolver("local", lambda name: _local_copy(name), replace=True)
GROUPS = ("model", "data", "forget", "method", "llc", "trainer", "logger", "experiment")


def parse(arguments: Sequence[str]) -> Namespace:
    """Hydra's flags, in any place among the overrides. `overrides` comes back complete, with the sweep's name."""
    parser: ArgumentParser = get_args_parser()
    for flag in ("--dry-run", "--shared-only"):
        parser.add_argument(flag, action="store_true")
    _refuse_tokens(" ".join(arguments))
    parsed, unknown = parser.parse_known_intermixed_args(list(arguments))
    if unknown:
        raise UserError(f"Unknown argument {unknown[0]}. Settings are written key=value; see --help.")
    if parsed.config_path or parsed.config_name or parsed.experimental_rerun:
        raise UserError("The main config cannot be replaced. Add your own config files with -cd FOLDER.")
    parsed.flags = [
        argument for argument in arguments if argument not in (*parsed.overrides, "--dry-run", "--shared-only")
    ]
    parsed.multirun |= "hydra/launcher" in map(
        key_of, parsed.overrides
    )  # without -m, Hydra would ignore it and run here
    own = [_own_configs(parsed.config_dir)] if parsed.config_dir else []
    parsed.search = [f"hydra.searchpath=[{quoted(f'file://{folder}')}]" for folder in own]
    parsed.import_paths = [str(folder) for folder in (Path.cwd(), *own)]  # where a user's own classes may be
    # Of two overrides of one key the later counts. Hydra would still sweep the earlier, and run each job repeatedly.
    overrides = list({o.partition("=")[0]: _quoted_if_need_be(o) for o in parsed.overrides}.values())
    if "sweep" not in map(key_of, overrides):
        naming = sorted(o for o in overrides if not key_of(o).startswith(("hydra", *BOOKKEEPING)))
        readable = "_".join(o.partition("=")[2] for o in naming if key_of(o) in GROUPS)
        overrides.append(f"sweep='{slug(readable or 'demo', naming)}'")
    parsed.overrides = [_at_home(override) for override in overrides]
    return parsed


def named_sweep(arguments: Sequence[str]) -> list[list[str]]:
    """The command lines of `sweep NAME [more]`: one for each of its grids."""
    name, *more = arguments
    if name not in (known := _sweeps()):
        raise UserError(f"There is no sweep {name}. {list_sweeps()}")
    on_slurm = any(re.fullmatch(r"hydra/launcher=\w*slurm", argument) for argument in more)
    resources = [f"hydra.launcher.{key}={value}" for key, value in known[name].slurm.items()] if on_slurm else []
    return [["-m", f"sweep={name}", *shlex.split(grid), *resources, *more] for grid in known[name].grids]


def list_sweeps() -> str:
    listed = "".join(f"\n  {name:<18}{sweep.about}" for name, sweep in _sweeps().items())
    return f"Name one of these sweeps, then any further settings:{listed}"


def _sweeps() -> dict[str, Any]:
    return {path.stem: OmegaConf.load(path) for path in sorted(SWEEPS.glob("*.yaml"))}


def _refuse_tokens(text: str) -> None:
    if secrets.hidden(text) != text:
        raise UserError("A setting holds an access token, and settings are saved. Put it in the environment instead.")


def _tofu_subset(role: str, split: str) -> str:
    """The name of the part of TOFU that goes with a forget split."""
    if split not in ("forget01", "forget05", "forget10"):
        raise UserError(f"data.forget_split={split}: it should be forget01, forget05 or forget10.")
    return f"retain{100 - int(split[-2:])}" if role == "retain" else f"{role}{split[-2:]}"


def _local_copy(name: str) -> str:
    if not (folder := os.environ.get("UNLEARN_LAB_DATA")):
        raise UserError(f"Set UNLEARN_LAB_DATA to the folder that holds {name}. docs/replication.md lists its files.")
    return str(Path(folder, name))


def _at_home(override: str) -> str:
    """Hydra makes the output folder itself, and would make one named `~`."""
    if not re.match(r"output_dir=['\"]?~", override):
        return override
    return "output_dir=" + quoted(str(Path(override.partition("=")[2].strip("'\"")).expanduser()))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def jobs_of(parsed: Namespace) -> list[Job]:
    """Every job that the arguments describe."""
    sys.path += [path for path in parsed.import_paths if path not in sys.path]
    overrides = OverridesParser.create().parse_overrides(parsed.overrides)
    if not parsed.multirun and (swept := [o for o in overrides if o.is_sweep_override()]):
        raise UserError(f"{swept[0].input_line} has several values. Add -m to sweep them, or quote it if it is one.")
    with hydra_session():
        try:
            cells = BasicSweeper.split_arguments(overrides, None)[0]
            configs = [_compose([*cell, *parsed.search]) for cell in cells]
            return [job_of(config, config.hydra) for config in configs]
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            cause = str(error) if isinstance(error, UserError) else first_line(error)
            raise UserError(cause.removeprefix("UserError raised while resolving interpolation: ")) from None


def job_of(config: DictConfig, hydra: Any) -> Job:
    raw = cast(dict[str, Any], OmegaConf.to_container(_without_hydra(config), resolve=True))
    choices = {group: hydra.runtime.choices.get(group) for group in GROUPS}
    _refuse_tokens(json.dumps(raw, default=str))
    facts = {"choices": choices, "overrides": list(hydra.overrides.task), "launcher": _launcher(hydra.launcher)}
    try:
        return Job.model_validate(raw | facts)
    except ValidationError as error:
        raise explain(error) from None


def _launcher(settings: DictConfig) -> dict[str, Any]:
    kind = next((kind for kind in ("slurm", "joblib") if kind in settings._target_.rpartition(".")[2].lower()), "basic")
    gpus = any(settings.get(key) for key in ("gpus_per_node", "gpus_per_task")) or "gpu" in (settings.get("gres") or "")
    return {"kind": kind, "gpus": gpus}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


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


def _without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def _own_configs(folder: str) -> Path:
    path = Path(folder).resolve()
    if not path.is_dir():
        raise UserError(f"The config folder {folder} does not exist.")
    for file in sorted(path.glob("*/*.yaml")) if path != CONF else []:
        if (CONF / file.relative_to(path)).exists():
            raise UserError(f"{file} has the name of a built-in config, so Hydra would ignore it. Rename it.")
    return path


def quoted(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()


def _quoted_if_need_be(override: str) -> str:
    """Hydra refuses a bare value with an accent or a bracket, as file names have."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise UserError(f"{override!r} is not a setting. Settings are written key=value; see --help.")
    for candidate in (override, *([] if "," in value else [f"{key}={quoted(value)}"])):
        try:
            OverridesParser.create().parse_override(candidate)
        except HydraException:
            continue
        return candidate
    raise UserError(f"Cannot read {override!r}. Quote each value that has special characters: \"{key}='a','b'\".")


@contextmanager
def hydra_session() -> Iterator[Any]:
    """Our config folder, even when the caller is a Hydra application itself."""
    state = GlobalHydra.instance()
    callers = state.hydra
    state.clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield GlobalHydra.instance().hydra
    finally:
        GlobalHydra.instance().hydra = callers
