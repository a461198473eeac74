"""Splits reads over shards and puts their rows back in order, for the client and the gateway."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from embedserve.core.dtypes import Array, Positions
from embedserve.core.hashing import positions_by_owner, shard_of
from embedserve.core.limits import MAX_BATCHES_PER_MESSAGE, STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result, reply_sized
from embedserve.routing.fanout import Round
from embedserve.routing.route import Route
from embedserve.wire.runtime.interface import Runtime

# Enough to keep the wire busy, and few enough that a large read cannot overload a server alone.
_ROUNDS_UNDERWAY = 2
_POOLED_BYTES_PER_REPLY_BYTE = 8
_KEY_AND_WEIGHT_BYTES = 12
# Even a request of nothing but its largest bags is under the default max_reply_bytes.
_LARGEST_BAGS_PER_REPLY_BYTE = 64


class _Share(NamedTuple):
    """A part of one of the reads, and where in that read's result it goes."""

    read: Read
    of: int
    positions: Positions | slice


async def read_rows(
    runtime: Runtime, route: Route, reads: Sequence[Read], deadline: float | None
) -> list[Result]:
    """One attempt at the reads. A result may be a read-only view of a reply, and have `places`.

    `deadline` is on the monotonic clock.
    """
    if len(route) == 1 and _fit_one_reply(reads):
        (results,) = await Round(runtime, route, [reads], deadline).results()
        return results
    asked = [_as_asked_of(route, read) for read in reads]
    results = await _gather(runtime, route, asked, deadline)
    for read, as_asked, result in zip(reads, asked, results, strict=True):
        read.check_found(result.found)
        if read.bags is not None and as_asked.bags is None:
            result.rows = read.bags.sum_in_order(result.rows)
        read.divide_sums(result.rows)
    return results


def _fit_one_reply(reads: Sequence[Read]) -> bool:
    cost_bytes = 0
    for read in reads:
        cost_bytes += read.row_count * _cost_per_row(read)
    return cost_bytes <= STREAMED_REPLY_BYTES and 0 < len(reads) <= MAX_BATCHES_PER_MESSAGE


def _as_asked_of(route: Route, read: Read) -> Read:
    """Shards' partial sums would round by how a bag is spread, so there the rows travel instead."""
    if read.bags is not None and read.table.deterministic and len(route) > 1:
        return replace(read, bags=None, mean=False)
    return read


async def _gather(
    runtime: Runtime, route: Route, reads: Sequence[Read], deadline: float | None
) -> list[Result]:
    results: dict[int, Result] = {}
    underway: deque[tuple[Round, Sequence[Sequence[_Share]]]] = deque()

    async def collect() -> None:
        round_, messages = underway.popleft()
        for shares, parts in zip(messages, await round_.results(), strict=True):
            for share, part in zip(shares, parts, strict=True):
                if share.read is reads[share.of]:  # neither split nor cut
                    results[share.of] = part
                    continue
                if share.of not in results:
                    results[share.of] = _empty_result(reads[share.of])
                _fill(results[share.of], share, part.expanded())

    for messages in zip_longest(*map(_in_messages, _share_out(reads, len(route))), fillvalue=()):
        if len(underway) == _ROUNDS_UNDERWAY:
            await collect()
        asked = [[share.read for share in shares] for shares in messages]
        underway.append((Round(runtime, route, asked, deadline), messages))
    while underway:
        await collect()
    return [results[index] for index in range(len(reads))]


def _share_out(reads: Sequence[Read], shard_count: int) -> list[list[_Share]]:
    shares: list[list[_Share]] = [[] for _ in range(shard_count)]
    for index, read in enumerate(reads):
        if shard_count == 1 or not len(read.keys):  # an empty read still checks its table
            shares[0].append(_Share(read, index, slice(None)))
            continue
        owners = positions_by_owner(shard_of(read.keys, shard_count), shard_count)
        for own, positions in zip(shares, owners, strict=True):
            if len(positions):
                part, rows = read.take(positions)
                own.append(_Share(part, index, rows))
    return shares


def _in_messages(shares: Sequence[_Share]) -> Iterator[list[_Share]]:
    """One shard's shares, cut so that each message is answered by one."""
    reads = [share.read for share in shares]
    for pieces in reply_sized(reads, list(map(_cost_per_row, reads))):
        yield [_between(shares[index], rows) for index, rows in pieces]


def _between(share: _Share, rows: slice) -> _Share:
    positions = rows if isinstance(share.positions, slice) else share.positions[rows]
    return _Share(share.read.between(rows), share.of, positions)


def _cost_per_row(read: Read) -> int:
    """A bag costs its sum in the reply, its keys in the request, and their rows in time."""
    if read.bags is None:
        return read.bytes_per_row
    key_bytes = max(read.bytes_per_row // _POOLED_BYTES_PER_REPLY_BYTE, _KEY_AND_WEIGHT_BYTES)
    cost_bytes = len(read.keys) * key_bytes
    share, largest = cost_bytes // max(1, read.row_count), 0
    if cost_bytes > STREAMED_REPLY_BYTES and read.row_count:
        largest = int(read.bags.sizes.max()) * read.bytes_per_row // _LARGEST_BAGS_PER_REPLY_BYTE
    return min(STREAMED_REPLY_BYTES, read.bytes_per_row + max(share, largest))


def _empty_result(read: Read) -> Result:
    rows = (np.empty if read.bags is None else np.zeros)((read.row_count, read.dim), read.dtype)
    found = np.empty(len(read.keys), np.bool_) if read.needs_found else None
    return Result(rows, found, read.projection_version)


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
