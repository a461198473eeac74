"""Reads the rows of many tables of one dim as one array, for a trainer's forward.

Its batches are small and their shapes never repeat, so its time goes to Python's work for each
table. Here the keys are split, and the rows put back in order, once for all tables.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embedserve.client.blocking import Table
from embedserve.client.lookup import Lookup, Pooling
from embedserve.client.rows import Rows
from embedserve.client.session import Session
from embedserve.core.bags import Bags
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.dtypes import FLOAT32, Array, Keys
from embedserve.core.errors import Error, InvalidArgument
from embedserve.core.hashing import positions_by_owner, shard_of
from embedserve.core.limits import STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result
from embedserve.routing.collector import ReplyCollector
from embedserve.routing.reads import read_failure
from embedserve.wire.runtime.threads import run


class Joined(NamedTuple):
    """Distinct tables of one dim. Table i has `keys[bounds[i] : bounds[i + 1]]`, which ascend."""

    tables: Sequence[Table]
    keys: Keys
    bounds: Sequence[int]


def get_joined(
    batches: Sequence[Joined], flush: Callable[[], None], *, fresh: bool
) -> list[Result]:
    """For each, float32 rows, in one round trip. All tables are of one client.

    `flush` is called as late as can be. A `fresh` read never goes to a follower.
    """
    rows = batches[0].tables[0]._inner._rows
    session, at_once = rows.session, None
    with suppress(Error):  # the general way knows what to retry, and what to say
        if fresh and session.is_ready and session.shard_map.endpoints:
            at_once = _AtOnce.of(session, batches)
    flush()
    deadline = session.deadline(None)
    with suppress(Error):
        if at_once:
            return run(at_once.read(deadline))
    lookups = {
        table._inner._ref: Lookup(batch.keys[start:end])
        for batch in batches
        for table, (start, end) in zip(batch.tables, pairwise(batch.bounds), strict=True)
    }
    results = iter(run(_read(rows, lookups, deadline, fresh)))
    return [Result(_joined([next(results) for _ in batch.tables])) for batch in batches]


def pool(table: Table, keys: Keys, bags: Bags, *, fresh: bool) -> Array:
    """Each bag's sum, as the shards pool it."""
    rows, ref = table._inner._rows, table._inner._ref
    pooling = Pooling(keys, offsets=bags.offsets, weights=bags.weights, include_last_offset=True)
    return run(_read(rows, {ref: pooling}, rows.session.deadline(None), fresh))[0].rows


async def _read(
    rows: Rows, lookups: Mapping[TableRef, Lookup], deadline: Deadline, fresh: bool
) -> list[Result]:
    # A client of several servers has rows of another class, which may choose a follower.
    return await (Rows.read(rows, lookups, deadline) if fresh else rows.read(lookups, deadline))


def _joined(results: Sequence[Result]) -> Array:
    return np.concatenate([result.rows for result in results], dtype=FLOAT32)


def _check_limits(tables: Sequence[TableDefinition], keys: Keys, bounds: Sequence[int]) -> None:
    """An engine in this process relies on its client for this."""
    for table, (start, end) in zip(tables, pairwise(bounds), strict=True):
        limit = table.key_limit
        if limit and start < end and (keys.item(start) < 0 or keys.item(end - 1) >= limit):
            raise InvalidArgument(f"{table}: a key is outside its key_limit")


class _AtOnce:
    """One attempt, with one message for each shard. Every shard is asked for every table."""

    def __init__(self, session: Session, batches: Sequence[Joined]) -> None:
        self._session, self._endpoints = session, session.shard_map.endpoints
        self._batches, self._places = batches, list[Array | None]()
        self._reads: list[list[Read]] = [[] for _ in self._endpoints]
        count, resolve = len(self._endpoints), session.catalog.resolve
        for tables, keys, bounds in batches:
            definitions = [resolve(table._inner._ref) for table in tables]
            _check_limits(definitions, keys, bounds)
            shares, places = [(keys, bounds)], None
            if count > 1:
                by_shard = positions_by_owner(shard_of(keys, count), count)
                shares = [(keys.take(own), own.searchsorted(bounds).tolist()) for own in by_shard]
                places = np.empty(len(keys), np.int64)
                places[np.concatenate(by_shard)] = np.arange(len(keys))
            self._places.append(places)
            for reads, (own, ends) in zip(self._reads, shares, strict=True):
                reads += map(Read, definitions, [own[start:end] for start, end in pairwise(ends)])

    @classmethod
    def of(cls, session: Session, batches: Sequence[Joined]) -> "_AtOnce | None":
        """None unless even a shard that had all keys could answer in one reply."""
        size_bytes = sum(len(b.keys) * (4 * b.tables[0].dim + 8) for b in batches)
        return cls(session, batches) if size_bytes <= STREAMED_REPLY_BYTES else None

    async def read(self, deadline: Deadline) -> list[Result]:
        runtime, shards = self._session.runtime, range(len(self._endpoints))
        ended = runtime.promise()
        collector = ReplyCollector(len(shards), lambda error: ended.set(error or True), True)
        with runtime.lock:
            for shard, endpoint in enumerate(self._endpoints):
                endpoint.look_up(self._reads[shard], deadline.at, partial(collector.add, shard))
        if (outcome := await ended.wait(deadline.at)) is not True:
            raise read_failure(outcome, self._reads[0][0].table)
        answers = [iter(collector.answers[shard]) for shard in shards]
        return [
            Result(_joined([next(own) for own in answers for _ in batch.tables]), places=places)
            for batch, places in zip(self._batches, self._places, strict=True)
        ]
