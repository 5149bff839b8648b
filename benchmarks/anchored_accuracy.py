"""The anchored LLC beside a long plain chain, from nearly quadratic posteriors to ones that are far from it.

    PYTHONPATH=tests python benchmarks/anchored_accuracy.py

Each model is tried at its default localization and at three weaker ones. `anchored_profile` runs with its defaults,
which read these 40 rows whole, and at the two stronger localizations also in batches of 8 rows.
"""

import argparse

import plain_chain

from unlearn_lab.geometry.anchored.profile import Anchor
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.sgld.profile import block_targets

MODELS = [("gpt_neo", 100), ("llama", 0), ("gpt_neox", 40), ("gpt2", 200), ("bert", 0), ("distilbert", 15)]
WEAKER = (1, 20, 200, 2000)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=20)
    parser.add_argument("--gradients", type=int, default=3000, help="of each plain chain")
    options, counts = parser.parse_args(), {"estimates": 0, "ok": 0, "ok and in disagreement": 0}
    print("| Model | Weaker by | Rows | Closed form | Plain chain | Ours | Health |\n" + "| --- " * 7 + "|")
    for number, (family, updates) in enumerate(MODELS):
        model, rows = plain_chain.case(family, updates, options.seed)
        target = block_targets(model)[number % 2]
        whole, batched = (
            Anchor(model, rows, [target], AnchoredSampler(seed=options.seed, **more))
            for more in ({}, {"batch_tokens": 64})
        )
        for factor in WEAKER:
            localization = whole.localization() / factor
            truth, error = plain_chain.plain_llc(model, rows, target.names, 1000, localization, options.gradients)
            for name, anchor in [("whole", whole), ("batches", batched)][: 1 + (factor in WEAKER[:2])]:
                found = anchor.estimates(localization)[target.label]
                agrees = abs(found.value - truth) <= max(0.1 * truth, 3 * (found.stderr**2 + error**2) ** 0.5)
                for key, holds in zip(counts, (True, ok := found.health == "ok", ok and not agrees), strict=True):
                    counts[key] += holds
                print(
                    f"| {family}, {updates} updates | {factor} | {name} | {found.quadratic:.3g} "
                    f"| {truth:.3g} ± {error:.2g} | {found.value:.3g} ± {found.stderr:.2g} | {found.health} |",
                    flush=True,
                )
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
