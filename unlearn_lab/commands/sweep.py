"""The default command: one job, a sweep, or a named sweep. `tune` starts the same way."""

import shutil
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from unlearn_lab.commands import imported
from unlearn_lab.config import Job
from unlearn_lab.sweep.journal import Journal
from unlearn_lab.sweep.supervise import can_supervise, supervise


def main(grids: Sequence[tuple[Namespace, list[Job]]], tuning: bool, owns_process: bool) -> int:
    jobs = [job for _, cells in grids for job in cells]
    runs_here = not grids[0][0].dry_run and jobs[0].launcher.kind != "slurm"
    journal, is_child = Journal(Path(tempfile.mkdtemp(prefix="unlearn_lab-"))), False
    try:
        if len(jobs) > 1 and runs_here and owns_process and can_supervise():
            if (status := supervise(journal)) is not None:
                return status
            is_child = True
        if tuning:
            return imported("unlearn_lab.sweep.tune").run_searches(grids, journal)
        return imported("unlearn_lab.sweep.run").run_sweep(grids, journal)
    finally:
        if not is_child:
            shutil.rmtree(journal.folder, ignore_errors=True)
