"""Reads a whole table, page by page, through the gateway."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress

from embedserve.client.session import Session
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array
from embedserve.core.errors import Error
from embedserve.v1.rows_pb2 import ScanRequest, ScanResponse
from embedserve.wire.messages.scans import decode_page

_ABANDON_TIMEOUT_S = 1.0


async def scan_pages(
    session: Session, table: TableDefinition, projection: str, state: bool, timeout_s: float | None
) -> AsyncGenerator[tuple[Array, ...], None]:
    """`timeout_s` is for each page."""
    ref = {"name": table.name, "id": table.id}
    request = ScanRequest(table=ref, projection=projection, with_state=state)
    request.scan_id, has_ended = secrets.randbits(52) + 1, False
    # A cursor is valid on one server, so all pages come from the one that gave the first.
    source = session

    async def fetch_page(server: Session) -> tuple[ScanResponse, memoryview]:
        nonlocal source
        source = server
        return await server.fetch("Scan", request, ScanResponse, deadline)

    try:
        deadline = session.deadline(timeout_s)
        page, payload = await session.on_any_server(fetch_page, deadline)
        while True:
            request.cursor.CopyFrom(page.next)
            has_ended = not page.HasField("next")
            if page.packed_keys.length:
                yield decode_page(page, payload, table.numpy_dtype)[: 3 if state else 2]
            if has_ended:
                return
            deadline = session.deadline(timeout_s)
            page, payload = await session.retry(lambda: fetch_page(source), deadline)
    finally:
        if not has_ended:  # a request that was cut short may have opened it on a shard
            request.abandon = True
            with suppress(Error):  # the shard will time it out
                await source.fetch("Scan", request, ScanResponse, Deadline(_ABANDON_TIMEOUT_S))
