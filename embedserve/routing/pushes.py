"""Splits pushes into parts and over shards. The client and the gateway both route with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from embedserve.core.bags import Bags
from embedserve.core.dtypes import FLOAT32, Array, Positions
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
from embedserve.routing.collector import ReplyCollector
from embedserve.routing.shard_map import ShardMap

# Half of the limit, because a part may also carry an empty update for every other table.
_BATCHES_PER_PART = MAX_BATCHES_PER_MESSAGE // 2
# Every part of a transform carries its matrix, so a part takes at least this many times the
# matrix's size in rows.
_ROW_BYTES_PER_MATRIX_BYTE = 8
_COPIED_GRADIENT_BYTES = 4 * PART_BYTES
_MANY_TABLES = 8


def split_into_parts(
    updates: Sequence[Update], shard_count: int, *, may_change: bool = True
) -> list[list[Update]]:
    """At least one part, in arrays of its own if the caller's `may_change`.

    All updates of a key in a batch stay together, so no rounding changes. A part's size counts for
    the shard that gets most of it, since each pays for each message.
    """
    total_bytes, has_matrix = 0, False
    for update in updates:
        total_bytes += update.size_bytes
        has_matrix = has_matrix or update.matrix is not None
    if total_bytes <= PART_BYTES and len(updates) <= _BATCHES_PER_PART and not has_matrix:
        return [[update.copy() if may_change else update for update in updates if len(update.keys)]]
    parts: list[list[Update]] = [[]]
    room = PART_BYTES
    is_shared = shard_count > 1 and total_bytes > PART_BYTES
    for update in map(Update.without_padding, updates):  # which may be too large for any part
        share = _largest_share(update, shard_count) if is_shared else 1
        for piece, size_bytes in _pieces(update, share):
            if parts[-1] and (size_bytes > room or len(parts[-1]) == _BATCHES_PER_PART):
                parts.append([])
                room = PART_BYTES
            parts[-1].append(piece)
            room -= size_bytes
    if len(parts) > 1:
        parts[0] += _empty_updates(updates, parts[0])
    return parts


def send_push(
    shard_map: ShardMap, push: Push, deadline: float | None, done: Callable[[Error | None], None]
) -> None:
    """Send each endpoint its share, as `Endpoint.push` does. `done` gets the worst answer."""
    if len(shard_map.endpoints) == 1:
        shard_map.endpoints[0].push(push, deadline, done)
    else:
        send_shares(shard_map, shares_of(shard_map, push), deadline, done)


def shares_of(shard_map: ShardMap, push: Push) -> dict[int, Push]:
    """By shard, for those that it must go to. Any thread may call it."""
    updates, ticket = push.updates, push.ticket
    if len(shard_map.endpoints) == 1:
        return {0: push}
    if ticket and ticket.pipelined and _are_alike_gradients(updates):
        return dict(enumerate(Push(own, ticket) for own in _split_at_once(shard_map, updates)))
    # Every shard must see each rank's rate, or only some would refuse a step whose rates differ.
    in_step = ticket is not None and ticket.membership is not None
    shares = [
        [
            _share(update, own)
            for update, own in zip(updates, positions, strict=True)
            if len(own) or (in_step and _has_rate_to_agree_on(update))
        ]
        for positions in shard_map.split([update.keys for update in updates])
    ]
    to_all = ticket is not None and ticket.pipelined  # so that each shard can notice a gap
    targets = [shard for shard, share in enumerate(shares) if share or to_all] or [0]
    for shard in targets:
        # A member's ticket names its table already.
        if len(updates) > 1 or not (shares[shard] or (ticket and ticket.membership)):
            shares[shard] += _empty_updates(updates, shares[shard])
    return {shard: Push(shares[shard], ticket) for shard in targets}


def send_shares(
    shard_map: ShardMap,
    shares: dict[int, Push],
    deadline: float | None,
    done: Callable[[Error | None], None],
) -> None:
    ticket = next(iter(shares.values())).ticket
    # A group's other shards may hold the push for long, so one refusal is answer enough.
    collector = ReplyCollector(len(shares), done, fail_fast=bool(ticket and ticket.membership))
    for shard, share in shares.items():
        shard_map.endpoints[shard].push(share, deadline, partial(collector.add, shard))


def _are_alike_gradients(updates: Sequence[Update]) -> bool:
    """Whether they are a trainer's small step on many tables of one dim."""
    if len(updates) < _MANY_TABLES:
        return False
    first, size_bytes = updates[0], 0
    for update in updates:
        values = update.values
        if update.operation is not first.operation or values is None or update.bags is not None:
            return False
        if values.dtype != FLOAT32 or update.table.dim != first.table.dim:
            return False
        size_bytes += values.nbytes
    return first.operation is Operation.GRADIENTS and size_bytes <= PART_BYTES


def _split_at_once(shard_map: ShardMap, updates: Sequence[Update]) -> Iterator[list[Update]]:
    """For each shard, its share of every update, in a few calls of NumPy for all of them."""
    keys = np.concatenate([update.keys for update in updates])
    values = np.concatenate([cast(Array, update.values) for update in updates])
    bounds = list(accumulate([len(update.keys) for update in updates], initial=0))
    for (positions,) in shard_map.split([keys]):
        own, rows = keys.take(positions), values.take(positions, axis=0)
        parts = pairwise(positions.searchsorted(bounds).tolist())
        yield [
            Update(update.table, update.operation, own[start:end], rows[start:end], lr=update.lr)
            for update, (start, end) in zip(updates, parts, strict=True)
        ]


def _has_rate_to_agree_on(update: Update) -> bool:
    return update.operation is Operation.GRADIENTS and update.table.deterministic


def _share(update: Update, positions: Positions) -> Update:
    """Every shard may have a key in every bag. So the gradients of very many are not copied."""
    bags, values = update.bags, update.values
    if bags is None or values is None or values.nbytes <= _COPIED_GRADIENT_BYTES:
        return update.take(positions)
    if len(positions) * values[0].nbytes <= bags.offsets.nbytes:
        return update.take(positions)
    weights = None if bags.weights is None else bags.weights[positions]
    all_bags = Bags(positions.searchsorted(bags.offsets), weights)
    return replace(update, keys=update.keys[positions], bags=all_bags)


def _empty_updates(whole: Sequence[Update], some: Sequence[Update]) -> list[Update]:
    """One for each table that `some` lacks, so that a table that is gone stops all of a call."""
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
        room_bytes = max(PART_BYTES, _ROW_BYTES_PER_MATRIX_BYTE * update.matrix.nbytes)
    elif (
        update.bags is not None and update.values is not None and update.values.nbytes > PART_BYTES
    ):
        cost_bytes += len(update.keys) * update.values[0].nbytes  # a piece may have a bag a key
    if cost_bytes <= room_bytes:
        if len(update.keys):
            yield update.copy(), cost_bytes
        return
    if update.matrix is not None:  # the pieces share it
        update = replace(update, matrix=update.matrix.copy())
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
