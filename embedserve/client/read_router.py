"""Splits reads over shards and puts their rows back in order, for the client and the gateway."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from embedserve.client.link import Outcome
from embedserve.client.route import Route, Tally, next_request_id
from embedserve.client.runtime import Runtime
from embedserve.core.dtypes import Array, Positions
from embedserve.core.errors import DeadlineExceeded, Error
from embedserve.core.hashing import positions_by_owner, shard_of
from embedserve.core.reads import Read, Result, reply_sized
from embedserve.v1 import rows_pb2
from embedserve.wire.lookups import decode_result, encode_lookup


class _Share(NamedTuple):
    """One endpoint's part of a read, and where in the whole result it goes."""

    read: Read
    whole: Result
    positions: Positions | slice


async def read_rows(
    runtime: Runtime, route: Route, reads: Sequence[Read], timeout_s: float | None
) -> list[Result]:
    """One attempt, in requests small enough that each is answered in one message."""
    results = [_empty_result(read) for read in reads]
    requests = [
        (endpoint, shares)
        for pieces in reply_sized(reads, [read.bytes_a_key for read in reads])
        for endpoint, shares in zip(route, _share_out(reads, results, pieces, route), strict=True)
        if shares
    ]
    if not requests:
        return results
    signal, failures = runtime.signal(), []

    def finish(error: Error | None) -> None:
        failures.extend([error] if error else [])
        signal.set()

    tally = Tally(len(requests), finish, impatient=True)
    for endpoint, shares in requests:
        request_id = next_request_id()
        request = encode_lookup(request_id, [share.read for share in shares])
        endpoint.lookups.send(request_id, request, partial(_collect, shares, tally))
    if not await signal.wait(timeout_s):
        raise DeadlineExceeded(f"{reads[0].table}: a lookup was not answered in time")
    if failures:
        failures[0].maybe_applied = False
        raise failures.pop()
    for read, result in zip(reads, results, strict=True):
        read.check_found(result.found)
    return results


def _empty_result(read: Read) -> Result:
    rows = np.empty((len(read.keys), read.dim), read.table.numpy_dtype)
    found = np.empty(len(read.keys), np.bool_) if read.needs_found else None
    return Result(rows, found, read.projection_version)


def _share_out(
    reads: Sequence[Read], results: list[Result], pieces: list[tuple[int, slice]], route: Route
) -> list[list[_Share]]:
    shares: list[list[_Share]] = [[] for _ in route]
    for index, piece in pieces:
        read, result = reads[index], results[index]
        if len(route) == 1 or piece.start == piece.stop:  # an empty read still checks its table
            shares[0].append(_Share(read.share(piece), result, piece))
            continue
        owners = positions_by_owner(shard_of(read.keys[piece], len(route)), len(route))
        for share, positions in zip(shares, owners, strict=True):
            if len(positions):
                positions += piece.start
                share.append(_Share(read.share(positions), result, positions))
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
    if part.rows.size:
        _whole_rows(share.whole.rows)[share.positions] = _whole_rows(part.rows)
    if share.whole.found is not None:
        share.whole.found[share.positions] = part.found


def _whole_rows(rows: Array) -> Array:
    """Each row as one opaque element, which NumPy scatters several times faster."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
