"""From command-line arguments to typed jobs, through Hydra. Nothing here imports torch."""

import difflib
import re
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

from unlearn_lab.config import BOOKKEEPING, Job, explain, slug
from unlearn_lab.errors import UserError, first_line

_PACKAGE = Path(__file__).resolve().parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
OmegaConf.register_new_resolver("tenth", lambda value: float(f"{float(value) / 10:.12g}"), replace=True)
GROUPS = ("model", "data", "forget", "method", "llc", "trainer", "logger", "experiment")


def parse(arguments: Sequence[str]) -> Namespace:
    """Hydra's flags, in any place among the overrides. `overrides` comes back complete, with the sweep's name."""
    parser: ArgumentParser = get_args_parser()
    parsed, unknown = parser.parse_known_intermixed_args(list(arguments))
    if unknown:
        raise UserError(f"Unknown argument {unknown[0]}. Settings are written key=value; see --help.")
    if parsed.config_path or parsed.config_name or parsed.experimental_rerun:
        raise UserError("The main config cannot be replaced. Add your own config files with -cd FOLDER.")
    parsed.flags = [argument for argument in arguments if argument not in parsed.overrides]
    # Of two overrides of one key the later counts. Hydra would still sweep the earlier, and run each job repeatedly.
    overrides = list({o.partition("=")[0]: _quoted_if_need_be(o) for o in parsed.overrides}.values())
    if "sweep" not in map(key_of, overrides):
        naming = sorted(o for o in overrides if not key_of(o).startswith(("hydra", *BOOKKEEPING)))
        readable = "_".join(o.partition("=")[2] for o in naming if key_of(o) in GROUPS)
        overrides.append(f"sweep='{slug(readable or 'demo', naming)}'")
    parsed.overrides = [_at_home(override) for override in overrides]
    return parsed


def _at_home(override: str) -> str:
    """Hydra makes the output folder itself, and would make one named `~`."""
    if not re.match(r"output_dir=['\"]?~", override):
        return override
    return "output_dir=" + _quoted(str(Path(override.partition("=")[2].strip("'\"")).expanduser()))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def jobs_of(parsed: Namespace) -> list[Job]:
    """Every job that the arguments describe."""
    search = [f"hydra.searchpath=[{_quoted(f'file://{_own_configs(parsed.config_dir)}')}]"] if parsed.config_dir else []
    overrides = OverridesParser.create().parse_overrides(parsed.overrides)
    if not parsed.multirun and (swept := [o for o in overrides if o.is_sweep_override()]):
        raise UserError(f"{swept[0].input_line} has several values. Add -m to sweep them, or quote it if it is one.")
    with _hydra():
        try:
            cells = BasicSweeper.split_arguments(overrides, None)[0]
            configs = [_compose([*cell, *search]) for cell in cells]
            return [job_of(config, config.hydra) for config in configs]
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise UserError(str(error) if isinstance(error, UserError) else first_line(error)) from None


def job_of(config: DictConfig, hydra: Any) -> Job:
    raw = cast(dict[str, Any], OmegaConf.to_container(_without_hydra(config), resolve=True))
    choices = {group: hydra.runtime.choices.get(group) for group in GROUPS}
    try:
        return Job.model_validate({**raw, "choices": choices, "overrides": list(hydra.overrides.task)})
    except ValidationError as error:
        raise explain(error) from None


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


def _quoted(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()


def _quoted_if_need_be(override: str) -> str:
    """Hydra refuses a bare value with an accent or a bracket, as file names have."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise UserError(f"{override!r} is not a setting. Settings are written key=value; see --help.")
    for candidate in (override, *([] if "," in value else [f"{key}={_quoted(value)}"])):
        try:
            OverridesParser.create().parse_override(candidate)
        except HydraException:
            continue
        return candidate
    raise UserError(f"Cannot read {override!r}. Quote each value that has special characters: \"{key}='a','b'\".")


@contextmanager
def _hydra() -> Iterator[None]:
    """Our config folder, even when the caller is a Hydra application itself."""
    state = GlobalHydra.instance()
    callers = state.hydra
    state.clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers
