"""The command line, and `run`, its form in Python. Heavy imports wait until the settings are known to be good."""

import os
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from unlearn_lab import terminal
from unlearn_lab.compose import CONF, job_of, jobs_of, parse
from unlearn_lab.errors import UserError

if TYPE_CHECKING:
    import pandas as pd


def main() -> None:
    if (here := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(here)  # as `python -m` does, so that `unlearn-lab` finds a user's method too
    try:
        with terminal.calm():
            sys.exit(_launch(sys.argv[1:]))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last finished stage.", file=sys.stderr)
        sys.exit(130)


def run(overrides: Sequence[str] = ()) -> "pd.DataFrame":
    """Run one job, given as on the command line, and return its results table."""
    if isinstance(overrides, str):
        raise UserError(f"run takes a list of overrides, such as run({overrides.split()!r}).")
    parsed = parse(overrides)
    if parsed.multirun:
        raise UserError("run starts one job. Call it once for each job, or sweep from the command line.")
    (job,) = jobs_of(parsed)
    with terminal.calm():
        from unlearn_lab.pipeline import run_job
        from unlearn_lab.results import load_results

        run_job(job, uuid.uuid4().hex)
    return load_results(job.folder)


def _launch(arguments: list[str]) -> int:
    calibrating = arguments[:1] == ["calibrate"]
    parsed = parse(arguments[calibrating:])
    for_hydra = [*parsed.overrides, *parsed.flags]
    if parsed.help or parsed.hydra_help or parsed.cfg or parsed.info or parsed.shell_completion:
        _hydra_main(lambda config: None, for_hydra)
        return 0
    jobs = jobs_of(parsed)

    from unlearn_lab import sweep

    command = uuid.uuid4().hex
    sweep.check(jobs, command)
    if calibrating:
        from unlearn_lab.calibrate import calibrate

        return 1 if [job for job in jobs if not calibrate(job, command)] else 0

    def task(config: DictConfig) -> None:
        from unlearn_lab.sweep import attempt  # a launcher may run this in another process

        state = HydraConfig.get()
        attempt(job_of(config, state), command, f"{state.job.num + 1}/{len(jobs)}" if parsed.multirun else "")

    _hydra_main(task, for_hydra)
    return sweep.conclude(jobs, command)


def _hydra_main(task: Callable[[DictConfig], None], arguments: list[str]) -> None:
    typed, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(task)()
    finally:
        sys.argv = typed
