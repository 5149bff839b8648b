"""Renders figures as PNG and PDF, in parallel if there are many."""

import base64
import io
from collections.abc import Iterable, Iterator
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


def rendered(plots: Iterable[tuple[int, Plot]], most_workers: int) -> Iterator[dict[str, Any]]:
    """Yield what the page shows of each plot, in the same order. A plot comes with the number of its section."""
    workers = joblib.Parallel(max(min(joblib.cpu_count(), most_workers), 1), return_as="generator", batch_size=1)
    return workers(joblib.delayed(_render)(section, plot) for section, plot in plots)


def _render(section: int, plot: Plot) -> dict[str, Any]:
    with matplotlib.rc_context(STYLE):
        png = png_of(plot, 150)
        plot.figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return {
        "section": section,
        "name": plot.name,
        "table": plot.table,
        "title": plot.title,
        "caption": plot.caption,
        "width": round(100 * plot.figure.get_figwidth()),
        "data": base64.b64encode(png).decode(),
        "file": f"figures/{section:02d}_{plot.name}",
        "contents": {"png": png, "pdf": pdf.getvalue()},
    }
