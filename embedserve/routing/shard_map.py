"""Where rows are sent: each key to its shard, or all of them to the gateway."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from embedserve.core.dtypes import Keys, Positions
from embedserve.core.errors import Error
from embedserve.core.hashing import positions_by_owner, shard_of
from embedserve.core.reads import Read, Result
from embedserve.core.tickets import Push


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

    def push(
        self, push: Push, deadline: float | None, done: Callable[[Error | None], None]
    ) -> None:
        """Its arrays must not change until it is answered."""


class ShardMap:
    """`endpoints` are by shard. One endpoint alone gets every key."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.endpoints = endpoints

    def split(self, batches: Sequence[Keys]) -> list[list[Positions]]:
        """By shard and then by batch, where that shard's keys are in that batch, ascending."""
        count = len(self.endpoints)
        if len(batches) < 2:
            owned = [positions_by_owner(shard_of(keys, count), count) for keys in batches]
            return [[each[shard] for each in owned] for shard in range(count)]
        # One pass for all batches, since NumPy's cost for each call outweighs a small batch's.
        sizes = list(map(len, batches))
        starts = np.fromiter(accumulate(sizes, initial=0), np.int64)
        keys = np.concatenate(batches)
        within_batch = np.arange(len(keys)) - starts[:-1].repeat(sizes)
        shares = []
        for positions in positions_by_owner(shard_of(keys, count), count):
            own, bounds = within_batch.take(positions), positions.searchsorted(starts).tolist()
            shares.append([own[start:end] for start, end in pairwise(bounds)])
        return shares
