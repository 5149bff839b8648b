"""Recognises the files that earlier releases wrote with no record, by what the files themselves hold."""

import re
from pathlib import Path

from unlearn_lab.store.files import file_digest


def half_trained(folder: Path) -> list[Path]:
    """List the files of a half-trained stage, whose resume file has its own hash in its name."""
    resumes = any(path.stem.endswith(file_digest(path)[:16]) for path in folder.glob("resume-*.pt"))
    return sorted(folder.iterdir()) if resumes and folder.suffix == ".partial" else []


def published(folder: Path) -> list[str]:
    """List the files of a report, to which its page links, or those of `tune`'s trials, which have a header.

    A file that is much newer than the page has been edited since.
    """
    page, trials = folder / "index.html", folder / "trials.csv"
    if page.is_file() and b'<meta name="generator" content="unlearn_lab">' in (content := page.read_bytes())[:1000]:
        links = (link.decode() for link in re.findall(rb'href="((?:figures|tables)/\d\d+_[^"]+)"', content))
        found, latest = [name for name in links if (folder / name).is_file()], page.stat().st_mtime + 60
        return [page.name, *(name for name in found if (folder / name).stat().st_mtime < latest)]
    ours = trials.is_file() and trials.read_bytes().startswith(b"search,trial,overrides,score,gap,fall,best")
    return [trials.name, "trials.png"] if ours else []
