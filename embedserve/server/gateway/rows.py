"""The gateway's hot path: check a call whole, then route it as the Python client would."""

import asyncio
from dataclasses import replace

from embedserve.core.deadline import Backoff, Deadline
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.errors import Error, StaleTable, Unavailable
from embedserve.core.limits import MAX_WAITING_BYTES
from embedserve.core.reads import Read
from embedserve.routing.pushes import send_push
from embedserve.routing.reads import read_rows
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.routes import Routes
from embedserve.server.rpc.context import Budget, ServerContext
from embedserve.server.rpc.method import OVERHEAD_BYTES, Answer, Deferred
from embedserve.v1 import rows_pb2
from embedserve.wire.addresses import PATHS
from embedserve.wire.messages.lookups import LookupFields, decode_lookup
from embedserve.wire.messages.pushes import decode_push
from embedserve.wire.messages.replies import encode_id, encode_replies

# Long enough for a change of the catalog to reach every shard.
_SETTLING_S = 2.0
_PAGE_TIMEOUT_S = 60.0


class GatewayRows:
    """Keeps no state of a push: its ticket goes through, and its sender retries."""

    def __init__(self, coordinator: Coordinator, routes: Routes, context: ServerContext) -> None:
        self._coordinator, self._routes = coordinator, routes
        self._limits, self._memory = context.limits, context.memory
        # Groups' batches, which the shards' waiting rooms bound once they get there.
        waiting_bytes = 2 * MAX_WAITING_BYTES * len(coordinator.shards)
        self._waiting = Budget("max_bytes_in_flight", waiting_bytes)

    def push(
        self, request: rows_pb2.PushRequest, payload: memoryview, deadline: float | None
    ) -> Answer:
        push = decode_push(request, payload, self._as_named, self._limits.max_message_bytes)
        shard_map, size_bytes, request_id = self._routes.shard_map, push.size_bytes, request.id
        waiting_bytes = size_bytes + OVERHEAD_BYTES if push.ticket and push.ticket.membership else 0
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        deferred = Deferred(answer, None if waiting_bytes else size_bytes)
        if waiting_bytes:
            self._waiting.take(waiting_bytes)

        def done(error: Error | None) -> None:
            nonlocal waiting_bytes
            self._waiting.release(waiting_bytes)
            waiting_bytes = 0
            if not answer.done():
                answer.set_exception(error) if error else answer.set_result(
                    [[encode_id(request_id)]]
                )

        send_push(shard_map, push, deadline, done)
        return deferred

    def look_up(
        self,
        request: LookupFields,
        payload: memoryview,
        deadline: float | None,
        streamed: bool = True,
    ) -> Answer:
        reads = self._decode_reads(request, payload)
        size_bytes = sum(read.touched_bytes for read in reads)
        return Deferred(self._read(request, payload, reads, deadline, streamed), size_bytes)

    def scan(self, request: rows_pb2.ScanRequest, _: memoryview, deadline: float | None) -> Answer:
        channel = self._routes.channel(request.cursor.shard)

        async def page() -> Answer:
            return [
                [await channel.call(PATHS["Scan"], request.SerializeToString(), _PAGE_TIMEOUT_S)]
            ]

        return Deferred(page(), 0)

    async def _read(
        self,
        request: LookupFields,
        payload: memoryview,
        reads: list[Read],
        deadline: float | None,
        streamed: bool,
    ) -> Answer:
        # Every shard is asked for one version, so no result mixes two matrices, or two restores.
        routes, settling, backoff = self._routes, Deadline(_SETTLING_S), Backoff()
        while True:
            try:
                with self._memory.holding(sum(read.touched_bytes for read in reads)):
                    results = await read_rows(routes.runtime, routes.shard_map, reads, deadline)
                    return encode_replies(request.id, reads, results, streamed=streamed)
            except (StaleTable, Unavailable):
                pause_s = backoff.next_pause_s(settling.left_s)
                if pause_s is None or not self._coordinator.shards.all_up:
                    raise
            await asyncio.sleep(pause_s)
            reads = self._decode_reads(request, payload)

    def _decode_reads(self, request: LookupFields, payload: memoryview) -> list[Read]:
        resolve = self._coordinator.resolve
        return decode_lookup(request, payload, resolve, self._limits.max_reply_bytes)

    def _as_named(self, ref: TableRef) -> TableDefinition:
        """A push that names no version must not be refused by some shards for having one."""
        table = self._coordinator.resolve(ref)
        return table if ref.version else replace(table, version=0)
