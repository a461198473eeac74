"""The gateway's hot path: check a call whole, then route it as the Python client would."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import replace
from functools import partial

from embedserve.core.deadline import Backoff, Deadline
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.errors import Error, StaleTable, TooStale, Unavailable
from embedserve.core.limits import MAX_WAITING_BYTES, STREAM_BACKLOG_BYTES
from embedserve.core.reads import Read
from embedserve.core.tickets import Push
from embedserve.routing.pushes import send_shares, shares_of
from embedserve.routing.reads import read_rows
from embedserve.routing.remote import limit_staleness
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.routes import Routes
from embedserve.server.rpc.context import Budget, ServerContext
from embedserve.server.rpc.large_reads import (
    LARGE_REQUEST_BYTES,
    decoded,
    estimated_bytes,
    held_bytes,
    replies_to,
)
from embedserve.server.rpc.method import HEAVY_BYTES, OVERHEAD_BYTES, Answer, Deferred
from embedserve.v1 import rows_pb2
from embedserve.wire.addresses import PATHS
from embedserve.wire.messages.lookups import LookupFields, decode_lookup
from embedserve.wire.messages.pushes import PushFields, decode_push
from embedserve.wire.messages.replies import encode_id

# Long enough for a change of the catalog to reach every shard.
_SETTLING_S = 2.0
_PAGE_TIMEOUT_S = 60.0


class GatewayRows:
    """Keeps no state of a push: its ticket goes through, and its sender retries."""

    def __init__(self, coordinator: Coordinator, routes: Routes, context: ServerContext) -> None:
        self._coordinator, self._routes = coordinator, routes
        self._limits = context.limits
        # Bounds the batches of writer groups, with room for all that the shards may hold.
        waiting_bytes = 2 * MAX_WAITING_BYTES * len(coordinator.shards)
        self._waiting = Budget("max_bytes_in_flight", waiting_bytes)

    def push(self, request: PushFields, payload: memoryview, deadline: float | None) -> Answer:
        shard_map, most = self._routes.shard_map, self._limits.max_message_bytes

        def share_out() -> tuple[Push, dict[int, Push]]:
            push = decode_push(request, payload, self._as_named, most)
            return push, shares_of(shard_map, push)

        async def share_out_on_a_thread() -> Answer:
            return self._send(request.id, *await asyncio.to_thread(share_out), deadline)

        if request.tensor_bytes < HEAVY_BYTES:
            return self._send(request.id, *share_out(), deadline)
        # It fills the stream's backlog, so that no later push of that stream overtakes it.
        copied_bytes = 2 * min(request.tensor_bytes, most)
        return Deferred(share_out_on_a_thread(), STREAM_BACKLOG_BYTES, copied_bytes)

    def look_up(
        self,
        request: LookupFields,
        payload: memoryview,
        deadline: float | None,
        streamed: bool = True,
    ) -> Answer:
        if request.tensor_bytes > LARGE_REQUEST_BYTES:
            resolve, most = self._coordinator.resolve, self._limits.max_reply_bytes
            reads, size_bytes = None, estimated_bytes(request, resolve, most)
        else:
            reads = self._decode_reads(request, payload)
            size_bytes = held_bytes(reads)
        answer = self._read(request, payload, reads, deadline, streamed)
        return Deferred(answer, size_bytes, size_bytes)

    def scan(self, request: rows_pb2.ScanRequest, _: memoryview, deadline: float | None) -> Answer:
        channel = self._routes.channel(request.cursor.shard)

        # Without an id, a caller who misses the first page cannot end its scan. The gateway then
        # does.
        is_unnamed = not (request.scan_id or request.cursor.scan or request.abandon)
        if is_unnamed:
            request.scan_id = secrets.randbits(52) + 1

        async def call() -> bytes:
            return await channel.call(PATHS["Scan"], request.SerializeToString(), _PAGE_TIMEOUT_S)

        async def abandon() -> None:
            request.abandon = True
            with suppress(Error):  # the shard will time it out
                await call()

        async def page() -> Answer:
            try:
                return [[await call()]]
            except BaseException:
                if is_unnamed:
                    self._routes.runtime.spawn(abandon())
                raise

        return Deferred(page(), 0)

    def _send(
        self, request_id: int, push: Push, shares: dict[int, Push], deadline: float | None
    ) -> Answer:
        size_bytes = push.size_bytes
        waiting_bytes = size_bytes + OVERHEAD_BYTES if push.ticket and push.ticket.membership else 0
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        deferred = Deferred(answer, None if waiting_bytes else size_bytes, size_bytes)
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

        send_shares(self._routes.shard_map, shares, deadline, done)
        return deferred

    async def _read(
        self,
        request: LookupFields,
        payload: memoryview,
        reads: list[Read] | None,
        deadline: float | None,
        streamed: bool,
    ) -> Answer:
        # Every shard is asked for one version, so no result mixes two matrices, or two restores.
        routes, settling, backoff = self._routes, None, Backoff()
        while True:
            reads = reads or await decoded(request, partial(self._decode_reads, request, payload))
            try:
                shard_map = limit_staleness(routes.shard_map, request.max_staleness_s)
                read_some = partial(read_rows, routes.runtime, shard_map, deadline=deadline)
                return await replies_to(request.id, reads, read_some, streamed=streamed)
            except TooStale:  # at once, so that the caller can ask another server
                raise
            except (StaleTable, Unavailable):
                settling = settling or Deadline(_SETTLING_S)
                pause_s = backoff.next_pause_s(settling.left_s)
                if pause_s is None or not self._coordinator.shards.all_up:
                    raise
            await asyncio.sleep(pause_s)
            reads = None

    def _decode_reads(self, request: LookupFields, payload: memoryview) -> list[Read]:
        resolve = self._coordinator.resolve
        return decode_lookup(request, payload, resolve, self._limits.max_reply_bytes)

    def _as_named(self, ref: TableRef) -> TableDefinition:
        """The table, with version 0 unless the caller gave one.

        Otherwise a concurrent alter would make some shards refuse a push that asked for no version.
        """
        table = self._coordinator.resolve(ref)
        return table if ref.version else replace(table, version=0)
