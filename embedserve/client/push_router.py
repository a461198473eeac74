"""Splits pushes into parts and over shards. The client and the gateway both route with it."""

from collections.abc import Callable, Iterator, Sequence

from embedserve.client.patience import as_timeout_ms
from embedserve.client.route import Route, Tally, next_request_id
from embedserve.core.errors import Error, ResourceExhausted
from embedserve.core.hashing import part_of, positions_by_owner, shard_of
from embedserve.core.limits import MAX_BATCHES_A_MESSAGE, MAX_MESSAGE_BYTES, PART_BYTES
from embedserve.core.tickets import Push
from embedserve.core.updates import Update
from embedserve.wire.pushes import encode_push


def split_into_parts(updates: Sequence[Update]) -> list[list[Update]]:
    """At least one part. All updates of a key in a batch stay together, so no rounding changes."""
    parts: list[list[Update]] = [[]]
    room = PART_BYTES
    for update in updates:
        for piece, size_bytes in _pieces(update):
            if parts[-1] and (size_bytes > room or len(parts[-1]) == MAX_BATCHES_A_MESSAGE):
                parts.append([])
                room = PART_BYTES
            parts[-1].append(piece)
            room -= size_bytes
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
        messages.append(
            encode_push(request_id, Push(shares[index], ticket), as_timeout_ms(deadline))
        )
        route[index].pushes.send(request_id, messages[-1], tally.add, deadline)
    return messages


def _pieces(update: Update) -> Iterator[tuple[Update, int]]:
    size_bytes = update.size_bytes
    keyed_bytes = size_bytes if update.matrix is None else update.keys.nbytes
    if keyed_bytes <= PART_BYTES:
        if len(update.keys):
            yield update, size_bytes
        return
    count = -(-keyed_bytes // PART_BYTES)
    for positions in positions_by_owner(part_of(update.keys, count), count):
        piece = update.take(positions)
        if piece.size_bytes > MAX_MESSAGE_BYTES:
            raise ResourceExhausted(
                f"{update.table}: the updates of one key in one batch cannot be split, and are "
                f"over the limit of {MAX_MESSAGE_BYTES} bytes"
            )
        if len(positions):
            yield piece, piece.size_bytes
