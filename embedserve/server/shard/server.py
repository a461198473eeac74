"""One shard: its store, its storage, its gRPC server, and the jobs that run beside requests."""

import asyncio
import logging
import secrets
from functools import partial

from prometheus_client import CollectorRegistry, Metric

from embedserve.core.catalog import Catalog, Matrices, TableRef
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import Error, FailedPrecondition, Unavailable
from embedserve.core.reports import GroupStatus, ShardAddress, ShardStatus
from embedserve.engine.changes import Change, Commit, Install
from embedserve.engine.device.interface import Device
from embedserve.engine.index.snapshot_cursor import SnapshotCursor
from embedserve.engine.memory_limit import MemoryLimit, machine_memory_bytes
from embedserve.engine.ordering.groups import GroupKey
from embedserve.engine.ordering.sequencer import Sequencer
from embedserve.engine.storage import ShardStorage
from embedserve.engine.store import Store
from embedserve.engine.table.digest import digest_rows
from embedserve.engine.warm_up import warm_up
from embedserve.server.metrics.engine import ShardMeter
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.server.rpc.grpc_port import RpcServer
from embedserve.server.rpc.method import Door
from embedserve.server.rpc.row_service import row_handlers
from embedserve.server.shard.control import ShardSettings
from embedserve.server.shard.evictor import Evictor
from embedserve.server.shard.report import Reporter
from embedserve.server.shard.rows import ShardRows
from embedserve.server.shard.turns import Turns
from embedserve.wire.addresses import Address

# Of the memory. The rest is for requests, and for the rows that snapshots and scans hold back.
_TABLES_SHARE = 0.75
_SWEEP_PERIOD_S = 0.1
_CHECKPOINT_POLL_S = 0.2
_CHECKPOINT_RETRY_S = 2.0
_log = logging.getLogger(__name__)


