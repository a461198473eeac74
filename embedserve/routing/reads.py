"""Splits reads over shards and puts their rows back in order, for the client and the gateway."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from embedserve.core.dtypes import Array, Positions
from embedserve.core.errors import DeadlineExceeded, Error
from embedserve.core.limits import MAX_BATCHES_PER_MESSAGE, STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result, reply_sized
from embedserve.routing.collector import ReplyCollector
from embedserve.routing.shard_map import ShardMap
from embedserve.wire.runtime.interface import Runtime

# Enough to keep the wire busy, and few enough that a large read cannot overload a server alone.
_FANOUTS_UNDERWAY = 2
# Pooled rows are read but not sent, so a message may pool this many times what a reply may hold.
_POOLED_BYTES_PER_REPLY_BYTE = 8
_KEY_AND_WEIGHT_BYTES = 12
# Scales the cost of a read's largest bag, so that even a message full of such bags stays under the
# default max_reply_bytes.
_LARGEST_BAG_BYTES_PER_REPLY_BYTE = 64


class _Share(NamedTuple):
    """A part of the read at index `of`, and the rows of that read's result that it gives."""

    read: Read
    of: int
    positions: Positions | slice


class _LookupFanout:
    """Sends each endpoint its shares, if it has any, in one message."""

    def __init__(
        self,
        runtime: Runtime,
        shard_map: ShardMap,
        shares: Sequence[Sequence[_Share]],
        deadline: float | None,
    ) -> None:
        self._shares, self._deadline, ended = shares, deadline, runtime.promise()
        self._ended = ended
        count = sum(map(bool, shares))
        self._collector = ReplyCollector(count, lambda error: ended.set(error or True), True)
        with runtime.lock:
            for shard, own in enumerate(shares):
                if own:
                    reads, done = [share.read for share in own], partial(self._collector.add, shard)
                    shard_map.endpoints[shard].look_up(reads, deadline, done)

    async def results(self) -> list[tuple[_Share, Result]]:
        """In the order of the shards. The first failure ends the wait."""
        outcome = await self._ended.wait(self._deadline)
        if outcome is not True:
            raise read_failure(outcome, next(own[0].read.table for own in self._shares if own))
        answers = sorted(self._collector.answers.items())
        return [
            pair
            for shard, parts in answers
            for pair in zip(self._shares[shard], parts, strict=True)
        ]


async def read_rows(
    runtime: Runtime, shard_map: ShardMap, reads: Sequence[Read], deadline: float | None
) -> list[Result]:
    """One attempt at the reads. A result may be a view of a reply, and have `places`.

    `deadline` is on the monotonic clock.
    """
    if len(shard_map.endpoints) == 1 and _fit_one_reply(reads):
        answer = runtime.promise()
        with runtime.lock:
            shard_map.endpoints[0].look_up(reads, deadline, answer.set)
        outcome = await answer.wait(deadline)
        if type(outcome) is not list:
            raise read_failure(outcome, reads[0].table)
        return outcome
    asked = [_as_asked_of(shard_map, read) for read in reads]
    results = await _gather(runtime, shard_map, asked, deadline)
    for read, as_asked, result in zip(reads, asked, results, strict=True):
        read.check_found(result.found)
        if read.bags is not None and as_asked.bags is None:
            result.rows = read.bags.sum_in_order(result.rows)
        read.divide_sums(result.rows)
    return results


def read_failure(outcome: Any, table: object) -> Error:
    """What a lookup raises after an error, or after no answer."""
    if isinstance(outcome, Error):
        outcome.maybe_applied = False
        return outcome
    return DeadlineExceeded(f"{table}: a lookup was not answered in time")


def _fit_one_reply(reads: Sequence[Read]) -> bool:
    cost_bytes = 0
    for read in reads:
        cost_bytes += (
            read.touched_bytes if read.bags is None else read.row_count * _cost_per_row(read)
        )
    return cost_bytes <= STREAMED_REPLY_BYTES and 0 < len(reads) <= MAX_BATCHES_PER_MESSAGE


