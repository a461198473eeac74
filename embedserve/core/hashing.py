"""Which shard owns a key. The hash is part of the format and the API: it never changes."""

import numpy as np
from numpy.typing import NDArray

from embedserve.core.dtypes import Keys, Positions

GAMMA = np.uint64(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def key_hashes(keys: Keys) -> NDArray[np.uint64]:
    """The first output of SplitMix64 seeded with each key."""
    hashes = keys.view(np.uint64) + GAMMA
    hashes ^= hashes >> np.uint64(30)
    hashes *= FIRST_MULTIPLIER
    hashes ^= hashes >> np.uint64(27)
    hashes *= SECOND_MULTIPLIER
    hashes ^= hashes >> np.uint64(31)
    return hashes


def shard_of(keys: Keys, shard_count: int) -> NDArray[np.uint64]:
    """Each key's shard, from the high half of its hash."""
    return _scale(key_hashes(keys) >> np.uint64(32), shard_count)


def part_of(keys: Keys, part_count: int) -> NDArray[np.uint64]:
    """Each key's part of a split batch, from the low half, so that a part spans all shards."""
    return _scale(key_hashes(keys) & np.uint64(0xFFFFFFFF), part_count)


def positions_by_owner(owners: NDArray[np.uint64], owner_count: int) -> list[Positions]:
    """For each owner, the positions that are its own, in their original order."""
    small = owners.astype(np.min_scalar_type(owner_count))
    if owner_count <= 8:  # a few vectorised scans beat a sort
        return [(small == owner).nonzero()[0] for owner in range(owner_count)]
    ends = np.bincount(small, minlength=owner_count).cumsum()
    return np.split(small.argsort(kind="stable"), ends[:-1])


def _scale(halves: NDArray[np.uint64], count: int) -> NDArray[np.uint64]:
    halves *= np.uint64(count)
    halves >>= np.uint64(32)
    return halves
