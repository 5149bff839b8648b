"""The metrics whose definition a release has corrected. docs/upgrading.md says how."""

from collections.abc import Iterable
from typing import Any

# A job's record holds this table as it was when the job ran. A metric that is not listed has revision 0.
REVISIONS = {
    "exact_memorization": 1,
    "extraction_strength": 1,
    "forget_quality": 1,
    "rouge_l": 1,
    "truth_ratio": 1,
    "truth_score": 1,
}


def outdated(record: dict[str, Any], metrics: Iterable[str] = REVISIONS) -> set[str]:
    """Return those of `metrics` that the job measured by a definition that has since been corrected."""
    return {metric for metric in metrics if record.get("revisions", {}).get(metric, 0) < REVISIONS.get(metric, 0)}
