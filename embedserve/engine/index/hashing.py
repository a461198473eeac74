"""The key hash of `core.hashing`, for kernels."""

import numpy as np

from embedserve.core.dtypes import Keys
from embedserve.core.hashing import FIRST_MULTIPLIER, GAMMA, SECOND_MULTIPLIER
from embedserve_kernels.cpu.jit import inline, kernel


@inline
def mix(state: np.uint64) -> np.uint64:
    """SplitMix64's next output from `state`."""
    z = state + GAMMA
    z = (z ^ (z >> np.uint64(30))) * FIRST_MULTIPLIER
    z = (z ^ (z >> np.uint64(27))) * SECOND_MULTIPLIER
    return z ^ (z >> np.uint64(31))


@kernel
def first_foreign(keys: Keys, shard: int, shard_count: int) -> int:
    """The position of the first key that another shard owns, or -1."""
    for i in range(len(keys)):
        high = mix(np.uint64(keys[i])) >> np.uint64(32)
        if (high * np.uint64(shard_count)) >> np.uint64(32) != np.uint64(shard):
            return i
    return -1
