"""The gateway's hot path: check a call whole, then route it as the Python client would."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from embedserve.core.catalog import TableRef
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import Error, FailedPrecondition, StaleTable, Unavailable
from embedserve.core.limits import MAX_WAITING_BYTES
from embedserve.core.reads import Read
from embedserve.routing.pushes import send_push
from embedserve.routing.reads import read_rows
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.rpc import budget as admission
from embedserve.server.rpc.budget import Budget
from embedserve.server.rpc.method import Door
from embedserve.server.rpc.row_service import acknowledgement
from embedserve.server.rpc.stream import OVERHEAD_BYTES, Answer, Later
from embedserve.v1 import rows_pb2
from embedserve.wire.addresses import PATHS
from embedserve.wire.messages.lookups import decode_lookup, encode_replies
from embedserve.wire.messages.pushes import decode_push
from embedserve.wire.runtime.interface import Runtime

# Long enough for a change of the catalog to reach every shard.
_SETTLING_S = 2.0
_PAGE_TIMEOUT_S = 60.0


class GatewayRows:
    """Keeps no state of a push: its ticket goes through, and its sender retries."""

    def __init__(self, coordinator: Coordinator, runtime: Runtime, door: Door) -> None:
        self._coordinator, self._seats, self._runtime = coordinator, coordinator.seats, runtime
        self._limits, self._memory = door.limits, door.memory
        # Groups' batches, which the shards' waiting rooms bound once they get there.
        waiting_bytes = 2 * MAX_WAITING_BYTES * len(list(self._seats))
        self._waiting = Budget("max_bytes_in_flight", waiting_bytes)

    async def push(self, request: rows_pb2.PushRequest, payload: memoryview) -> Answer:
        push = decode_push(request, payload, self._as_named, self._limits.max_message_bytes)
        route, size_bytes = self._seats.route, push.size_bytes
        waiting_bytes = size_bytes + OVERHEAD_BYTES if push.ticket and push.ticket.membership else 0
        if waiting_bytes:
            self._waiting.take(waiting_bytes)
        answered: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()

        def done(error: Error | None) -> None:
            self._waiting.release(waiting_bytes)
            if not answered.done():
                answered.set_result(error)

        send_push(route, push, done, admission.deadline.get())
        reply = _acknowledge(answered, acknowledgement(request))
        return Later(reply, None if waiting_bytes else size_bytes)

    async def look_up(
        self, request: rows_pb2.LookupRequest, payload: memoryview, *, streamed: bool
    ) -> Answer:
        reads = self._decode_reads(request, payload)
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
        patience, deadline = Deadline(_SETTLING_S), admission.deadline.get()
        while True:
            try:
                with self._memory.holding(sum(read.touched_bytes for read in reads)):
                    results = await read_rows(self._runtime, self._seats.route, reads, deadline)
                    return encode_replies(request.id, reads, results, streamed=streamed)
            except (StaleTable, Unavailable):
                if not self._seats.all_up or (pause_s := patience.next_pause_s()) is None:
                    raise
            await asyncio.sleep(pause_s)
            reads = self._decode_reads(request, payload)

    def _decode_reads(self, request: rows_pb2.LookupRequest, payload: memoryview) -> list[Read]:
        resolve = self._coordinator.resolve
        return decode_lookup(request, payload, resolve, self._limits.max_reply_bytes)

    def _as_named(self, ref: TableRef) -> TableDefinition:
        """A push that names no version must not be refused by some shards for having one."""
        table = self._coordinator.resolve(ref)
        return table if ref.version else replace(table, version=0)


async def _acknowledge(
    answered: asyncio.Future[Error | None], reply: Sequence[bytes]
) -> Sequence[bytes]:
    if error := await answered:
        raise error
    return reply
