"""Where rows are sent: each key to its shard, or all of them to the gateway."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.core.errors import Error
from embedserve.core.hashing import positions_by_owner, shard_of
from embedserve.core.reads import Read, Result
from embedserve.core.retrieval import Ranking, Search
from embedserve.core.tickets import Push

# The quick ways to split take five times the keys' memory.
_KEYS_AT_ONCE = 2**21


class Endpoint(Protocol):
    """A shard or a gateway. Call it under the runtime's lock, which `done` is called under too.

    `done` may be called at once, and after an interrupt a second time. A request is not begun after
    its `deadline`, which is on the monotonic clock.
    """

    def look_up(
        self,
        reads: Sequence[Read],
        deadline: float | None,
        done: Callable[[list[Result] | Error], None],
    ) -> None:
        """The results must fit one reply. They may be views of it."""

    def top_k(
        self, search: Search, deadline: float | None, done: Callable[[Ranking | Error], None]
    ) -> None:
        """The ranking may be a view of its reply."""

    def push(
        self, push: Push, deadline: float | None, done: Callable[[Error | None], None]
    ) -> None:
        """Its arrays must not change until it is answered."""


class ShardMap:
    """`endpoints` are by shard. One endpoint alone gets every key."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.endpoints = endpoints

    def split(self, batches: Sequence[Keys]) -> Iterator[list[Positions]]:
        """For each shard in turn, where its keys are in each batch, ascending."""
        count, sizes = len(self.endpoints), list(map(len, batches))
        if sum(sizes) > _KEYS_AT_ONCE:
            owners = [_owners_in_blocks(keys, count) for keys in batches]
            return ([(each == shard).nonzero()[0] for each in owners] for shard in range(count))
        if len(batches) < 2:
            owned = [positions_by_owner(shard_of(keys, count), count) for keys in batches]
            return ([each[shard] for each in owned] for shard in range(count))
        # One pass for all batches, since NumPy's cost for each call outweighs a small batch's.
        starts = np.fromiter(accumulate(sizes, initial=0), np.int64)
        keys = np.concatenate(batches)
        within_batch = np.arange(len(keys)) - starts[:-1].repeat(sizes)
        shares = []
        for positions in positions_by_owner(shard_of(keys, count), count):
            own, bounds = within_batch.take(positions), positions.searchsorted(starts).tolist()
            shares.append([own[start:end] for start, end in pairwise(bounds)])
        return iter(shares)


def _owners_in_blocks(keys: Keys, shard_count: int) -> Array:
    owners = np.empty(len(keys), np.min_scalar_type(shard_count))
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        block = slice(start, start + _KEYS_AT_ONCE)
        owners[block] = shard_of(keys[block], shard_count)
    return owners
