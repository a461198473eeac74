"""Reads a whole table, page by page, through the gateway."""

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
    try:
        while True:
            deadline = session.deadline(timeout_s)
            page, payload = await session.fetch("Scan", request, ScanResponse, deadline)
            request.cursor.CopyFrom(page.next)
            if page.packed_keys.length:
                yield decode_page(page, payload, table.numpy_dtype)[: 3 if state else 2]
            if not page.HasField("next"):
                return
    finally:
        if request.cursor.scan:
            request.abandon = True
            with suppress(Error):  # the shard will time it out
                await session.fetch("Scan", request, ScanResponse, Deadline(_ABANDON_TIMEOUT_S))
