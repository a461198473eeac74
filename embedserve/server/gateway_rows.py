"""The gateway's hot path: check a call whole, then route it as the Python client would."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from embedserve.client.patience import Patience
from embedserve.client.push_router import send_push
from embedserve.client.read_router import read_rows
from embedserve.client.route import RETRYABLE
from embedserve.client.runtime import Runtime
from embedserve.core.catalog import TableRef
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import Error, FailedPrecondition
from embedserve.core.reads import Read
from embedserve.server.coordinator import Coordinator
from embedserve.server.row_service import acknowledgement
from embedserve.server.streams import Answer, Later
from embedserve.v1 import rows_pb2
from embedserve.wire.lookups import decode_lookup, encode_replies
from embedserve.wire.pushes import decode_push
from embedserve.wire.transport import PATHS

# Long enough for a change of the catalog to reach every shard.
_SETTLING_S = 2.0
_PAGE_TIMEOUT_S = 60.0


class GatewayRows:
    """Keeps no state of a push: its ticket goes through, and its sender retries."""

    def __init__(self, coordinator: Coordinator, runtime: Runtime) -> None:
        self._coordinator, self._seats, self._runtime = coordinator, coordinator.seats, runtime

    async def push(self, request: rows_pb2.PushRequest, payload: memoryview) -> Answer:
        push = decode_push(request, payload, self._as_named)
        answered: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        send_push(self._seats.route, push, lambda error: _resolve(answered, error))
        waits_for_group = push.ticket and push.ticket.membership
        return Later(
            _acknowledge(answered, acknowledgement(request)),
            None if waits_for_group else push.size_bytes,
        )

    async def look_up(
        self, request: rows_pb2.LookupRequest, payload: memoryview, *, streamed: bool
    ) -> Answer:
        reads = decode_lookup(request, payload, self._coordinator.resolve)
        size_bytes = sum(read.touched_bytes for read in reads)
        return Later(self._read(request, payload, reads, streamed), size_bytes)

    async def scan(self, request: rows_pb2.ScanRequest, _: memoryview) -> Answer:
        route, shard = self._seats.route, request.cursor.shard
        if shard >= len(route):
            raise FailedPrecondition("the scan's cursor is from another number of shards")
        data = request.SerializeToString()
        return [await route[shard].channel.call(PATHS["Scan"], data, _PAGE_TIMEOUT_S)]

    async def _read(
        self,
        request: rows_pb2.LookupRequest,
        payload: memoryview,
        reads: list[Read],
        streamed: bool,
    ) -> Sequence[bytes]:
        # Every shard is asked for one version, so no result mixes two matrices, or two restores.
        patience = Patience(_SETTLING_S)
        while True:
            try:
                results = await read_rows(self._runtime, self._seats.route, reads, None)
                return list(encode_replies(request, reads, results, streamed=streamed))
            except RETRYABLE:
                if not self._seats.all_up or (pause_s := patience.next_pause_s()) is None:
                    raise
            await asyncio.sleep(pause_s)
            reads = decode_lookup(request, payload, self._coordinator.resolve)

    def _as_named(self, ref: TableRef) -> TableDefinition:
        """A push that names no version must not be refused by some shards for having one."""
        table = self._coordinator.resolve(ref)
        return table if ref.version else replace(table, version=0)


def _resolve(answered: asyncio.Future[Error | None], error: Error | None) -> None:
    if not answered.done():
        answered.set_result(error)


async def _acknowledge(
    answered: asyncio.Future[Error | None], reply: Sequence[bytes]
) -> Sequence[bytes]:
    if error := await answered:
        raise error
    return reply
