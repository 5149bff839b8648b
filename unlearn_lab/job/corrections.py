"""The results that a release has corrected. Each correction changes the keys of the jobs that its fault touched.

A fault in reading or tokenising needs no entry, since the rows are in every key.
"""

from collections.abc import Callable
from dataclasses import dataclass

from unlearn_lab.job.setup import Setup


@dataclass(frozen=True)
class Correction:
    """In a job that the fault `touches`, the steps of these `kinds` are computed again, with all that follows."""

    kinds: tuple[str, ...]
    touches: Callable[[Setup], bool]


CORRECTIONS: dict[str, Correction] = {}


def corrections_for(setup: Setup) -> dict[str, list[str]]:
    """The names of the corrections that apply to the job, by the kind of step."""
    found: dict[str, list[str]] = {}
    for name, correction in sorted(CORRECTIONS.items()):
        for kind in correction.kinds if correction.touches(setup) else ():
            found.setdefault(kind, []).append(name)
    return found
