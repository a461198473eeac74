import numpy as np
import pytest

from embedserve.core.hashing import key_hashes, part_of, positions_by_owner, shard_of
from embedserve.engine.index.hashing import first_foreign
from tests.support import model

COUNT = 60_000
PATTERNS = {
    "consecutive": np.arange(COUNT),
    "negative": -np.arange(COUNT),
    "multiples of 840": np.arange(COUNT) * 840,
    "high bits only": np.arange(COUNT) << 47,
    "feature and id": (np.arange(COUNT) % 26 << 56) + np.arange(COUNT) // 26,
    "bits of floats": np.arange(COUNT, dtype=np.float64).view(np.int64),
}


def assert_even(owners, count):
    """Within five standard deviations of a fair draw."""
    share = len(owners) / count
    assert np.abs(np.bincount(owners.astype(int), minlength=count) - share).max() < 5 * share**0.5


def test_the_hash_is_splitmix64():
    # Its published first outputs from the seeds 0 and 1234567.
    assert key_hashes(np.array([0, 1234567])).tolist() == [0xE220A8397B1DCDAF, 6457827717110365317]


@pytest.mark.parametrize("shard_count", [1, 2, 3, 7, 1024])
def test_the_router_the_shards_check_and_the_model_agree(shard_count):
    keys = np.array([0, -1, 2**63 - 1, -(2**63), *range(1, 300)])
    owners = shard_of(keys, shard_count)
    assert owners.tolist() == [model.shard_of(key, shard_count) for key in keys.tolist()]
    own, foreign = keys[owners == owners[0]], keys[owners != owners[0]]
    assert first_foreign(own, int(owners[0]), shard_count) == -1
    if shard_count > 1:
        assert first_foreign(np.append(own, foreign), int(owners[0]), shard_count) == len(own)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_keys_spread_evenly_over_shards_and_a_shards_keys_over_parts(pattern):
    keys = PATTERNS[pattern]
    for count in (2, 3, 8, 100):
        assert_even(shard_of(keys, count), count)
        assert_even(part_of(keys[shard_of(keys, 4) == 1], count), count)


@pytest.mark.parametrize("owner_count", [1, 8, 9, 256, 1024])
@pytest.mark.parametrize("key_count", [0, 2, 4091])
def test_each_owner_gets_its_positions_in_their_order(owner_count, key_count):
    owners = shard_of(np.arange(key_count), owner_count)
    expected = [np.flatnonzero(owners == owner).tolist() for owner in range(owner_count)]
    assert [own.tolist() for own in positions_by_owner(owners, owner_count)] == expected
