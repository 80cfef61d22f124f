"""The sampler's random bits: a hash of the seed, the choice and the position. See docs/sampling.md."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def noise(seeds: ArrayLike, choices: ArrayLike, positions: ArrayLike) -> NDArray[np.int64]:
    """63 bits for each element of three equally long lists of signed 64-bit integers."""
    words = np.array([seeds, choices, positions], dtype=np.int64).view(np.uint64)
    state = np.zeros_like(words[0])
    for word in words:
        # Output number `word` of SplitMix64, started from the state so far.
        state += (word + 1) * 0x9E3779B97F4A7C15
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        state ^= state >> 31
    return np.asarray(state >> 1, dtype=np.int64)
