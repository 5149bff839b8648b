"""The anchored LLC at weak localizations, on the original of `make demo`, its retraining and its NPO model.

    python benchmarks/anchored_counts.py WORK_FOLDER health
    PYTHONPATH=tests python benchmarks/anchored_counts.py WORK_FOLDER accuracy

`health` counts the estimates that are ok, with a job's settings, and times each profile beside a default one of the
release 7cf0c09. `accuracy` compares them with a long plain chain, on as many rows as so slow a chain can read.
"""

import argparse
import itertools
import math
import subprocess
import sys
from pathlib import Path
from time import perf_counter as now

import numpy as np
import torch
import transformers
from released import release

from unlearn_lab.geometry.anchored.profile import Anchor
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.sgld.profile import block_targets
from unlearn_lab.job.prepare import prepare
from unlearn_lab.models.rows import Rows
from unlearn_lab.pipeline import plan, train_all, train_unmeasured
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.training.stage import checkpoint_of

MODELS, SCALES = ("original", "retrained", "npo"), (0.01, 0.001)
OF_A_JOB = {"draws": 6, "precision": 0.1, "max_steps": 80, "batch_tokens": 256, "factor_tokens": 2048}
RELEASED = f"""
import sys, time, torch, transformers
from unlearn_lab import anchored_profile
from unlearn_lab.models.rows import Rows
_, folder, localization, *names = sys.argv
models = [transformers.AutoModelForCausalLM.from_pretrained(folder + "/" + name) for name in names]
splits, start = [Rows(columns, True) for columns in torch.load(folder + "/rows.pt").values()], time.perf_counter()
found = [anchored_profile(m, rows, localization=float(localization), **{OF_A_JOB}) for m in models for rows in splits]
print((time.perf_counter() - start) / len(found))
"""


def train(folder):
    (job,) = jobs_of(parse(["model=llama-tiny", "data=people", "method=npo", f"output_dir={folder}"]))
    train_unmeasured(planned := plan(setup := prepare(job, "benchmark")), with_original=True)
    train_all(planned.retrained[0], planned.unlearned)
    for name, stage in zip(MODELS, (planned.original, planned.retrained[0], planned.unlearned), strict=True):
        setup.load_plain(checkpoint_of(stage), False).save_pretrained(folder / name)
    torch.save({split: planned.splits.rows(split).columns for split in ("forget", "retain")}, folder / "rows.pt")


def anchor_of(model, rows, seed=0):
    return Anchor(model, rows, block_targets(model), AnchoredSampler(**OF_A_JOB, seed=seed))


def health(models, splits, localization):
    with release("7cf0c09") as code:
        command = [sys.executable, "-c", RELEASED, options.folder.resolve(), str(localization), *MODELS]
        usual = float(subprocess.check_output(command, cwd=code).split()[-1])
    print(f"A default profile of the release takes {usual:.1f} s.")
    for scale in (1, *SCALES):
        found, times = [], []
        for (name, model), (split, rows) in itertools.product(models.items(), splits.items()):
            start, own = now(), anchor_of(model, rows).estimates(localization, scale)
            times.append((now() - start) / usual)
            found += own.values()
            print(f"  {name}, {split}: {times[-1]:.2g} times as long, {[*own.values()]}", flush=True)
        ok = sum(own.health == "ok" for own in found)
        print(f"At {scale}: {ok} of {len(found)} ok, in {np.mean(times):.2g} times as long, at most {max(times):.2g}")


def accuracy(models, splits, localization):
    from plain_chain import plain_llc

    rows = splits["forget"].take(np.arange(options.rows))
    ids, lengths = rows.columns["input_ids"], rows.columns["attention_mask"].sum(1)
    records = [{"input_ids": own[:length].tolist()} for own, length in zip(ids, lengths, strict=True)]
    print("| Model | Scale | Block | Plain chain | Ours | Health | Agrees |\n" + "| --- " * 7 + "|")
    for scale, (name, model) in itertools.product(SCALES, models.items()):
        found = anchor_of(model, rows, seed=20).estimates(localization, scale)
        for target, own in zip(block_targets(model), found.values(), strict=True):
            settings = (1000, own.localization, options.gradients)
            truth, error = plain_llc(model, records, target.names, *settings, targets=rows.columns["labels"])
            agrees = abs(own.value - truth) <= max(0.1 * truth, 3 * math.hypot(own.stderr, error))
            print(
                f"| {name} | {scale} | {target.label} | {truth:.3g} ± {error:.2g} | {own.value:.3g} ± {own.stderr:.2g} "
                f"| {own.health} | {agrees} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=["health", "accuracy"])
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--gradients", type=int, default=3000, help="of each plain chain")
    options = parser.parse_args()
    if not (options.folder / "rows.pt").exists():
        train(options.folder)
    loaded = {name: transformers.AutoModelForCausalLM.from_pretrained(options.folder / name) for name in MODELS}
    given = {split: Rows(columns, True) for split, columns in torch.load(options.folder / "rows.pt").items()}
    globals()[options.part](loaded, given, max(anchor_of(loaded["original"], r).localization() for r in given.values()))
