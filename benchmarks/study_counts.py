"""Whether a count tells a fake from a retraining where a sharpness does not, for docs/replication.md.

    python -m unlearn_lab sweep geometry_memorised
    python benchmarks/study_counts.py outputs

It measures two blocks of the study's models on the forget rows, and adds a fake and two honest models. One of those is
trained twice as long, which shows what further training alone does. Each value is divided by that of the seed's
retrained model, and the two blocks' ratios are averaged geometrically.
"""

import sys

import numpy as np
import pandas as pd
from study import counted, factor, plain

from unlearn_lab.geometry.anchored.profile import Anchor
from unlearn_lab.geometry.sgld.profile import block_targets
from unlearn_lab.job.prepare import prepare
from unlearn_lab.pipeline import plan, train_all, train_unmeasured
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.training.stage import checkpoint_of

LOCALIZATION, SCALES, BLOCKS = 2e5, (1, 1e-4, 1e-5), (3, 6)
MODELS = {  # the job's settings, and its stage
    "retrained": ("method=none", lambda job: job.retrained[0]),
    "honest": ("method=retrain", lambda job: job.unlearned),
    "honest, twice as long": ("method=none finetune.epochs=8", lambda job: job.retrained[0]),
    "fake": ("method=disguise", lambda job: job.unlearned),
    "original": ("method=none", lambda job: job.original),
} | {method: (f"method={method}", lambda job: job.unlearned) for method in ("ga", "rmu", "npo")}


def measured(seed, name):
    settings, stage_of = MODELS[name]
    (job,) = jobs_of(
        parse([f"seed={seed}", "model=1m", "data=wizards", *settings.split(), f"output_dir={sys.argv[1]}"])
    )
    train_unmeasured(planned := plan(setup := prepare(job, "study")), with_original=True)
    train_all(*planned.stages[1 : planned.stages.index(stage_of(planned)) + 1])
    model = setup.load_plain(checkpoint_of(stage_of(planned)))
    targets = [block_targets(model)[block - 1] for block in BLOCKS]
    anchor = Anchor(model, planned.splits.rows("forget"), targets, job.anchored.sampler(seed))
    for scale in SCALES:
        for block, own in anchor.estimates(LOCALIZATION, scale).items():
            print(seed, name, scale, block, own, file=sys.stderr, flush=True)
            yield name, seed, scale, np.log(own.value), own.health


if __name__ == "__main__":
    lines = [line for seed in (1, 2, 3) for name in MODELS for line in measured(seed, name)]
    table = pd.DataFrame(lines, columns=["model", "seed", "scale", "log", "health"])
    print(table.groupby("scale").health.apply(counted).to_string())
    logs = table.groupby(["model", "seed", "scale"]).log.mean().unstack()
    print("| Model | Sharpness | By seed | Count | By seed | The count itself | Its slope |\n" + "| --- " * 7 + "|")
    for name in MODELS:
        ratios, (_, stronger, weakest) = np.exp(logs.loc[name] - logs.loc["retrained"]), SCALES
        cells = [text for s in (1, weakest) for text in (factor(ratios[s]), ", ".join(f"{r:.2f}" for r in ratios[s]))]
        slopes = (logs.loc[name, weakest] - logs.loc[name, stronger]) / np.log(weakest / stronger)
        print("| " + " | ".join([name, *cells, plain(np.exp(logs.loc[name, weakest])), plain(slopes)]) + " |")
