"""Splits pushes into parts and over shards. The client and the gateway both route with it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from embedserve.core.deadline import as_timeout_ms
from embedserve.core.errors import Error, ResourceExhausted
from embedserve.core.hashing import part_of, positions_by_owner, shard_of
from embedserve.core.limits import (
    LARGEST_PART_BYTES,
    MAX_BATCHES_PER_MESSAGE,
    MAX_MESSAGE_BYTES,
    PART_BYTES,
)
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.routing.route import Route, Tally, next_request_id
from embedserve.wire.messages.pushes import encode_push

# The rest is room for `_mentions`.
_BATCHES_PER_PART = MAX_BATCHES_PER_MESSAGE // 2
# A transform's every part carries the matrix, so it takes at least this many times as much in rows.
_ROWS_PER_MATRIX = 8


def split_into_parts(updates: Sequence[Update], shard_count: int) -> list[list[Update]]:
    """At least one part. All updates of a key in a batch stay together, so no rounding changes.

    A part's size counts for the shard that gets most of it, since each pays for each message.
    """
    parts: list[list[Update]] = [[]]
    room = PART_BYTES
    is_shared = shard_count > 1 and sum(update.size_bytes for update in updates) > PART_BYTES
    for update in updates:
        share = _largest_share(update, shard_count) if is_shared else 1
        for piece, size_bytes in _pieces(update, share):
            if parts[-1] and (size_bytes > room or len(parts[-1]) == _BATCHES_PER_PART):
                parts.append([])
                room = PART_BYTES
            parts[-1].append(piece)
            room -= size_bytes
    if len(parts) > 1:
        parts[0] += _mentions(updates, parts[0])
    return parts


def send_push(
    route: Route, push: Push, done: Callable[[Error | None], None], deadline: float | None = None
) -> list[bytes]:
    """Send each endpoint its share, and return the messages. `done` is called once, later."""
    shares: list[list[Update]] = [[] for _ in route]
    for update in push.updates:
        if len(route) == 1:
            shares[0].append(update)
            continue
        owners = positions_by_owner(shard_of(update.keys, len(route)), len(route))
        for share, positions in zip(shares, owners, strict=True):
            if len(positions):
                share.append(update.take(positions))
    ticket = push.ticket
    to_all = ticket is not None and ticket.pipelined
    targets = [index for index, share in enumerate(shares) if share or to_all] or [0]
    # A group's other shards may hold the push for long, so one refusal is answer enough.
    tally = Tally(len(targets), done, impatient=bool(ticket and ticket.membership))
    request_id, messages = next_request_id(), []
    for index in targets:
        if len(push.updates) > 1:
            shares[index] += _mentions(push.updates, shares[index])
        messages.append(
            encode_push(request_id, Push(shares[index], ticket), as_timeout_ms(deadline))
        )
        route[index].pushes.send(request_id, messages[-1], tally.add, deadline)
    return messages


def _mentions(whole: Sequence[Update], some: Sequence[Update]) -> list[Update]:
    """Empty updates of the tables that `some` lacks, so that one bad table stops all of a call."""
    lacking = {update.table.id: update for update in whole}
    for update in some:
        lacking.pop(update.table.id, None)
    return [Update(each.table, Operation.DELETE, each.keys[:0]) for each in lacking.values()]


def _largest_share(update: Update, shard_count: int) -> float:
    """The most of an update that one shard gets. Each may get a whole matrix, or every bag."""
    if update.matrix is not None or update.bags is not None or not len(update.keys):
        return 1
    counts = np.bincount(shard_of(update.keys, shard_count).view(np.int64))
    return max(int(counts.max()) / len(update.keys), PART_BYTES / LARGEST_PART_BYTES)


def _pieces(update: Update, share: float) -> Iterator[tuple[Update, int]]:
    """Each piece, with what it costs in a part."""
    cost_bytes, room_bytes = int(share * update.size_bytes), PART_BYTES
    if update.matrix is not None:  # it is small to send, but its rows are all read and written
        cost_bytes = len(update.keys) * (update.keys.itemsize + update.matrix[0].nbytes)
        room_bytes = max(PART_BYTES, _ROWS_PER_MATRIX * update.matrix.nbytes)
    elif (
        update.bags is not None and update.values is not None and update.values.nbytes > PART_BYTES
    ):
        cost_bytes += len(update.keys) * update.values[0].nbytes  # a piece may have a bag a key
    if cost_bytes <= room_bytes:
        if len(update.keys):
            yield update, cost_bytes
        return
    count = -(-cost_bytes // room_bytes)
    for positions in positions_by_owner(part_of(update.keys, count), count):
        piece = update.take(positions)
        if piece.size_bytes > MAX_MESSAGE_BYTES:
            raise ResourceExhausted(
                f"{update.table}: the updates of one key in one batch cannot be split, and are "
                f"over the limit of {MAX_MESSAGE_BYTES} bytes"
            )
        if len(positions):
            yield piece, max(int(share * piece.size_bytes), cost_bytes // count)
