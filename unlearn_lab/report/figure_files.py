"""Saving figures as PNG and PDF files, in parallel if there are many."""

import base64
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import joblib
import matplotlib
from matplotlib.layout_engine import ConstrainedLayoutEngine

from unlearn_lab.report.drawing import STYLE, Plot


def png_of(plot: Plot, dpi: int) -> bytes:
    plot.figure.set_dpi(dpi)
    ConstrainedLayoutEngine().execute(plot.figure)
    plot.figure.set_layout_engine(None)  # with an engine, each `savefig` would draw the figure twice
    plot.figure.savefig(data := io.BytesIO(), format="png", dpi=dpi)
    return data.getvalue()


def save_plots(plots: Iterable[tuple[int, Plot]], folder: Path, most_workers: int) -> Iterator[dict[str, Any]]:
    """Save each plot under the number of its section, and yield what the page shows of it, in the same order."""
    workers = joblib.Parallel(max(min(joblib.cpu_count(), most_workers), 1), return_as="generator", batch_size=1)
    return workers(joblib.delayed(_save)(section, plot, folder.resolve()) for section, plot in plots)


def _save(section: int, plot: Plot, folder: Path) -> dict[str, Any]:
    stem = folder / f"{section:02d}_{plot.name}"
    with matplotlib.rc_context(STYLE):
        stem.with_suffix(".png").write_bytes(png := png_of(plot, 150))
        plot.figure.savefig(stem.with_suffix(".pdf"), metadata={"CreationDate": None})
    shown = {"section": section, "title": plot.title, "caption": plot.caption, "file": f"figures/{stem.name}"}
    return shown | {"width": round(100 * plot.figure.get_figwidth()), "data": base64.b64encode(png).decode()}
