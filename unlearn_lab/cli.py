"""The command line, and its Python form `run`. Slow imports wait until the settings have been validated."""

import sys
import uuid
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

import hydra

from unlearn_lab import terminal
from unlearn_lab.commands import imported
from unlearn_lab.commands.arguments import PARSERS
from unlearn_lab.config.unused import note_unused
from unlearn_lab.errors import UserError, cause_of, is_full_disk
from unlearn_lab.sweep.arguments import CONF, list_sweeps, named_sweep, parse
from unlearn_lab.sweep.compose import jobs_of

if TYPE_CHECKING:
    import pandas as pd


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, and return its exit status. With none, read `sys.argv` and exit."""
    if arguments is None:
        sys.exit(_status(sys.argv[1:], owns_process=True))
    try:
        return _status([*map(str, arguments)], owns_process=False)
    except SystemExit as stop:  # argparse exits after its help, or after a bad argument
        return int(stop.code or 0)


def _status(arguments: list[str], owns_process: bool) -> int:
    try:
        with terminal.calm():
            return _dispatch(arguments, owns_process)
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    except Exception as error:
        if not (isinstance(error, UserError) or is_full_disk(error)):
            raise
        print(f"Error: {cause_of(error)}", file=sys.stderr)
        return 2


def run(overrides: Sequence[str] = ()) -> "pd.DataFrame":
    """Run one job, given as on the command line, and return its results table."""
    if isinstance(overrides, str):
        raise UserError(f"run takes a list of overrides, such as run({overrides.split()!r}).")
    parsed = parse(overrides)
    if parsed.multirun or parsed.dry_run or parsed.shared_only:
        raise UserError(
            "run starts one job in this process, and takes no -m, launcher, --dry-run or --shared-only. "
            "Call it once for each job, or sweep from the command line."
        )
    (job,) = jobs_of(parsed)
    with terminal.calm():
        from unlearn_lab.job.prepare import prepare
        from unlearn_lab.pipeline import plan, run_job
        from unlearn_lab.results.load import load_results

        note_unused(job)
        command = uuid.uuid4().hex
        run_job(job, command, planned=plan(prepare(job, command)))  # so a bad setting leaves no job folder behind
    return load_results(job.folder)


def _dispatch(arguments: list[str], owns_process: bool) -> int:
    name, *rest = arguments or [""]
    if name in PARSERS:
        options = PARSERS[name]().parse_intermixed_args(rest, Namespace(typed=rest))
        return imported(f"unlearn_lab.commands.{name}").main(options)
    if name == "sweep" and rest in ([], ["--help"], ["-h"]):
        terminal.say(list_sweeps())
        return 0
    lines = named_sweep(rest) if name == "sweep" else [rest if name in ("calibrate", "tune") else arguments]
    first, *_ = parsed = [parse(line, "tune_" * (name == "tune")) for line in lines]
    if first.help or first.hydra_help or first.cfg or first.info or first.shell_completion:
        _let_hydra_print([*first.overrides, *first.flags])
        return 0
    grids = [(line, jobs_of(line)) for line in parsed]
    if name == "calibrate":
        return imported("unlearn_lab.commands.calibrate").main(*grids[0])
    return imported("unlearn_lab.commands.sweep").main(grids, name == "tune", owns_process)


def _let_hydra_print(arguments: list[str]) -> None:
    typed, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(lambda config: None)()
    finally:
        sys.argv = typed
