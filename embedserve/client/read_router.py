"""Splits reads over shards and puts their rows back in order, for the client and the gateway."""

import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from embedserve.client.link import Outcome
from embedserve.client.patience import as_timeout_ms
from embedserve.client.route import Route, Tally, next_request_id
from embedserve.client.runtime import Runtime
from embedserve.core.dtypes import Array, Positions
from embedserve.core.errors import DeadlineExceeded, Error
from embedserve.core.hashing import positions_by_owner, shard_of
from embedserve.core.limits import STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result, reply_sized
from embedserve.v1 import rows_pb2
from embedserve.wire.lookups import decode_result, encode_lookup

# Enough to keep the wire busy, and few enough that a large read cannot overload a server alone.
_ROUNDS_UNDERWAY = 2
_POOLED_BYTES_A_REPLY_BYTE = 8
# Even a request of nothing but its largest bags is under the default max_reply_bytes.
_LARGEST_BAGS_A_REPLY_BYTE = 64
# Each shard's partial sums arrive on a thread of its own.
_ADDING = threading.Lock()


class _Share(NamedTuple):
    """One endpoint's part of a read, and where in the whole result it goes."""

    read: Read
    whole: Result
    positions: Positions | slice


async def read_rows(
    runtime: Runtime, route: Route, reads: Sequence[Read], deadline: float | None
) -> list[Result]:
    """One attempt at the reads. `deadline` is on the monotonic clock."""
    asked = [_as_asked_of(route, read) for read in reads]
    results = await _gather(runtime, route, asked, deadline)
    for read, as_asked, result in zip(reads, asked, results, strict=True):
        read.check_found(result.found)
        if read.bags is not None and as_asked.bags is None:
            result.rows = read.bags.sum_in_order(result.rows)
        read.divide_sums(result.rows)
    return results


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
    underway: deque[Callable[[], Awaitable[None]]] = deque()
    for pieces in reply_sized(reads, [_cost_a_row(read) for read in reads]):
        if len(underway) == _ROUNDS_UNDERWAY:
            await underway.popleft()()
        if pieces:
            shares = _share_out(reads, results, pieces, route)
            underway.append(_send_round(runtime, route, shares, deadline))
    for finish in underway:
        await finish()
    return results


def _send_round(
    runtime: Runtime, route: Route, shares: list[list[_Share]], deadline: float | None
) -> Callable[[], Awaitable[None]]:
    """Send each endpoint its shares. Returns what waits for them."""
    requests = [request for request in zip(route, shares, strict=True) if request[1]]
    signal, failures = runtime.signal(), []

    def answered(error: Error | None) -> None:
        failures.extend([error] if error else [])
        signal.set()

    tally = Tally(len(requests), answered, impatient=True)
    for endpoint, own in requests:
        request_id = next_request_id()
        request = encode_lookup(request_id, [share.read for share in own], as_timeout_ms(deadline))
        endpoint.lookups.send(request_id, request, partial(_collect, own, tally), deadline)

    async def finish() -> None:
        if not await signal.wait(deadline and max(0, deadline - time.monotonic())):
            raise DeadlineExceeded(f"{own[0].read.table}: a lookup was not answered in time")
        if failures:
            failures[0].maybe_applied = False
            raise failures.pop()

    return finish


def _cost_a_row(read: Read) -> int:
    """A bag costs its sum in the reply, and its keys' rows in the shard's time."""
    if read.bags is None:
        return read.bytes_a_row
    share_of_work = read.touched_bytes // max(1, read.row_count) // _POOLED_BYTES_A_REPLY_BYTE
    largest = int(read.bags.sizes.max(initial=0)) * read.bytes_a_row // _LARGEST_BAGS_A_REPLY_BYTE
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


def _collect(shares: list[_Share], tally: Tally, outcome: Outcome[rows_pb2.LookupResponse]) -> None:
    try:
        if not isinstance(outcome, Error):
            response, payload = outcome
            for share, message in zip(shares, response.results, strict=True):
                _fill(share, decode_result(share.read, message, payload))
    except ValueError as fault:
        outcome = Error(f"a lookup's reply does not match its request: {fault}")
    tally.add(outcome)


def _fill(share: _Share, part: Result) -> None:
    if share.read.bags is not None:
        with _ADDING, np.errstate(all="ignore"):
            share.whole.rows[share.positions] += part.rows
    elif part.rows.size:
        _whole_rows(share.whole.rows)[share.positions] = _whole_rows(part.rows)
    if share.whole.found is not None:
        share.whole.found[share.positions] = part.found


def _whole_rows(rows: Array) -> Array:
    """Each row as one opaque element, which NumPy scatters several times faster."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
