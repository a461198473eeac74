"""Splits reads over shards and puts their rows back in order, for the client and the gateway."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedserve.client.read_round import Round
from embedserve.client.route import Route
from embedserve.client.runtime import Runtime
from embedserve.core.dtypes import Array, Positions
from embedserve.core.hashing import positions_by_owner, shard_of
from embedserve.core.limits import MAX_BATCHES_A_MESSAGE, STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result, reply_sized

# Enough to keep the wire busy, and few enough that a large read cannot overload a server alone.
_ROUNDS_UNDERWAY = 2
_POOLED_BYTES_A_REPLY_BYTE = 8
# Even a request of nothing but its largest bags is under the default max_reply_bytes.
_LARGEST_BAGS_A_REPLY_BYTE = 64


class _Share(NamedTuple):
    """One endpoint's part of a read, and where in the whole result it goes."""

    read: Read
    whole: Result
    positions: Positions | slice


async def read_rows(
    runtime: Runtime, route: Route, reads: Sequence[Read], deadline: float | None
) -> list[Result]:
    """One attempt at the reads, whose results may be read-only views of a reply.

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
        cost_bytes += read.row_count * read.bytes_a_row
        if read.bags is not None:
            cost_bytes += read.touched_bytes // _POOLED_BYTES_A_REPLY_BYTE
    return cost_bytes <= STREAMED_REPLY_BYTES and 0 < len(reads) <= MAX_BATCHES_A_MESSAGE


def _as_asked_of(route: Route, read: Read) -> Read:
    """Shards' partial sums would round by how a bag is spread, so there the rows travel instead."""
    if read.bags is not None and read.table.deterministic and len(route) > 1:
        return replace(read, bags=None, mean=False)
    return read


async def _gather(
    runtime: Runtime, route: Route, reads: Sequence[Read], deadline: float | None
) -> list[Result]:
    """Sends requests small enough that each is answered in one message."""
    results = [_empty_result(read) for read in reads]
    underway: deque[tuple[Round, list[list[_Share]]]] = deque()
    for pieces in reply_sized(reads, [_cost_a_row(read) for read in reads]):
        if len(underway) == _ROUNDS_UNDERWAY:
            await _collect(*underway.popleft())
        if pieces:
            shares = _share_out(reads, results, pieces, route)
            asked = [[share.read for share in own] for own in shares]
            underway.append((Round(runtime, route, asked, deadline), shares))
    while underway:
        await _collect(*underway.popleft())
    return results


def _cost_a_row(read: Read) -> int:
    """A bag costs its sum in the reply, and its keys' rows in the shard's time."""
    if read.bags is None:
        return read.bytes_a_row
    share_of_work = read.touched_bytes // max(1, read.row_count) // _POOLED_BYTES_A_REPLY_BYTE
    largest = 0
    if read.touched_bytes > _POOLED_BYTES_A_REPLY_BYTE * STREAMED_REPLY_BYTES:
        largest = int(read.bags.sizes.max()) * read.bytes_a_row // _LARGEST_BAGS_A_REPLY_BYTE
    return min(STREAMED_REPLY_BYTES, read.bytes_a_row + max(share_of_work, largest))


def _empty_result(read: Read) -> Result:
    rows = (np.empty if read.bags is None else np.zeros)((read.row_count, read.dim), read.dtype)
    found = np.empty(len(read.keys), np.bool_) if read.needs_found else None
    return Result(rows, found, read.projection_version)


def _share_out(
    reads: Sequence[Read], results: list[Result], pieces: list[tuple[int, slice]], route: Route
) -> list[list[_Share]]:
    shares: list[list[_Share]] = [[] for _ in route]
    for index, piece in pieces:
        read, result = reads[index].between(piece), results[index]
        if len(route) == 1 or not len(read.keys):  # an empty read still checks its table
            shares[0].append(_Share(read, result, piece))
            continue
        owners = positions_by_owner(shard_of(read.keys, len(route)), len(route))
        for share, positions in zip(shares, owners, strict=True):
            if len(positions):
                part, rows = read.take(positions)
                share.append(_Share(part, result, rows + piece.start if piece.start else rows))
    return shares


async def _collect(round_: Round, shares: list[list[_Share]]) -> None:
    for own, parts in zip(shares, await round_.results(), strict=True):
        for share, part in zip(own, parts, strict=True):
            _fill(share, part)


def _fill(share: _Share, part: Result) -> None:
    if share.read.bags is not None:
        with np.errstate(all="ignore"):
            share.whole.rows[share.positions] += part.rows
    elif part.rows.size:
        _whole_rows(share.whole.rows)[share.positions] = _whole_rows(part.rows)
    if share.whole.found is not None:
        share.whole.found[share.positions] = part.found


def _whole_rows(rows: Array) -> Array:
    """Each row as one opaque element, which NumPy scatters several times faster."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
