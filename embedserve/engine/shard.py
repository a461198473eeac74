"""One shard, on core types: read, push, and change the catalog.

A push goes check, order, log, apply. The caller checks it against `catalog`, the sequencer orders
it, and `commit` does the rest. One lock guards all state. A request holds it from start to end, and
a long job takes it for one short step at a time.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.clock import now_ms
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.dtypes import Array
from embedserve.core.errors import Error, FailedPrecondition, InvalidArgument, Unavailable
from embedserve.core.limits import KIB
from embedserve.core.reads import Read, Result
from embedserve.core.reports import GroupStatus, ShardStatus
from embedserve.core.scans import Page, ScanRequest
from embedserve.core.tickets import Push
from embedserve.core.updates import Update
from embedserve.engine.changes import Change, Commit, Install
from embedserve.engine.device.interface import Device
from embedserve.engine.eviction import evictions
from embedserve.engine.index.hashing import first_foreign
from embedserve.engine.memory_limit import MemoryLimit, limit_bytes_for
from embedserve.engine.meter import Meter
from embedserve.engine.ordering.groups import GroupKey
from embedserve.engine.ordering.sequencer import Sequencer
from embedserve.engine.scans import Scans
from embedserve.engine.settings import EngineSettings
from embedserve.engine.storage.shard_storage import ShardStorage
from embedserve.engine.store import Store
from embedserve.engine.table.digest import digest_rows
from embedserve.engine.table.table import Table

T = TypeVar("T")

_EVICTED_BYTES_PER_STEP = 256 * KIB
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
        self._scans = Scans(store, settings.shard, settings.shard_count)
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
        engine.sweep()  # what expired while the shard was down is never served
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
            return self._scans.page(request)

    # The catalog.

    def catalog(self) -> tuple[Catalog, Matrices]:
        with self.lock:
            return self.store.catalog, self.store.matrices()

    def prepare(self, catalog: Catalog, matrices: Matrices, snapshot: str | None) -> None:
        """Do the slow or fallible part of an install, while serving the present catalog."""
        with self.lock:
            if catalog.version <= self.store.catalog.version:
                raise Unavailable("the catalog has changed meanwhile")
            self.memory.check_projections(matrices)
        if snapshot:
            self._stored().prepare_restore(snapshot, catalog, self._step)
        with self.lock:
            tables = self.store.prepare_tables(Install(catalog, matrices))
        for table_id in {table_id for table_id, _ in matrices}:
            while not self._step(tables[table_id].build):
                pass

    def install(self, catalog: Catalog, matrices: Matrices, *, lost: bool = False) -> None:
        """Switch to a later catalog, durably. If `lost`, its tables had rows here that are gone."""
        with self.lock:
            if catalog.version > self.store.catalog.version:
                self.commit(Install(catalog, matrices))
                if lost:
                    self.store.lost.update(catalog.by_id)
                self.sequencer.release_orphans()
        self._sync()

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
                for keys, arrays in self._step(cursor.advance):
                    total += digest_rows(keys, arrays["rows"], arrays.get("state"))
        finally:
            with self.lock:
                cursor.abandon()
        return total

    def save_snapshot(self, folder: str) -> None:
        self._stored().save_snapshot(folder, self._step)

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
        """Evict all rows that are due, and end the scans and groups' waits that have timed out."""
        for table in self.store.catalog.tables:
            while table.evicts and self._step(partial(self._evict_some, table.id)):
                pass
        with self.lock:
            self._scans.end_idle()
            self.sequencer.waiting.expire()
            self.store.meter.count_histograms()

    def checkpoint_if_due(self) -> None:
        if self.storage and self.storage.checkpoint_due:
            self.storage.checkpoint(self._step)

    def _commit_and_evict(self, change: Change) -> None:
        """Makes room at once, so that no reader counts more than `max_rows`."""
        self.commit(change)
        if isinstance(change, Commit) and self.store.catalog.has_evicting_tables:
            tables = {self.store.tables[update.table.id] for update in change.updates}
            self._evict(tables, sum(len(update.keys) for update in change.updates))

    def _evict_some(self, table_id: int) -> bool:
        table = self.store.tables.get(table_id)
        if table is None:
            return False
        return self._evict([table], _EVICTED_BYTES_PER_STEP // table.slot_bytes + 1)

    def _evict(self, tables: Iterable[Table], at_most: int) -> bool:
        """Returns whether any row went."""
        time_ms, settings = now_ms(), self.settings
        if due := evictions(tables, settings.shard, settings.shard_count, time_ms, at_most):
            with suppress(Error):  # a full disk, for which the next sweep tries again
                self.commit(Commit(time_ms, due))
                return True
        return False

    def _step(self, step: Callable[[], T], /) -> T:
        """Run one short step of a long job."""
        with self.lock:
            result = step()
        time.sleep(_PAUSE_AFTER_STEP_S)
        return result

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
