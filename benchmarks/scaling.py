"""Memory at the geometry paper's size, and time and memory against the number of draws. Default memory budget."""

from harness import hardware, isolated, now, tinystories

from unlearn_lab import Sampler, layer_profile
from unlearn_lab.geometry.sgld.profile import block_targets, estimate_targets


def paper_step():
    """Block 1 keeps the most activations. Two draws are one whole step and the loss after it."""
    model, rows = tinystories("1M", 32, 2048)
    sampler = Sampler(chains=1, antithetic=False, descent=False, draws=2, batch_size=32)
    start = now()
    estimate_targets(model, rows, sampler, block_targets(model)[:1])
    return now() - start


def profile(draws):
    model, rows = tinystories("1M", 32, 32)
    start = now()
    layer_profile(model, rows, Sampler(step_size=1e-8, chains=2, draws=draws, batch_size=1))
    return now() - start


if __name__ == "__main__":
    print(hardware())
    seconds, peak = isolated(paper_step)
    print(f"32 x 2,048 tokens, 1M shape, block 1: peak {peak:.2f} GB, {seconds:.0f} s")
    (short, short_gb), (long, long_gb) = isolated(profile, 15), isolated(profile, 150)
    print(f"15 draws: {short:.1f} s, peak {short_gb:.3f} GB")
    print(f"150 draws: {long:.1f} s ({long / short:.1f} times), peak {long_gb:.3f} GB")
