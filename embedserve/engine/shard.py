"""One shard, on core types: read, push, and change the catalog.

A push goes check, order, log, apply. The caller checks it against `catalog`, the sequencer orders
it, and `commit` does the rest. One lock guards all state. A request holds it from start to end, and
a long job takes it for one short step at a time.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from embedserve.core.catalog import Catalog, CatalogChange, Matrices
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.dtypes import Array
from embedserve.core.errors import (
    FailedPrecondition,
    InvalidArgument,
    Overloaded,
    ResourceExhausted,
    Unavailable,
)
from embedserve.core.reads import Read, Result
from embedserve.core.reports import GroupStatus, ShardStatus
from embedserve.core.scans import Page, ScanRequest
from embedserve.core.tickets import Push
from embedserve.core.updates import REMOVALS, Update
from embedserve.engine.changes import Change, Commit, Install
from embedserve.engine.device.interface import Device
from embedserve.engine.index.hashing import first_foreign
from embedserve.engine.memory_limit import MemoryLimit, limit_bytes_for
from embedserve.engine.meter import Meter
from embedserve.engine.ordering.groups import GroupKey
from embedserve.engine.ordering.sequencer import Sequencer
from embedserve.engine.scans import Scans
from embedserve.engine.settings import EngineSettings
from embedserve.engine.storage.jobs import directly
from embedserve.engine.storage.shard_storage import ShardStorage
from embedserve.engine.store import Store
from embedserve.engine.table.digest import digest_rows
from embedserve.engine.table.table import Table
from embedserve.engine.upkeep import Upkeep

T = TypeVar("T")

_COMPACTION_HINT_S = 0.1
# Python's locks are not fair, so a job pauses after each step for a waiting request to get in.
_PAUSE_AFTER_STEP_S = 0.000_1


class ShardEngine:
    """Any thread may call it. Hold `lock` from `resolve` to the end of `read` or `push`."""

    def __init__(
        self, settings: EngineSettings, store: Store, storage: ShardStorage | None
    ) -> None:
        self.settings, self.store, self.storage = settings, store, storage
        self.lock = threading.RLock()
        self.memory = MemoryLimit(store, limit_bytes_for(settings, store.device.name))
        self.sequencer = Sequencer(store, self._commit_and_evict, settings.limits.max_writers)
        self.scans = Scans(store, settings.shard, settings.shard_count)
        self._upkeep = Upkeep(store, settings, self.memory, self.commit)
        store.dedup.capacity = settings.limits.max_writers
        store.measure_with(Meter())  # a new one, since what recovery replayed is not traffic

    @classmethod
    def open(cls, settings: EngineSettings, device: Device) -> "ShardEngine":
        """An empty engine, or one that has recovered what its folder holds."""
        if settings.data_dir is None:
            return cls(settings, Store(device), None)
        place = (settings.data_dir, settings.shard, settings.shard_count)
        storage = ShardStorage.open(*place, device, settings.fsync, settings.run)
        engine = cls(settings, storage.store, storage)
        engine._upkeep.evict_due(directly)  # what expired while it was down is never served
        return engine

    def close(self) -> None:
        """Sync and unlock. Raises if acknowledged writes could not be synced."""
        if self.storage:
            with self.lock:
                self.storage.close()

    # Rows.

    def resolve(self, ref: TableRef) -> TableDefinition:
        catalog = self.store.catalog
        if ref.id > catalog.last_id:
            raise Unavailable(f"table {ref.name!r} has not arrived at this shard yet")
        return catalog.resolve(ref)

    def read(self, reads: Sequence[Read]) -> list[Result]:
        """A result for each read, in arrays of the caller's own."""
        if self.settings.shard_count > 1:
            self._check_owned(reads)
        table, device = self.store.table, self.store.device
        if device.is_remote:
            with device.batch():
                return [table(read.table).read(read) for read in reads]
        return [table(read.table).read(read) for read in reads]

    def read_into(self, reads: Sequence[Read], out: Array) -> None:
        """For reads that `can_read_into`: their rows' bytes, in turn, fill the flat uint8 `out`."""
        if self.settings.shard_count > 1:
            self._check_owned(reads)
        table, end = self.store.table, 0
        for read in reads:
            start, end = end, end + read.row_count * read.dim * read.dtype.itemsize
            table(read.table).read_into(read, out[start:end])

    def push(self, push: Push) -> "Future[None] | None":
        """Apply it once, or raise and apply none of it. Acknowledge it after `durable`.

        Gives a future if it waits for its group's step; its arrays must not change until then.
        """
        if self.settings.shard_count > 1:
            self._check_owned(push.updates)
        return self.sequencer.submit(push)

    def commit(self, change: Change) -> None:
        """The one way to change the store. If it raises, the change is not made.

        All that can fail comes before the log, so that whatever is logged can be applied.
        """
        store, storage = self.store, self.storage
        if isinstance(change, Commit):
            self.memory.check_push(change.updates)
        store.reserve(change)
        if storage:
            storage.log(change)
        try:
            store.apply(change)
        except BaseException as fault:
            if storage:
                raise storage.halt(fault) from fault
            raise

    def durable(self) -> "Future[None] | None":
        """None if all that was committed may be acknowledged now; else what to wait for."""
        return self.storage.durable() if self.storage else None

    def scan(self, request: ScanRequest) -> Page:
        with self.lock:
            return self.scans.page(request)

    # The catalog.

    def catalog(self) -> tuple[Catalog, Matrices]:
        with self.lock:
            return self.store.catalog, self.store.matrices()

    def prepare(
        self, later: Catalog | CatalogChange, matrices: Matrices, snapshot: str | None
    ) -> None:
        """Do the slow or fallible part of an install, while serving the present catalog.

        `install` or `abort` must follow, also if this raises.
        """
        with self.lock:
            if later.version <= self.store.catalog.version:
                raise Unavailable("the catalog has changed meanwhile")
            catalog = self._whole(later)
            self.abort()
            self.sequencer.switching = self._check_modes(catalog)
        if snapshot:
            self._stored().prepare_restore(snapshot, catalog, self.step, self.memory.check_rows)
        with self.lock:
            self.memory.check_projections(matrices)
            tables = self.store.prepare_tables(Install(catalog, matrices))
        for table_id in {table_id for table_id, _ in matrices}:
            while not self.step(tables[table_id].build):
                pass

    def install(
        self, later: Catalog | CatalogChange, matrices: Matrices, *, lost: bool = False
    ) -> None:
        """Switch to a later catalog, durably. If `lost`, its tables had rows here that are gone."""
        store = self.store
        with self.lock:
            if later.version > store.catalog.version:
                catalog = self._whole(later)
                if self.settings.shard == 0:  # it decides, and may have restarted since `prepare`
                    self._check_modes(catalog)
                changed = catalog.since(store.catalog).changed
                self.commit(Install(catalog, matrices))
                if lost:
                    store.lost.update(catalog.by_id)
                self.sequencer.switching = frozenset()
                self.sequencer.release_orphans()
                self._upkeep.adopt(store.tables[table.id] for table in changed)
        self._sync()

    def abort(self) -> None:
        """Undo `prepare`, once it is sure that shard 0 has not installed that catalog."""
        with self.lock:
            self.store.discard_prepared()
            self.sequencer.switching = frozenset()
            if self.storage:
                self.storage.discard_restore()

    # Whole tables, and their groups.

    def count(self, table: TableDefinition) -> int:
        with self.lock:
            return len(self._table_now(table))

    def digest(self, table: TableDefinition, with_state: bool) -> int:
        """This shard's share of the table's digest."""
        with self.lock:
            cursor = self._table_now(table).cursor(with_state=with_state)
        total = 0
        try:
            while not cursor.finished:
                for keys, arrays in self.step(cursor.advance):
                    total += digest_rows(keys, arrays["rows"], arrays.get("state"))
        finally:
            with self.lock:
                cursor.abandon()
        return total

    def save_snapshot(self, folder: str) -> None:
        self._stored().save_snapshot(folder, self.step)

    def groups(self, table: TableDefinition) -> list[GroupStatus]:
        with self.lock:
            return self.sequencer.statuses(table.id)

    def drop_group(self, table: TableDefinition, name: str) -> None:
        with self.lock:
            self.sequencer.drop_group(GroupKey(table.id, name))
        self._sync()

    def status(self, node: str = "") -> ShardStatus:
        store, storage = self.store, self.storage
        with self.lock:
            lost = ", ".join(repr(store.catalog.by_id[id_].name) for id_ in store.lost)
            return ShardStatus(
                self.settings.shard,
                up=True,
                pid=os.getpid(),
                node=node,
                device=store.device.name,
                rows=sum(map(len, store.tables.values())),
                size_bytes=sum(table.size_bytes for table in store.tables.values()),
                log_bytes=storage.log_bytes if storage else 0,
                snapshot_ms=storage.checkpoint_time_ms if storage else 0,
                problem=(storage.failure or "") if storage else lost and f"lost the rows of {lost}",
                rows_pushed=store.meter.rows_pushed,
                rows_read=store.meter.rows_read,
            )

    # What time brings. `Maintenance` calls these.

    def sweep(self) -> None:
        """Evict and compact what is due, and end the scans and groups' waits that timed out."""
        with self.lock:
            self._upkeep.follow_clock()
            self.scans.end_idle()
            self.sequencer.waiting.expire()
            self.store.meter.count_histograms()
        self._upkeep.evict_due(self.step)
        self._upkeep.compact(self.step)

    def checkpoint_if_due(self) -> None:
        if self.storage and self.storage.checkpoint_due:
            self.storage.checkpoint(self.step)

    def step(self, step: Callable[[], T], /) -> T:
        """Run one short step of a long job."""
        with self.lock:
            result = step()
        time.sleep(_PAUSE_AFTER_STEP_S)
        return result

    def _commit_and_evict(self, change: Change) -> None:
        """Makes room at once, so that no reader counts more than `max_rows`."""
        try:
            self.commit(change)
        except ResourceExhausted as error:
            if error.limit == "max_shard_memory_bytes" and self._upkeep.will_free_memory:
                raise Overloaded(
                    "a shard is giving back the memory of deleted rows",
                    limit=error.limit,
                    retry_after_s=_COMPACTION_HINT_S,
                ) from None
            raise
        if isinstance(change, Commit):
            for update in change.updates:
                if update.table.evicts or update.operation in REMOVALS:
                    table = self.store.tables[update.table.id]
                    self._upkeep.evict([table], len(update.keys))
                    self._upkeep.note(table)

    def _whole(self, later: Catalog | CatalogChange) -> Catalog:
        if isinstance(later, Catalog):
            return later
        if later.base_version != self.store.catalog.version:
            raise Unavailable(f"catalog {later.base_version} has not reached this shard yet")
        return self.store.catalog.after(later)

    def _check_modes(self, later: Catalog) -> frozenset[int]:
        """The ids of the tables that switch mode and keep their rows. None may have a group."""
        present = self.store.catalog
        switching = {
            table.id: table
            for table in later.since(present).changed
            if table.restored_version <= present.version
            and table.deterministic != present.by_id.get(table.id, table).deterministic
        }
        for table_id, name in self.store.groups:
            if table := switching.get(table_id):
                raise FailedPrecondition(
                    f"{table} cannot switch mode while group {name!r} is open on it"
                )
        return frozenset(switching)

    def _sync(self) -> None:
        if syncing := self.durable():
            syncing.result()

    def _table_now(self, table: TableDefinition) -> Table:
        return self.store.table(self.store.catalog.resolve(TableRef(table.name, table.id)))

    def _stored(self) -> ShardStorage:
        if self.storage is None:
            raise FailedPrecondition("an in-memory shard has no snapshots")
        return self.storage

    def _check_owned(self, batches: Sequence[Update | Read]) -> None:
        shard, shard_count = self.settings.shard, self.settings.shard_count
        for batch in batches:
            if (at := first_foreign(batch.keys, shard, shard_count)) >= 0:
                raise InvalidArgument(
                    f"{batch.table}: keys[{at}] is {batch.keys[at]}, which does not belong to "
                    f"shard {shard} of {shard_count}"
                )
