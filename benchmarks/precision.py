"""The time to reach a given seed-to-seed spread on pythia-14m and TinyStories text, ours beside devinterp's.

More independent chains divide the variance and multiply the time, so that time is proportional to seconds x variance.
devinterp's estimate is its own: the mean loss of a chain, less the loss at w* on 32 batches. Only its chain is timed.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from devinterp.slt.lm_loss import compute_per_token_loss
from harness import DEVICE, devinterp_chain, hardware, now
from scipy import stats

from unlearn_lab import Sampler
from unlearn_lab.data import encode
from unlearn_lab.data.read import read_documents
from unlearn_lab.data.source import Source
from unlearn_lab.geometry.sgld.profile import block_targets, estimate_targets
from unlearn_lab.models.repository import Repository
from unlearn_lab.tasks.causal_lm import LanguageModel


def ours(model, rows, target, sampler):
    start = now()
    value = estimate_targets(model, rows, sampler, [target])[target.label].value
    return value, now() - start


def theirs(model, rows, target, sampler):
    losses, ticks = [], []

    def note(loss, **_):
        losses.append(loss.mean().item())
        ticks.append(now())

    devinterp_chain(model, rows, target.names, sampler, note, seed=sampler.seed)
    # The chain's own first batches: the choice that favours devinterp most.
    order = torch.Generator().manual_seed(sampler.seed)
    loader = torch.utils.data.DataLoader(rows, sampler.batch_size, shuffle=True, generator=order, drop_last=True)
    with torch.no_grad():
        first = zip(range(32), loader, strict=False)
        baseline = np.mean([compute_per_token_loss(model, b["input_ids"].to(DEVICE)).mean().item() for _, b in first])
    return sampler.n_beta * (np.mean(losses) - baseline), np.diff(ticks).mean() * sampler.draws


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seeds": 10, "draws": 100, "batch-size": 2, "tokens": 64, "block": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name, default in {"step-size": 1e-8, "localization": 100.0, "n-beta": 30.0}.items():
        parser.add_argument(f"--{name}", type=float, default=default)
    options = vars(parser.parse_args())
    if "UNLEARN_LAB_DATA" not in os.environ:
        raise SystemExit("Skipped: UNLEARN_LAB_DATA does not name a folder with tinystories/train.jsonl.gz.")
    print(f"{hardware()}; {options}")
    seeds, tokens, block = (options.pop(name) for name in ("seeds", "tokens", "block"))
    base, tokenizer = LanguageModel().load(Repository("EleutherAI/pythia-14m"))
    model, file = base.template.to(DEVICE), Path(os.environ["UNLEARN_LAB_DATA"], "tinystories", "train.jsonl.gz")
    texts = read_documents(Source("stories", str(file))).text.tolist()
    chunks, _ = encode.Encoding(tokenizer).packed(texts, tokens, tokens)
    rows, target = [{"input_ids": row.long()} for row in chunks.columns["input_ids"]], block_targets(model)[block - 1]

    found = {}
    for name, side in (("devinterp, one chain", theirs), ("ours, one pair", ours)):
        samplers = (Sampler(chains=2, descent=False, seed=seed, **options) for seed in range(seeds))
        values, seconds = np.transpose([side(model, rows, target, sampler) for sampler in samplers])
        found[name] = values, seconds.mean() * values.var(ddof=1)
        spread = f"{values.mean():.3f} ± {stats.sem(values):.3f}, spread {values.std(ddof=1):.3f}"
        print(f"{name}: {spread}, {seconds.mean():.1f} s a seed", flush=True)
    (their_values, their_cost), (our_values, our_cost) = found.values()
    low, high = their_cost / our_cost * stats.f.ppf([0.025, 0.975], seeds - 1, seeds - 1)
    print(f"Time to a given spread: {their_cost / our_cost:.0f} times less (95% interval {low:.0f} to {high:.0f})")
    apart = stats.ttest_ind(their_values, our_values, equal_var=False).statistic
    print(f"The means differ by {abs(apart):.1f} standard errors")
