"""Reading a sweep's command line: Hydra's flags and overrides, and the named sweeps."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.job import BOOKKEEPING, slug
from unlearn_lab.errors import UserError, without_tokens

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
SWEEPS = CONF.with_name("sweeps")
GROUPS = ("model", "data", "forget", "method", "llc", "trainer", "logger", "experiment")


def parse(arguments: Sequence[str], prefix: str = "") -> Namespace:
    """Parse a command line, in which Hydra's flags may stand anywhere among the overrides.

    If no override names the sweep, one is added to `overrides`, with a name that starts with `prefix`.
    """
    # Hydra offers its flags only through `hydra.main`, which would compose and launch the jobs in its own way.
    parser: ArgumentParser = get_args_parser()
    for flag in ("--dry-run", "--shared-only"):
        parser.add_argument(flag, action="store_true")
    refuse_tokens(" ".join(arguments))
    parsed, unknown = parser.parse_known_intermixed_args(list(arguments))
    if unknown:
        raise UserError(f"Unknown argument {unknown[0]}. Settings are written key=value; see --help.")
    if parsed.config_path or parsed.config_name or parsed.experimental_rerun:
        raise UserError("The main config cannot be replaced. Add your own config files with -cd FOLDER.")
    parsed.flags = [
        argument for argument in arguments if argument not in (*parsed.overrides, "--dry-run", "--shared-only")
    ]
    # Without -m, Hydra would ignore a launcher and run the job here.
    parsed.multirun |= "hydra/launcher" in map(key_of, parsed.overrides)
    own = [_own_configs(parsed.config_dir)] if parsed.config_dir else []
    parsed.search = [f"hydra.searchpath=[{quoted(f'file://{folder}')}]" for folder in own]
    parsed.import_paths = [str(folder) for folder in (Path.cwd(), *own)]  # where a user's own classes may be
    # Keep only the last override of each key. Hydra would still sweep an earlier one, and run each job repeatedly.
    overrides = list({o.partition("=")[0]: _quoted_if_need_be(o) for o in parsed.overrides}.values())
    if "sweep" not in map(key_of, overrides):
        naming = sorted(o for o in overrides if not key_of(o).startswith(("hydra", "data.max_gb", *BOOKKEEPING)))
        readable = "_".join(o.partition("=")[2] for o in naming if key_of(o) in GROUPS)
        overrides.append(f"sweep='{slug(prefix + (readable or 'demo'), naming)}'")
    parsed.overrides = [_at_home(override) for override in overrides]
    return parsed


def named_sweep(arguments: Sequence[str]) -> list[list[str]]:
    """Expand `sweep NAME [more]` into one command line for each grid of the named sweep."""
    name, *more = arguments
    if name not in (known := _sweeps()):
        raise UserError(f"There is no sweep {name}. {list_sweeps()}")
    on_slurm = any(re.fullmatch(r"hydra/launcher=\w*slurm", argument) for argument in more)
    by_gres = any(re.match(r"hydra.launcher.gres=.*gpu", argument) for argument in more)
    asked = known[name].slurm.items() if on_slurm else ()
    resources = [f"hydra.launcher.{key}={value}" for key, value in asked if not (by_gres and key == "gpus_per_node")]
    return [["-m", f"sweep={name}", *shlex.split(grid), *resources, *more] for grid in known[name].grids]


def list_sweeps() -> str:
    listed = "".join(f"\n  {name:<18}{sweep.about}" for name, sweep in _sweeps().items())
    return f"Name one of these sweeps, then any further settings:{listed}"


def _sweeps() -> dict[str, Any]:
    return {path.stem: OmegaConf.load(path) for path in sorted(SWEEPS.glob("*.yaml"))}


def refuse_tokens(text: str) -> None:
    if without_tokens(text) != text:
        raise UserError("A setting holds an access token, and settings are saved. Put it in the environment instead.")


def _at_home(override: str) -> str:
    """Expand `~` in an `output_dir` override, since Hydra would create a folder that is literally named `~`."""
    if not re.match(r"output_dir=['\"]?~", override):
        return override
    return "output_dir=" + quoted(str(Path(override.partition("=")[2].strip("'\"")).expanduser()))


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
    """Quote the override's value if Hydra cannot parse it bare, as with an accent or a bracket in a file name."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise UserError(f"{override!r} is not a setting. Settings are written key=value; see --help.")
    if key == "data.template" and "{answer}" in value and not re.fullmatch(r"""(?s)(['"]).*\1""", value):
        return f"{key}={quoted(value)}"  # a prompt format is one text, whatever its commas and braces
    for candidate in (override, *([] if "," in value else [f"{key}={quoted(value)}"])):
        try:
            OverridesParser.create().parse_override(candidate)
        except HydraException:
            continue
        return candidate
    raise UserError(f"Cannot read {override!r}. Quote each value that has special characters: \"{key}='a','b'\".")
