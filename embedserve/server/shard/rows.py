"""A shard's hot path: check, order, log, apply, acknowledge."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from embedserve.core.catalog import TableRef
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import Error, InvalidArgument, Unavailable
from embedserve.core.limits import MIB
from embedserve.core.reads import Read
from embedserve.core.tickets import Push
from embedserve.core.updates import Update
from embedserve.engine.index.hashing import first_foreign
from embedserve.engine.ordering.sequencer import Sequencer
from embedserve.engine.store import Store
from embedserve.server.rpc import budget as admission
from embedserve.server.rpc.row_service import acknowledgement
from embedserve.server.rpc.stream import Answer, Later
from embedserve.server.shard.control import ShardSettings
from embedserve.server.shard.scans import Scans
from embedserve.server.shard.turns import Turns
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.lookups import decode_lookup, encode_replies
from embedserve.wire.messages.pushes import decode_push

# About half a millisecond of kernels. Below it, a thread's hand-offs cost more than they free.
_HEAVY_BYTES = 2 * MIB
_MULTIPLICATIONS_PER_BYTE = 8


class ShardRows:
    """`durable` gives a future if what has been committed may not be acknowledged yet."""

    def __init__(
        self,
        settings: ShardSettings,
        store: Store,
        sequencer: Sequencer,
        turns: Turns,
        durable: Callable[[], Future[None] | None],
    ) -> None:
        self._settings, self._store, self._sequencer = settings, store, sequencer
        self._turns, self._durable = turns, durable
        self.scans = Scans(settings, store)

    async def push(self, request: rows_pb2.PushRequest, payload: memoryview) -> Answer:
        catalog, deadline = self._store.catalog, admission.deadline.get()
        push = self._decode_push(request, payload)

        def submit() -> Future[None] | None:
            admission.check_in_time(deadline)
            unchanged = self._store.catalog is catalog
            return self._sequencer.submit(
                push if unchanged else self._decode_push(request, payload)
            )

        held = await self._turns.take(submit, heavy=_is_heavy(push))
        if held is None and self._durable() is None:
            return acknowledgement(request)
        return Later(self._acknowledge(held, acknowledgement(request)), None if held else 0)

    async def look_up(
        self, request: rows_pb2.LookupRequest, payload: memoryview, *, streamed: bool
    ) -> Answer:
        catalog, deadline = self._store.catalog, admission.deadline.get()
        decoded = self._decode_reads(request, payload)

        def answer() -> Answer:
            admission.check_in_time(deadline)
            unchanged = self._store.catalog is catalog
            reads = decoded if unchanged else self._decode_reads(request, payload)
            results = [self._store.table(read.table).read(read) for read in reads]
            return encode_replies(request.id, reads, results, streamed=streamed)

        reply_bytes = sum(read.touched_bytes for read in decoded)
        return await self._turns.take(answer, heavy=reply_bytes > _HEAVY_BYTES)

    async def scan(self, request: rows_pb2.ScanRequest, _: memoryview) -> Answer:
        return [await self._turns.take(lambda: self.scans.page(request), heavy=True)]

    async def _acknowledge(
        self, held: Future[None] | None, reply: Sequence[bytes]
    ) -> Sequence[bytes]:
        if held:
            await asyncio.wrap_future(held)
        try:
            if syncing := self._durable():
                await asyncio.wrap_future(syncing)
        except Error as error:
            error.maybe_applied = True
            raise
        return reply

    def _decode_push(self, request: rows_pb2.PushRequest, payload: memoryview) -> Push:
        push = decode_push(request, payload, self._resolve, self._settings.limits.max_message_bytes)
        self._check_owned(push.updates)
        return push

    def _decode_reads(self, request: rows_pb2.LookupRequest, payload: memoryview) -> list[Read]:
        reads = decode_lookup(
            request, payload, self._resolve, self._settings.limits.max_reply_bytes
        )
        self._check_owned(reads)
        return reads

    def _resolve(self, ref: TableRef) -> TableDefinition:
        catalog = self._store.catalog
        if ref.id > catalog.last_id:
            raise Unavailable(f"table {ref.name!r} has not arrived at this shard yet")
        return catalog.resolve(ref)

    def _check_owned(self, batches: Sequence[Update | Read]) -> None:
        shard, shard_count = self._settings.id, self._settings.count
        for batch in batches if shard_count > 1 else ():
            if (at := first_foreign(batch.keys, shard, shard_count)) >= 0:
                raise InvalidArgument(
                    f"{batch.table}: keys[{at}] is {batch.keys[at]}, which does not belong to "
                    f"shard {shard} of {shard_count}"
                )


def _is_heavy(push: Push) -> bool:
    if push.ticket and push.ticket.membership:
        return True  # it may set off every member's batch
    cost_bytes = 0
    for update in push.updates:
        table = update.table
        columns = sum(p.dim for p in table.projections) + table.dim * (update.matrix is not None)
        cost_bytes += len(update.keys) * table.dim * (4 + columns // _MULTIPLICATIONS_PER_BYTE)
    return cost_bytes > _HEAVY_BYTES
