"""Reads a table's changes, page by page, through the gateway."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from embedserve.client.session import Session
from embedserve.core.deadline import Deadline
from embedserve.core.errors import InvalidArgument
from embedserve.core.feed import Change, FeedPage, FeedRequest
from embedserve.v1.changes_pb2 import ChangesResponse
from embedserve.wire.messages.changes import decode_pages, encode_request

_LONGEST_WAIT_S = 5.0


def as_cursor(cursor: object) -> str:
    """White space around it is dropped, since a cursor is often kept as a line in a file."""
    if cursor is not None and not (isinstance(cursor, str) and cursor.isascii()):
        raise InvalidArgument(f"cursor must be the text from a change, or None; got {cursor!r}")
    return (cursor or "").strip()


async def read_changes(
    session: Session, request: FeedRequest, follow: bool, timeout_s: float | None
) -> AsyncGenerator[Change, None]:
    """`timeout_s` is for each page. Pages that change nothing are not given."""
    is_first, caught_up = True, False
    while follow or not caught_up:
        deadline = session.deadline(timeout_s)
        wait_s = min(_LONGEST_WAIT_S, deadline.timeout_s / 4) if caught_up else 0
        fetch = partial(_fetch, request, wait_s, not (is_first or caught_up), deadline)
        change, caught_up = await session.on_any_server(fetch, deadline)
        is_first = False
        if change:
            request = request._replace(cursor=change.cursor)
            if change.reset or len(change.keys) or len(change.deleted):
                own = {name: getattr(change, name).copy() for name in ("keys", "rows", "deleted")}
                yield replace(change, **own)


async def _fetch(
    request: FeedRequest, wait_s: float, resume: bool, deadline: Deadline, session: Session
) -> FeedPage:
    await session.require("changes", deadline)
    message = encode_request([request], wait_ms=int(1000 * wait_s), resume=resume)
    return decode_pages(*await session.fetch("Changes", message, ChangesResponse, deadline), 1)[0]
