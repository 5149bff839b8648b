"""Seconds for one draw of an 8-block profile, ours beside devinterp's, with the same model, batches and chains.

Both are timed between steps of a running chain, so neither pays for its set-up. Ours includes its paired baseline.
"""

import argparse
from dataclasses import replace

import numpy as np
from harness import WIDTHS, devinterp_chain, hardware, isolated, matmul_rate, now, tinystories

from unlearn_lab import Sampler
from unlearn_lab.geometry.sgld.profile import block_targets, estimate_targets

CASES = {"1M-256": ("1M", 4, 256), "1M-320": ("1M", 4, 320), "1M-2048": ("1M", 1, 2048), "28M-256": ("28M", 2, 256)}


def ours(shape, tokens, sampler):
    """Without the twin, then with it."""
    model, rows = tinystories(shape, 32, tokens)
    seconds = []
    for descent in (False, True):
        ticks = []
        # The last draw needs no gradient, so one more is run and left out.
        settings = replace(sampler, descent=descent, draws=sampler.draws + 1)
        estimate_targets(model, rows, settings, block_targets(model), progress=lambda _, t=ticks: t.append(now()))
        seconds.append(np.diff(np.reshape(ticks, (-1, settings.draws))[:, :-1]).mean(1).sum())
    return seconds


def theirs(shape, tokens, sampler):
    """Its chains run one after another and cost the same, so one is timed for each block."""
    model, rows = tinystories(shape, 32, tokens)
    ticks, ordered = [], [rows[i] for i in sampler.batches(len(rows))[0].flat]
    for target in block_targets(model):
        devinterp_chain(model, ordered, target.names, sampler, lambda **_: ticks.append(now()))
    return sampler.chains * np.diff(np.reshape(ticks, (-1, sampler.draws))).mean(1).sum()


def our_flops(shape, tokens, sampler):
    """The matrix products that one draw needs, with the twin off."""
    width = WIDTHS[shape]
    weights, head = 24 * width**2, 2 * width * 50257
    attention = [4 * width * np.minimum(np.arange(1, tokens + 1), reach).mean() for reach in (tokens, 256) * 4]
    chains = sum(sum(2 * weights + 3 * a for a in attention[block:]) + weights + 2 * head for block in range(8))
    baseline = 8 * weights + sum(attention) + head
    return sampler.batch_size * tokens * (sampler.chains * chains + sampler.units * baseline)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--draws", type=int, default=2, help="of which the first is not timed")
    options = parser.parse_args()
    rate = matmul_rate()
    print(f"{hardware()}; matrix products at {rate / 1e9:.0f} GFLOP/s\n")
    print(
        "| Shape | Batch | devinterp | Ours | Ratio | With the twin | Peak GB, devinterp / ours | Share of the rate |"
    )
    print("| --- " * 8 + "|")
    for shape, size, tokens in map(CASES.get, options.cases):
        sampler = Sampler(step_size=1e-8, chains=2, draws=options.draws, batch_size=size)
        (slow, slow_gb), ((fast, twin), fast_gb) = (isolated(side, shape, tokens, sampler) for side in (theirs, ours))
        print(
            f"| {shape} | {size} x {tokens} | {slow:.1f} s | {fast:.2f} s | {slow / fast:.1f} "
            f"| {twin:.2f} s, {slow / twin:.1f} | {slow_gb:.1f} / {fast_gb:.1f} "
            f"| {our_flops(shape, tokens, sampler) / fast / rate:.0%} |",
            flush=True,
        )
