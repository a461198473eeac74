"""Hands a shard's row requests to its engine.

Most are served on the event loop itself, since a thread's hand-offs would cost more than they do.
A heavy one goes to the worker thread, so that the loop goes on reading requests and answering
pings. While the worker is busy, all others queue behind it, one from each stream. A heavy
lookup comes to it in rounds, so that they do not queue for long.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from embedserve.core.catalog import Catalog
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import Error, Unavailable
from embedserve.core.limits import STREAM_BACKLOG_BYTES
from embedserve.core.reads import Read, Result
from embedserve.core.tickets import Push
from embedserve.engine.shard import ShardEngine
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.server.rpc.large_reads import (
    LARGE_REQUEST_BYTES,
    decoded,
    estimated_bytes,
    held_bytes,
    is_light,
    replies_to,
)
from embedserve.server.rpc.method import HEAVY_BYTES, Answer, Deferred, too_late
from embedserve.server.shard.lookup_plan import LookupPlan, read_unplanned
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.lookups import LookupFields, decode_lookup
from embedserve.wire.messages.pushes import PushFields, decode_push
from embedserve.wire.messages.replies import encode_id
from embedserve.wire.messages.scans import decode_scan, encode_page

T = TypeVar("T")

_KEY_BYTES = 64  # what a key's place in the index costs, as bytes moved
_MULTIPLICATIONS_PER_BYTE = 8
_ATTEMPTS = 3


class ShardRows:
    def __init__(self, engine: ShardEngine, metrics: RequestMetrics) -> None:
        self._engine, self._limits, self._metrics = engine, engine.settings.limits, metrics
        self._worker = ThreadPoolExecutor(1, "embedserve-worker")
        self._jobs: set[Future[Any]] = set()  # that the worker has or will have

    def push(self, request: PushFields, payload: memoryview, deadline: float | None) -> Answer:
        engine, most = self._engine, self._limits.max_message_bytes
        if not self._jobs and request.tensor_bytes < HEAVY_BYTES:
            with engine.lock:
                push = decode_push(request, payload, engine.resolve, most)
                if _cost_bytes(push) < HEAVY_BYTES:
                    return self._apply(request.id, push)
        return self._on_worker(
            lambda: self._apply(request.id, decode_push(request, payload, engine.resolve, most)),
            deadline,
        )

    def look_up(
        self,
        request: LookupFields,
        payload: memoryview,
        deadline: float | None,
        streamed: bool = True,
    ) -> Answer:
        engine = self._engine
        plan: LookupPlan | None = request.plan
        is_large = request.tensor_bytes > LARGE_REQUEST_BYTES
        if not (self._jobs or is_large):
            with engine.lock:
                if (
                    plan
                    and plan.catalog is engine.store.catalog
                    and plan.payload_bytes == len(payload)
                ):
                    return plan.serve(engine, payload)
                reads = self._decode_reads(request, payload)
                if is_light(reads):
                    return self._read_and_plan(request, reads, len(payload), streamed)
        if is_large:
            size_bytes = estimated_bytes(request, engine.resolve, self._limits.max_reply_bytes)
        else:
            size_bytes = held_bytes(self._decode_reads(request, payload))
        # A few of a stream's may be under way, so that one of them does not hold up the rest.
        backlog_bytes = max(size_bytes, STREAM_BACKLOG_BYTES // 4)
        answer = self._read_on_worker(request, payload, deadline, streamed)
        return Deferred(answer, backlog_bytes, size_bytes)

    def scan(self, request: rows_pb2.ScanRequest, _: memoryview, deadline: float | None) -> Answer:
        return self._on_worker(
            lambda: [encode_page(self._engine.scan(decode_scan(request)))], deadline
        )

    def _decode_reads(self, request: LookupFields, payload: memoryview) -> list[Read]:
        return decode_lookup(request, payload, self._engine.resolve, self._limits.max_reply_bytes)

    async def _read_on_worker(
        self, request: LookupFields, payload: memoryview, deadline: float | None, streamed: bool
    ) -> Answer:
        """It begins again if a table's rows or projection are replaced between two rounds."""
        engine = self._engine

        def read(catalog: Catalog, reads: Sequence[Read], some: Sequence[Read]) -> list[Result]:
            if engine.store.catalog is not catalog:
                for fields, whole in zip(request.reads, reads, strict=True):
                    if _basis(engine.resolve(fields.table), whole) != _basis(whole.table, whole):
                        raise _ReplacedError
            return engine.read(some)

        def read_some(*given: Any) -> Awaitable[list[Result]]:
            return self._submit(partial(read, *given), deadline)

        for _ in range(_ATTEMPTS):
            catalog = engine.store.catalog
            reads = await decoded(request, partial(self._decode_reads, request, payload))
            with suppress(_ReplacedError):
                rounds = partial(read_some, catalog, reads)
                return await replies_to(request.id, reads, rounds, streamed=streamed)
        raise Unavailable(f"a lookup's tables were replaced {_ATTEMPTS} times while it was served")

    def _read_and_plan(
        self, request: LookupFields, reads: list[Read], payload_bytes: int, streamed: bool
    ) -> Answer:
        """A shape gets its plan when it comes a second time, since many never do."""
        replies = read_unplanned(self._engine, request.id, reads, streamed=streamed)
        if request.is_known:
            request.plan = LookupPlan.of(self._engine, request, reads, payload_bytes)
        request.is_known = True
        return replies

    def _apply(self, request_id: int, push: Push) -> Answer:
        held = self._engine.push(push)
        if (held is None or (held.done() and not held.exception())) and not self._engine.durable():
            return [[encode_id(request_id)]]
        return Deferred(self._acknowledge(request_id, held), None if held else 0)

    async def _acknowledge(self, request_id: int, held: "Future[None] | None") -> Answer:
        if held:
            await asyncio.wrap_future(held)
        try:
            if syncing := self._engine.durable():
                await asyncio.wrap_future(syncing)
        except Error as error:
            error.maybe_applied = True
            raise
        return [[encode_id(request_id)]]

    def _on_worker(self, work: Callable[[], Answer], deadline: float | None) -> Answer:
        # As a whole backlog, so that its stream begins nothing else meanwhile.
        return Deferred(self._submit(work, deadline), STREAM_BACKLOG_BYTES)

    def _submit(self, work: Callable[[], T], deadline: float | None) -> Awaitable[T]:
        def run() -> T:
            with self._engine.lock:
                began_s = time.monotonic()
                if deadline is not None and began_s > deadline:
                    raise too_late()
                try:
                    return work()
                finally:
                    self._metrics.worker_busy_s += time.monotonic() - began_s

        job = self._worker.submit(run)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return asyncio.wrap_future(job)


class _ReplacedError(Exception):
    pass


def _basis(table: TableDefinition, read: Read) -> tuple[int, ...]:
    """What must not change within one reply."""
    projection = table.projection(read.projection).version if read.projection else 0
    return table.id, table.restored_version, projection


def _cost_bytes(push: Push) -> int:
    cost_bytes = 0
    for update in push.updates:
        table, columns = update.table, 0 if update.matrix is None else update.table.dim
        for projection in table.projections:
            columns += projection.dim
        cost_bytes += len(update.keys) * (
            _KEY_BYTES + table.dim * (4 + columns // _MULTIPLICATIONS_PER_BYTE)
        )
    member = push.ticket and push.ticket.membership
    if member and member.table.deterministic:
        return HEAVY_BYTES  # it may set off many steps of every member
    return cost_bytes
