"""Sentences on how many estimates of the Local Learning Coefficient (LLC) can be trusted, and why the rest cannot."""

import pandas as pd

_OF_THE_PAPERS = {
    "unconverged": "unconverged, which compare at equal settings but are not absolute",
    "descending": "descending (d), which mostly measure that the loss still slopes down",
    "nonlocal": "nonlocal (n), whose chains went too far",
    "diverged": "diverged, and have no value",
}
_OF_THE_ANCHORED = {
    "unconverged": "unconverged (u), whose chains had not settled within anchored.max_steps or may have missed rows",
    "nonlocal": "nonlocal (n), whose chains went too far for anchored.localization",
    "diverged": "diverged, and have no value",
}


def health_of(rows: pd.DataFrame) -> list[str]:
    """Count the rows' distinct LLCs by health, in one sentence for each estimator that has any."""
    # Jobs share the estimates of their original and retrained models. Those that have no value are told apart by job.
    owner = rows.job.where(rows.value.isna() & rows.phase.isin(["unlearn", "relearn"]))
    place = ["phase", "epoch", "split", "layer", "repeat", "metric", "value", "owner"]
    rows, sentences = rows.assign(owner=owner).drop_duplicates(place), []
    for metric, name, reasons in (
        ("llc_anchored", "anchored LLCs", _OF_THE_ANCHORED),
        ("llc", "LLCs by the paper's estimator", _OF_THE_PAPERS),
    ):
        counts = (
            rows.health[rows.metric.str.fullmatch(rf"{metric}(_x.+)?")]
            .replace("unsettled", "unconverged")
            .value_counts()
        )
        others = "".join(
            f"; {counts[state]} {'is' if counts[state] == 1 else 'are'} {reason}"
            for state, reason in reasons.items()
            if state in counts
        )
        sentences += [f"Of {counts.sum()} {name}, {counts.get('ok', 0)} are ok{others}."] * bool(len(counts))
    return sentences