def _as_asked_of(shard_map: ShardMap, read: Read) -> Read:
    """The read to send. Deterministic pooling over several shards fetches the rows instead.

    Partial sums would be rounded differently for each number of shards.
    """
    if read.bags is not None and read.table.deterministic and len(shard_map.endpoints) > 1:
        return replace(read, bags=None, mean=False)
    return read


async def _gather(
    runtime: Runtime, shard_map: ShardMap, reads: Sequence[Read], deadline: float | None
) -> list[Result]:
    results: dict[int, Result] = {}
    underway: deque[_LookupFanout] = deque()

    async def collect() -> None:
        for share, part in await underway.popleft().results():
            if share.read is reads[share.of]:  # neither split nor cut
                results[share.of] = part
                continue
            if share.of not in results:
                results[share.of] = reads[share.of].empty_result()
            _fill(results[share.of], share, part.expanded())

    for shares in zip_longest(*map(_in_messages, _share_out(shard_map, reads)), fillvalue=()):
        if len(underway) == _FANOUTS_UNDERWAY:
            await collect()
        underway.append(_LookupFanout(runtime, shard_map, shares, deadline))
    while underway:
        await collect()
    return [results[index] for index in range(len(reads))]


def _share_out(shard_map: ShardMap, reads: Sequence[Read]) -> list[list[_Share]]:
    """By shard."""
    if len(shard_map.endpoints) == 1:
        return [[_Share(read, index, slice(None)) for index, read in enumerate(reads)]]
    shares: list[list[_Share]] = []
    for positions in shard_map.split([read.keys for read in reads]):
        shares.append([])
        for index, (read, own) in enumerate(zip(reads, positions, strict=True)):
            if len(own):
                part, rows = read.take(own)
                shares[-1].append(_Share(part, index, rows))
    # A read without keys still goes to a shard, which checks its table.
    shares[0] += (_Share(r, index, slice(None)) for index, r in enumerate(reads) if not len(r.keys))
    return shares


def _in_messages(shares: Sequence[_Share]) -> Iterator[Sequence[_Share]]:
    """One shard's shares, cut so that each message is answered by one."""
    reads = [share.read for share in shares]
    if _fit_one_reply(reads):
        yield [_whole(share) for share in shares]
        return
    for pieces in reply_sized(reads, list(map(_cost_per_row, reads))):
        yield [_between(shares[index], rows) for index, rows in pieces]


def _whole(share: _Share) -> _Share:
    is_split = not isinstance(share.positions, slice)
    return share if is_split else _between(share, slice(0, share.read.row_count))


def _between(share: _Share, rows: slice) -> _Share:
    positions = rows if isinstance(share.positions, slice) else share.positions[rows]
    return _Share(share.read.between(rows), share.of, positions)


def _cost_per_row(read: Read) -> int:
    """The cost of one result row, in bytes. For a bag it includes its keys, and reading them."""
    if read.bags is None:
        return read.bytes_per_row
    key_bytes = max(read.bytes_per_row // _POOLED_BYTES_PER_REPLY_BYTE, _KEY_AND_WEIGHT_BYTES)
    cost_bytes = len(read.keys) * key_bytes
    share, largest = cost_bytes // max(1, read.row_count), 0
    if cost_bytes > STREAMED_REPLY_BYTES and read.row_count:
        largest = (
            int(read.bags.sizes.max()) * read.bytes_per_row // _LARGEST_BAG_BYTES_PER_REPLY_BYTE
        )
    return min(STREAMED_REPLY_BYTES, read.bytes_per_row + max(share, largest))


def _fill(whole: Result, share: _Share, part: Result) -> None:
    if share.read.bags is not None:
        with np.errstate(all="ignore"):
            whole.rows[share.positions] += part.rows
    elif part.rows.size:
        _whole_rows(whole.rows)[share.positions] = _whole_rows(part.rows)
    if whole.found is not None:
        whole.found[share.positions] = part.found


def _whole_rows(rows: Array) -> Array:
    """Each row as one opaque element, which NumPy scatters several times faster."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
