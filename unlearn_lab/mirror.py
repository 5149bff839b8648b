"""The W&B mirror of a job's results. The local files are the record."""

import math
import netrc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from unlearn_lab.config import Job
from unlearn_lab.errors import first_line, notify
from unlearn_lab.results import Row

AXIS = "timeline"  # epochs since the base, through finetune, unlearn and relearn


def metric_name(row: Row) -> str:
    """Such as `loss/forget`, `llc/retain/layer_3`, and `retrain_1/loss/test` on a retraining's own axis."""
    retraining = row.phase == "retrain"
    against = row.against and f"vs_{row.against}" + ("" if retraining or row.repeat is None else f"_{row.repeat}")
    layer = row.layer and (f"layer_{row.layer}" if row.layer.isdigit() else row.layer)
    parts = (f"retrain_{row.repeat}" if retraining else None, row.metric, against, row.split, layer)
    return "/".join(part for part in parts if part)


class Mirror:
    """Does nothing with `logger=none`. If W&B fails, that is said once and the job goes on."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.run: Any = None
        self.description: dict[str, str] | None = None
        self._timeline: dict[tuple[str, int], int] = {}

    def start(self) -> None:
        job = self.job
        if job.logger is None:
            return
        with self._guard():
            import wandb

            self.run = wandb.init(
                project=job.logger.project,
                entity=job.logger.entity,
                group=job.sweep,
                name=job.name,
                config={**job.settings(), "choices": job.choices},
                dir=job.output_dir,
                mode=None if _logged_in() or os.environ.get("WANDB_MODE") == "disabled" else "offline",
                reinit="create_new",
                settings=wandb.Settings(silent=True, console="off", x_disable_stats=True),
            )
            self.run.define_metric(AXIS)
            self.run.define_metric("*", step_metric=AXIS, step_sync=False)
            for repeat in range(1, job.retrain.repeats + 1):
                self.run.define_metric(f"retrain_{repeat}/*", step_metric=f"retrain_{repeat}/epoch", step_sync=False)
            folder = job.output_dir / "wandb"
            offline = f"offline runs in {folder}; `wandb leet {folder}` shows them"
            self.description = {"id": self.run.id, "where": offline if self.run.offline else str(self.run.project_url)}

    def log(self, rows: Sequence[Row]) -> None:
        """One point of the curves: the rows of one epoch."""
        if not rows:
            return
        point = _values(rows)
        phase, epoch = rows[0].phase, rows[0].epoch
        if phase == "retrain":
            point[f"retrain_{rows[0].repeat}/epoch"] = epoch
        else:
            point |= {AXIS: self._timeline.setdefault((phase, epoch), len(self._timeline)), "phase": phase}
        self._send(lambda run: run.log(point))

    def summarise(self, rows: Sequence[Row]) -> None:
        """Numbers that describe a whole phase or job."""
        by_phase = {f"{row.phase}/{name}": value for row in rows for name, value in _values([row]).items()}
        self._send(lambda run: run.summary.update(by_phase))

    def finish(self, status: str) -> None:
        self._send(lambda run: run.summary.update({"status": status}))
        self._send(lambda run: run.finish(exit_code=0 if status in ("finished", "diverged") else 1))

    def _send(self, action: Callable[[Any], None]) -> None:
        if self.run is not None:
            with self._guard():
                action(self.run)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notify(f"W&B failed ({first_line(error)}). The job goes on, and its local results are complete.")
            run, self.run = self.run, None
            with suppress(Exception):
                run.finish(exit_code=1)


def _values(rows: Sequence[Row]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for row in rows:
        name = metric_name(row)
        if not math.isnan(row.value):
            values[name] = row.value
        if not math.isnan(row.stderr):
            values[f"{name}_stderr"] = row.stderr
        if row.health and (row.metric == "llc" or row.health == "diverged"):
            values[f"{name}_health"] = row.health
    return values


def _logged_in() -> bool:
    """Whether W&B has a key for its server. Asking W&B itself would prompt, or call the server."""
    import wandb

    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        return urlsplit(wandb.setup().settings.base_url).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
