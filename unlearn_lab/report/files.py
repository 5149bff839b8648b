"""Writes the report's files, and replaces an earlier report only once the new one is complete."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from unlearn_lab.errors import UserError, writing
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results import spreadsheet
from unlearn_lab.store.files import locked, write_text

_MARK = '<meta name="generator" content="unlearn_lab">'
_FILES = {"figures": ("png", "pdf"), "tables": ("csv", "tex", "md")}


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield a draft folder for the report. Its files replace an earlier report's in `out` only if all goes well.

    No other file in `out` is touched.
    """
    page, draft = out / "index.html", out / ".draft"
    with ExitStack() as held:
        with writing(f"the report to {out}", "Give another folder with --out."):
            if page.exists() and _MARK not in page.read_text(encoding="utf-8", errors="replace")[:1000]:
                raise UserError(f"{page} is not a report, and would be overwritten. Give another folder with --out.")
            held.enter_context(locked(out / ".lock", "another command, which is writing this report"))
            shutil.rmtree(draft, ignore_errors=True)
            held.callback(shutil.rmtree, draft, ignore_errors=True)
            for folder in (parent / kind for parent in (out, draft) for kind in _FILES):
                folder.mkdir(parents=True, exist_ok=True)
        yield draft
        patterns = [f"{kind}/[0-9][0-9]*_*.{suffix}" for kind, suffixes in _FILES.items() for suffix in suffixes]
        earlier = {path for pattern in patterns for path in out.glob(pattern) if page.exists()}
        for path in [*draft.glob("*/*"), draft / page.name]:
            earlier.discard(path.replace(out / path.relative_to(draft)))
        for path in earlier:
            path.unlink()


def save_table(table: Table, stem: Path) -> dict[str, Any]:
    write_text(stem.with_suffix(".csv"), spreadsheet.to_csv(table.frame()))
    write_text(stem.with_suffix(".tex"), table.latex())
    write_text(stem.with_suffix(".md"), table.markdown())
    shown = {"title": table.title, "caption": table.caption, "columns": table.columns, "rows": table.texts}
    return shown | {"file": f"tables/{stem.name}"}
