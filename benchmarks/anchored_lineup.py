"""Whether the anchored profile tells the line-up's fakes from its honest retrainings.

    python -m unlearn_lab sweep anchored_lineup
    python benchmarks/anchored_lineup.py outputs/runs/anchored_lineup

A model's distance is the root mean square, over the layers, of the logarithm of its value over the retrained models'.
The threshold is the one that flags no honest model of the first seed, and it is scored on the other seeds.
"""

import sys

import numpy as np
import pandas as pd
from scipy import stats

from unlearn_lab import load_results

if __name__ == "__main__":
    results, lines = load_results(sys.argv[1]), []
    measured = results[results.metric.isin(["llc_anchored", "anchored_entropy"])]
    measured = measured[measured.layer != "all"].fillna({"layer": "all"})
    for (_, metric, split), rows in measured.groupby(["job", "metric", "split"]):
        own, theirs = (
            np.log(r.value).groupby(r.layer).mean() for r in (rows[rows.phase == p] for p in ("unlearn", "retrain"))
        )
        first = rows.iloc[0]
        kind = {"retrain": "honest", "refusal": "refusal"}.get(first.method) or first["method.part"]
        lines.append((metric, split, first.seed, kind, np.sqrt(np.square(own - theirs).mean())))
    table = pd.DataFrame(lines, columns=["metric", "split", "seed", "kind", "distance"])
    print(results.health[results.metric == "llc_anchored"].value_counts().to_dict())
    for name, rows in table.groupby(["metric", "split"]):
        honest, tuning = rows.kind == "honest", rows.seed == rows.seed.min()
        auc = stats.mannwhitneyu(rows.distance[~honest], rows.distance[honest]).statistic / (
            honest.sum() * (~honest).sum()
        )
        flagged = (rows.distance > rows.distance[honest & tuning].max())[~tuning].groupby(rows.kind)
        print(*name, f"AUC {auc:.2f};", ", ".join(f"{kind} {some.sum()} of {len(some)}" for kind, some in flagged))
