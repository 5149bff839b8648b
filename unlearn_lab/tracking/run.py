"""A job's Weights & Biases (W&B) run, which mirrors its results. The local files remain the authority."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from unlearn_lab.config import Job
from unlearn_lab.errors import cause_of, notify
from unlearn_lab.results.load import stored_job
from unlearn_lab.results.record import ENDED
from unlearn_lab.results.table import PHASES, Measurement
from unlearn_lab.store.files import digest, write_json
from unlearn_lab.tracking.workspace import AXIS
from unlearn_lab.verdict.load import verdict_of

_LIMITS = {"init_timeout": 20, "finish_timeout": 120}  # in seconds. W&B's defaults are 90 and no limit.


def branch(row: Measurement) -> str | None:
    """Name the x axis of a retraining's or a recovery test's row. A row on the main timeline gets None."""
    return None if row.phase in PHASES else row.phase + ("" if row.repeat is None else f"_{row.repeat}")


def metric_name(row: Measurement) -> str:
    """Name a row's metric in W&B, as in `loss/forget`, `llc/retain/layer_3` or `retrain_1/loss/test`."""
    against = row.against and f"vs_{row.against}" + ("" if branch(row) or row.repeat is None else f"_{row.repeat}")
    layer = row.layer and (f"layer_{row.layer}" if row.layer.isdigit() else row.layer)
    parts = (branch(row), row.metric, against, row.split, layer)
    return "/".join(part for part in parts if part)


