"""The sampler's random bits: a hash of seed, choice and position. See docs/internals/sampling.md."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from samebits.kernels.arithmetic import MIX_MULTIPLIERS, MIX_STEP


def noise(seeds: ArrayLike, choices: ArrayLike, positions: ArrayLike) -> NDArray[np.int64]:
    """63 bits for each element of three equally long lists of signed 64-bit integers."""
    words = np.array([seeds, choices, positions], dtype=np.int64).view(np.uint64)
    state = np.zeros_like(words[0])
    for word in words:
        # Output number `word` of SplitMix64, started from the state so far.
        state += (word + 1) * MIX_STEP
        state = (state ^ (state >> 30)) * MIX_MULTIPLIERS[0]
        state = (state ^ (state >> 27)) * MIX_MULTIPLIERS[1]
        state ^= state >> 31
    return np.asarray(state >> 1, dtype=np.int64)
