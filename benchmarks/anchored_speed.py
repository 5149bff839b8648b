"""The time of a whole anchored profile to a standard error of 5%, ours beside devinterp's on the same divergence.

    python benchmarks/anchored_speed.py WORK_FOLDER

The models are the originals of `data=demo`, which the first run trains into WORK_FOLDER. Both tools read the retain
rows at our default localization, each in the batches that suit it. Our time is the mean of three seeds, and includes
the choice of that localization. devinterp is given, untimed, the checkpoint's predictions and the longest step whose
bias on a quadratic is under half of the 5%. Its chains then run until they reach that error too. The first model is
also timed at a thousandth of that localization, and with ten times the blocks.
"""

import argparse
import contextlib
import io
import math
from dataclasses import replace

import numpy as np
import torch
import transformers
from devinterp.optim import SGMCMC
from devinterp.slt.sampler import sample_single_chain
from harness import DEVICE, hardware, matmul_rate, now
from torch.utils.flop_counter import FlopCounterMode

from unlearn_lab.geometry.anchored.estimate import error_of_mean
from unlearn_lab.geometry.anchored.profile import Anchor
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.sgld.profile import block_targets
from unlearn_lab.job.prepare import prepare
from unlearn_lab.models.load import tinystories_config
from unlearn_lab.pipeline import plan, train_unmeasured
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.training.stage import checkpoint_of

PRECISION, BATCH, WEAKEST = 0.05, 4, 0.001
SAMPLER = AnchoredSampler(draws=6, precision=PRECISION, factor_tokens=1024, memory_gb=4)


def original(name, folder):
    (job,) = jobs_of(parse([f"model={name}", "data=demo", f"output_dir={folder}"]))
    planned = plan(setup := prepare(job, "benchmark"))
    train_unmeasured(planned, with_original=True)
    return setup.load_plain(checkpoint_of(planned.original)), planned.splits.rows("retain")


def ours(model, rows, scale=1, blocks=None, seed=0):
    anchor = Anchor(model, rows, block_targets(model), replace(SAMPLER, seed=seed))
    localization = anchor.localization()
    if blocks:
        anchor = Anchor(model, rows, [block_targets(model)[block - 1] for block in blocks], SAMPLER)
    return anchor.estimates(localization, scale)


def depth(rows):
    """Time untrained models of the 1m width, with 8 and with 80 blocks."""
    seconds = []
    for blocks in (8, 8, 80):  # the first run warms up
        torch.manual_seed(0)
        config = tinystories_config(blocks, 64, 16)
        config.vocab_size = int(rows.columns["input_ids"].max()) + 1
        model, start = transformers.GPTNeoForCausalLM(config).to(DEVICE), now()
        healths = {own.health for own in ours(model, rows).values()}
        seconds.append(now() - start)
    print(f"80 blocks take {seconds[2] / seconds[1]:.1f} times as long as 8, and are {healths}", flush=True)


def theirs(model, rows, target, known, stiffness):
    """The value, its error, the steps that it took, and their seconds."""
    with torch.no_grad():
        anchors = rows.map(lambda b: model(b["input_ids"]).logits[:, :-1].log_softmax(-1), DEVICE).to(DEVICE)

    def divergence(network, data):
        batch, anchor = rows.batch(data["input_ids"].tolist(), DEVICE), anchors[data["input_ids"]]
        log_p = network.eval()(batch["input_ids"], use_cache=False).logits[:, :-1].log_softmax(-1)
        return (anchor.exp() * (anchor - log_p)).sum(-1).mean(), {}

    # A step relaxes the prior by the share `rate`, and raises the variance along a curvature c by rate * c / 2.
    # The `stiffness` is the mean of 1 + c, weighted by each direction's share of the value.
    rate = PRECISION / stiffness
    burn_in, settings = math.ceil(math.log(2 / PRECISION) / (2 * rate)), {"nbeta": known.n_beta}
    settings |= {"lr": 2 * rate / known.localization, "localization": known.localization}
    draws = burn_in
    while True:  # devinterp cannot go on with a chain, so only the last and longest run is timed
        traces, start = [[] for _ in range(SAMPLER.chains)], now()
        for seed, trace in enumerate(traces):
            with contextlib.redirect_stderr(io.StringIO()):
                sample_single_chain(
                    model,
                    [
                        {"input_ids": row}
                        for row in np.random.default_rng(seed).integers(len(rows), size=10**5).tolist()
                    ],
                    divergence,
                    dict.fromkeys(target.names),
                    num_draws=burn_in + draws,
                    sampling_method=SGMCMC.sgld,
                    sampling_method_kwargs=settings,
                    callbacks=[lambda loss, trace=trace, **_: trace.append(known.n_beta * loss.item())],
                    batch_size=BATCH,
                    seed=seed,
                    shuffle=False,
                    device=DEVICE,
                )
        kept = np.array(traces)[:, burn_in:]
        if (excess := error_of_mean(kept) / (PRECISION * kept.mean())) <= 1:
            return kept.mean(), error_of_mean(kept), np.size(traces), now() - start
        draws = math.ceil(draws * max(excess**2, 1.25))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--models", nargs="+", default=["1m", "28m"])
    parser.add_argument("--blocks", nargs="+", type=int, default=[2, 7], help="devinterp's, which are scaled to all 8")
    options, rate = parser.parse_args(), matmul_rate()
    print(f"{hardware()}; matrix products at {rate / 1e9:.0f} GFLOP/s")
    for name in options.models:
        model, rows = original(name, options.folder)
        rows = rows.take(np.flatnonzero(rows.columns["attention_mask"].all(1)))
        ours(model, rows, blocks=[1])  # it warms up
        start = now()
        found, first = ours(model, rows), now() - start
        for seed in (1, 2):
            ours(model, rows, seed=seed)
        seconds = (now() - start) / 3
        with FlopCounterMode(display=False) as counter:
            ours(model, rows)
        share = counter.get_total_flops() / first / rate
        print(f"{name}: ours {seconds:.1f} s at {share:.0%} of the rate: {found}", flush=True)
        each = []
        for target in (block_targets(model)[block - 1] for block in options.blocks):
            value, error, steps, spent = theirs(model, rows, target, found[target.label], 1)
            print(
                f"  devinterp, block {target.label}: {value:.3g} ± {error:.2g}, {steps} steps, {spent:.0f} s",
                flush=True,
            )
            each.append(spent)
        print(f"  devinterp on all blocks: {8 * np.mean(each):.0f} s, {8 * np.mean(each) / seconds:.0f} times as long")
        if name == options.models[0]:
            depth(rows)
            for block in options.blocks:
                start, (known,) = now(), ours(model, rows, WEAKEST, [block]).values()
                seconds, stiffness = now() - start, max(found[str(block)].value / WEAKEST / known.value, 1)
                value, error, steps, spent = theirs(model, rows, block_targets(model)[block - 1], known, stiffness)
                print(
                    f"  at {WEAKEST}, block {block}: ours {known} in {seconds:.0f} s; devinterp {value:.3g} "
                    f"± {error:.2g} in {steps} steps and {spent:.0f} s, {spent / seconds:.1f} times as long",
                    flush=True,
                )