class WandbRun:
    """A job's W&B run. It does nothing with `logger=none`. If W&B fails, it says so once, and the job goes on."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.run: Any = None
        self.description: dict[str, str] | None = None
        self._timeline: dict[tuple[str, int], int] = {}
        self._defined: set[str] = set()
        self._points = 0

    def start(self, inputs: str) -> None:
        """Start the run. A rerun of the job keeps the run's id as long as the digest `inputs` is unchanged."""
        job = self.job
        if job.logger is None:
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # W&B sends its usage figures even from an offline run
        with self._guard():
            import wandb

            for variable in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):  # by default they are in the home folder
                os.environ.setdefault(variable, str((job.output_dir / "wandb" / "cache").resolve()))
            limits = {name: value for name, value in _LIMITS.items() if f"WANDB_{name.upper()}" not in os.environ}
            start = partial(
                wandb.init,
                id=self._id(digest([inputs, job.logger.model_dump()])),
                resume="allow",
                project=job.logger.project,
                entity=job.logger.entity,
                group=job.sweep,
                name=job.name,
                config={**job.settings(), "choices": job.choices},
                dir=job.output_dir,
                reinit="create_new",
                settings={"silent": True, "console": "off", "x_disable_stats": True, "save_code": False, **limits}
                | {"finish_timeout_raises": True},
            )
            try:
                self.run = start(mode=_mode())
            except (wandb.errors.CommError, TimeoutError) as error:
                notify(f"W&B's server did not take the run ({cause_of(error)}), so it is kept offline.")
                self.run = start(mode="offline")
            folder = job.output_dir / "wandb"
            offline = f"offline runs in {folder}; `wandb leet {folder}` shows them"
            self.description = {"id": self.run.id, "where": offline if self.run.offline else str(self.run.project_url)}

    def _id(self, inputs: str) -> str:
        path = self.job.folder / "wandb.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (kept := json.loads(path.read_text(encoding="utf-8")))["inputs"] == inputs:
                return kept["id"]
        write_json(path, kept := {"id": uuid.uuid4().hex[:12], "inputs": inputs})
        return kept["id"]

    def log(self, rows: Sequence[Measurement]) -> None:
        """Log the rows of one epoch as one point of the curves."""
        if not rows:
            return
        point = _values(rows)
        phase, epoch = rows[0].phase, rows[0].epoch
        if side := branch(rows[0]):
            point[f"{side}/epoch"] = epoch
        else:
            point |= {AXIS: self._timeline.setdefault((phase, epoch), len(self._timeline)), "phase": phase}
        self._send(partial(self._define, point, f"{side}/epoch" if side else AXIS))
        self._send(lambda run: self._log(run, point))

    def _define(self, point: dict[str, Any], axis: str, run: Any) -> None:
        """Give each new metric its x axis by exact name, since W&B may pick either of two patterns that match."""
        for name in (name for name in (axis, *point) if name not in self._defined):
            self._defined.add(name)
            run.define_metric(name, **{} if name == axis else {"step_metric": axis, "step_sync": False})

    def _log(self, run: Any, point: dict[str, Any]) -> None:
        """Log the point under its serial number. A restarted job repeats the numbers, and the server drops those."""
        run.log(point, step=self._points, commit=True)
        self._points += 1

    def summarise(self, rows: Sequence[Measurement]) -> None:
        """Put numbers that describe a whole phase or job into the run's summary."""
        by_phase = {f"{row.phase}/{name}": value for row in rows for name, value in _values([row]).items()}
        self._send(lambda run: run.summary.update(by_phase))

    def abandon(self) -> None:
        """Drop the run without finishing it, since the signal with which SLURM ends a job ends W&B's service too."""
        self.run = None

    def finish(self, status: str) -> None:
        self._send(lambda run: run.summary.update({"status": status}))
        if status in ENDED:
            self._send(lambda run: run.summary.update(self._verdict()))
            self._send(lambda run: self._log(run, self._exhibits()))
        self._send(lambda run: run.finish(exit_code=0 if status in ENDED else 1))
        if self.run is not None and status in ENDED:
            self._drop_earlier_tries()

    def _verdict(self) -> dict[str, str]:
        verdict = verdict_of(stored_job(self.job.folder))
        return {"verdict": verdict.word, "because": verdict.because}

    def _exhibits(self) -> dict[str, Any]:
        import wandb

        from unlearn_lab.report.page import exhibits_of

        tables, figures = exhibits_of(self.job.folder)
        shown: dict[str, Any] = {f"tables/{name}": wandb.Table(dataframe=table) for name, table in tables.items()}
        return shown | {f"figures/{name}": wandb.Image(figure) for name, figure in figures.items()}

    def _drop_earlier_tries(self) -> None:
        """Delete the offline folders of this run's earlier tries. The current folder has the whole curve."""
        folder = self.job.output_dir / "wandb"
        for earlier in folder.glob(f"offline-run-*-{self.run.id}"):
            if not Path(self.run.dir).resolve().is_relative_to(earlier.resolve()):
                shutil.rmtree(earlier, ignore_errors=True)

    def _send(self, action: Callable[[Any], None]) -> None:
        if self.run is not None:
            with self._guard():
                action(self.run)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notify(
                f"W&B failed ({cause_of(error)}). The job's local results are complete, and running its command again "
                "sends what the run lacks."
            )
            run, self.run = self.run, None
            with suppress(Exception):
                run.finish(exit_code=1)


def _values(rows: Sequence[Measurement]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for row in rows:
        name = metric_name(row)
        if not math.isnan(row.value):
            values[name] = row.value
        if not math.isnan(row.stderr):
            values[f"{name}_stderr"] = row.stderr
        if row.health:
            values[f"{name}_health"] = row.health
    return values


def logged_in() -> bool:
    """Tell whether W&B finds an API key in the environment or in netrc, without prompting or calling the server."""
    import wandb
    from wandb.sdk.lib import wbauth  # `wandb.login` would write to the user's settings

    host = wandb.setup().settings.base_url
    return wbauth.authenticate_session(host=host, source="unlearn_lab", prompt=False, update_session=False) is not None


def _mode() -> Any:
    """Return the mode that the user chose with WANDB_MODE or `wandb offline`, or else go online if logged in."""
    import wandb

    chosen = wandb.setup().settings.mode
    return os.environ.get("WANDB_MODE") or (chosen if chosen != "online" or logged_in() else "offline")
