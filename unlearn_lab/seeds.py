"""Independent random streams, each named by what it is for. Nothing here touches a global generator."""

import hashlib

import numpy as np


def derive(seed: int, *purpose: object) -> int:
    """Derive a 63-bit seed that depends only on `seed` and `purpose`."""
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big") >> 1


def draw(size: int, count: int, seed: int, *purpose: object) -> np.ndarray:
    """Draw `count` indices below `size` without replacement, and reshuffle whenever they run out."""
    rng = np.random.default_rng(derive(seed, *purpose))
    passes = [rng.permutation(size) for _ in range(-(-count // size))] if count else [np.arange(0)]
    return np.concatenate(passes)[:count]