class Shard:
    """Implements `ShardControl`. Make one with `start`."""

    def __init__(self, settings: ShardSettings, store: Store, storage: ShardStorage | None) -> None:
        self._settings, self._store, self._storage = settings, store, storage
        self._turns = Turns()
        self._digests = asyncio.Semaphore(2)  # each takes a thread, and holds a cut open
        self._memory = MemoryLimit(store, _memory_limit_bytes(settings, store.device))
        store.dedup.capacity = settings.limits.max_writers
        self._evictor = Evictor(settings, store, self._turns, self._commit)
        self._sequencer = Sequencer(store, self._evictor.commit)
        self._registry = CollectorRegistry()
        self._meter = ShardMeter(self._registry, str(settings.id), store)
        store.measure_with(self._meter)
        self._reporter = Reporter(
            settings.id, store, storage, self._registry, self._meter, self._memory, self._sequencer
        )
        durable = storage.durable if storage else lambda: None
        self._rows = rows = ShardRows(settings, store, self._sequencer, self._turns, durable)
        self._instance = secrets.token_hex(8)
        metrics = RequestMetrics(self._registry, str(settings.id))
        door = Door(settings.access.tokens, settings.limits, metrics, self._instance)
        self._server = RpcServer(row_handlers(rows), settings.access, door)
        self._sweeping = asyncio.create_task(self._keep_sweeping())
        self._bound, self._node = settings.listen, ""
        self._checkpoints = (
            asyncio.create_task(self._keep_checkpoints(storage)) if storage else None
        )

    @classmethod
    async def start(cls, settings: ShardSettings, device: Device, node: str) -> "Shard":
        """Compile, recover and listen. `node` is this machine's address in the cluster."""
        warm_up(device)
        storage = None
        if settings.data_dir:
            place = (settings.data_dir, settings.id, settings.count)
            storage = ShardStorage.open(*place, device, settings.fsync, settings.run)
        shard = cls(settings, storage.store if storage else Store(device), storage)
        try:
            await shard._evictor.sweep()  # what expired while the shard was down is never served
            address = Address(settings.listen.host or node, settings.listen.port)
            shard._bound, shard._node = await shard._server.start(address), node
        except Error:
            await shard.stop()
            raise
        await shard._server.set_healthy(True)
        return shard

    @property
    def halted(self) -> str | None:
        """Why its process must end, if it must: its rows may no longer be those on disk."""
        return self._storage.halted if self._storage else None

    async def address(self) -> ShardAddress:
        host = "" if self._bound.is_wildcard else self._bound.host
        return ShardAddress(host, self._bound.port, self._instance, up=True)

    async def catalog(self) -> tuple[Catalog, Matrices]:
        return await self._turns.take(lambda: (self._store.catalog, self._store.matrices()))

    async def prepare(self, catalog: Catalog, matrices: Matrices, snapshot: str | None) -> None:
        if catalog.version <= self._store.catalog.version:
            raise Unavailable("the catalog has changed meanwhile")
        await self._turns.take(partial(self._memory.check_projections, matrices))
        if snapshot:
            restore = self._durably().prepare_restore
            await asyncio.to_thread(restore, snapshot, catalog, self._turns.from_thread)
        begin = partial(self._store.prepare_tables, Install(catalog, matrices))
        tables = await self._turns.take(begin, heavy=True)
        for table_id in {table_id for table_id, _ in matrices}:
            while not await self._turns.take(tables[table_id].build, heavy=True):
                pass

    async def install(self, catalog: Catalog, matrices: Matrices, *, lost: bool = False) -> None:
        def switch() -> None:
            if catalog.version > self._store.catalog.version:
                self._commit(Install(catalog, matrices))
                self._store.lost |= catalog.by_id.keys() if lost else set()
                self._sequencer.release_orphans()
                self._meter.forget_dropped()

        await self._turns.take(switch, heavy=True)
        await self._sync()

    async def count(self, table: TableDefinition) -> int:
        return await self._turns.take(lambda: len(self._store.table(self._present(table))))

    async def digest(self, table: TableDefinition, with_state: bool) -> int:
        async with self._digests:
            cut = await self._turns.take(
                lambda: self._store.table(self._present(table)).cursor(with_state=with_state)
            )
            return await asyncio.to_thread(self._sum_up, cut)

    async def groups(self, table: TableDefinition) -> list[GroupStatus]:
        return await self._turns.take(partial(self._sequencer.statuses, table.id))

    async def drop_group(self, table: TableDefinition, name: str) -> None:
        drop = partial(self._sequencer.drop_group, GroupKey(table.id, name))
        await self._turns.take(drop, heavy=True)
        await self._sync()

    async def save_snapshot(self, folder: str) -> None:
        await asyncio.to_thread(self._durably().save_snapshot, folder, self._turns.from_thread)

    async def status(self) -> ShardStatus:
        return await self._turns.take(partial(self._reporter.status, self._node))

    async def metrics(self) -> list[Metric]:
        return await self._turns.take(self._reporter.metrics)

    async def stop(self) -> None:
        await self._server.stop()
        self._sweeping.cancel()
        if self._checkpoints:
            self._checkpoints.cancel()
        if self._storage:
            await self._turns.take(self._storage.close, heavy=True)

    def _commit(self, change: Change) -> None:
        if isinstance(change, Commit):
            self._memory.check_push(change.updates)
        if self._storage:
            self._storage.commit(change)
        else:
            self._store.prepare(change)
            self._store.apply(change)

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_PERIOD_S)
            await self._evictor.sweep()
            await self._turns.take(self._rows.scans.end_idle)
            await self._turns.take(self._sequencer.waiting.expire)

    async def _sync(self) -> None:
        if self._storage and (syncing := self._storage.durable()):
            await asyncio.wrap_future(syncing)

    def _present(self, table: TableDefinition) -> TableDefinition:
        return self._store.catalog.resolve(TableRef(table.name, table.id))

    def _durably(self) -> ShardStorage:
        if self._storage is None:
            raise FailedPrecondition("an in-memory shard has no snapshots")
        return self._storage

    def _sum_up(self, cut: SnapshotCursor) -> int:
        total = 0
        try:
            while not cut.finished:
                chunks = self._turns.from_thread(cut.advance)
                total += sum(digest_rows(keys, of["rows"], of.get("state")) for keys, of in chunks)
        finally:
            self._turns.from_thread(cut.abandon)
        return total

    async def _keep_checkpoints(self, storage: ShardStorage) -> None:
        while True:
            await asyncio.sleep(_CHECKPOINT_POLL_S)
            try:
                if storage.checkpoint_due:
                    await asyncio.to_thread(storage.checkpoint, self._turns.from_thread)
            except Exception as fault:
                _log.warning("a snapshot failed: %s", fault, exc_info=not isinstance(fault, Error))
                await asyncio.sleep(_CHECKPOINT_RETRY_S)


def _memory_limit_bytes(settings: ShardSettings, device: Device) -> int:
    """A device that is not the host refuses by itself when it is full."""
    share_bytes = int(_TABLES_SHARE * machine_memory_bytes() / settings.neighbours)
    return settings.limits.max_shard_memory_bytes or (
        share_bytes if device.name == "cpu" else 2**62
    )
