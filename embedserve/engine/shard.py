"""One shard, on core types: read, push, and change the catalog.

A push goes check, order, log, apply. The caller checks it against `catalog`, the sequencer orders
it, and `commit` does the rest. One lock guards all state. A request holds it from start to end, and
a long job takes it for one short step at a time.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from embedserve.core.catalog import Catalog, CatalogChange, Matrices
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.dtypes import Array, Keys
from embedserve.core.errors import (
    FailedPrecondition,
    InvalidArgument,
    Overloaded,
    ResourceExhausted,
    Unavailable,
)
from embedserve.core.hashing import shard_of
from embedserve.core.reads import Read, Result
from embedserve.core.reports import GroupStatus, ShardStatus
from embedserve.core.scans import Page, ScanRequest
from embedserve.core.tickets import Push
from embedserve.core.updates import REMOVALS, Operation, Update
from embedserve.engine.changes import Change, Commit
from embedserve.engine.device.interface import Device
from embedserve.engine.feeds import Feeds
from embedserve.engine.index.hashing import first_foreign
from embedserve.engine.installer import Installer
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
_PURGED_KEYS_PER_STEP = 4_096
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
        self.sequencer = Sequencer(store, self.commit_and_evict)
        self.scans = Scans(store, settings.shard, settings.shard_count)
        self.feeds = Feeds(store, self.commit)
        self.upkeep = Upkeep(store, settings, self.memory, self.commit)
        self._installer = Installer(self)
        store.dedup.capacity = store.fences.capacity = settings.limits.max_writers
        store.measure_with(Meter())  # a new one, since what recovery replayed is not traffic

    @classmethod
    def open(cls, settings: EngineSettings, device: Device) -> "ShardEngine":
        """An empty engine, or one that has recovered what its folder holds."""
        if settings.data_dir is None:
            return cls(settings, Store(device), None)
        place = (settings.data_dir, settings.shard, settings.shard_count)
        storage = ShardStorage.open(*place, device, settings.fsync, settings.run)
        engine = cls(settings, storage.store, storage)
        storage.reserve.fill()
        engine.upkeep.evict_due(directly)  # what expired while it was down is never served
        return engine

    @property
    def stored(self) -> ShardStorage:
        if self.storage is None:
            raise FailedPrecondition("an in-memory shard has no snapshots")
        return self.storage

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
        """For each read, rows of (`row_count`, `dim`), in new arrays. It changes nothing."""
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
            if self.feeds.owes_epoch:
                self.feeds.begin_epoch()
        store.reserve(change)
        if storage:
            storage.log(change)
        try:
            store.apply(change)
        except BaseException as fault:
            if storage:
                raise storage.halt(fault) from fault
            raise

    def commit_and_evict(self, change: Change) -> None:
        """Makes room at once, so that no reader counts more than `max_rows`."""
        try:
            self.commit(change)
        except ResourceExhausted as error:
            if error.limit == "max_shard_memory_bytes" and self.upkeep.will_free_memory:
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
                    self.upkeep.evict([table], len(update.keys))
                    self.upkeep.note(table)

    def durable(self) -> "Future[None] | None":
        """None if all that was committed may be acknowledged now; else what to wait for."""
        return self.storage.durable() if self.storage else None

    def sync(self) -> None:
        """Wait for `durable`."""
        if syncing := self.durable():
            syncing.result()

    def flush(self) -> None:
        """Returns once all that was committed is safe on disk, whatever `fsync` is."""
        if self.storage:
            self.storage.flush()

    def scan(self, request: ScanRequest) -> Page:
        with self.lock:
            return self.scans.page(request)

    # The catalog. `Installer` explains each step of a change.

    def catalog(self) -> tuple[Catalog, Matrices]:
        with self.lock:
            return self.store.catalog, self.store.matrices()

    def prepare(
        self, later: Catalog | CatalogChange, matrices: Matrices, snapshot: str | None
    ) -> None:
        self._installer.prepare(later, matrices, snapshot)

    def install(
        self, later: Catalog | CatalogChange, matrices: Matrices, *, lost: bool = False
    ) -> None:
        self._installer.install(later, matrices, lost)

    def abort(self) -> None:
        self._installer.abort()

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

    def save_snapshot(
        self, folder: str, version: int, table_ids: frozenset[int] | None = None
    ) -> None:
        self.stored.save_snapshot(folder, version, self.step, table_ids)

    def purge(self, doomed: Mapping[int, Keys]) -> None:
        """Delete this shard's share of the keys, by table id, and let go of all earlier files."""
        shard, shard_count = self.settings.shard, self.settings.shard_count

        def delete(table_id: int, keys: Keys) -> None:
            update = Update(self.store.catalog.by_id[table_id], Operation.DELETE, keys)
            self.commit_and_evict(Commit(self.store.clock.now_ms(), [update]))

        shares = {id_: keys[shard_of(keys, shard_count) == shard] for id_, keys in doomed.items()}
        for table_id, keys in shares.items():
            for start in range(0, len(keys), _PURGED_KEYS_PER_STEP):
                self.step(partial(delete, table_id, keys[start : start + _PURGED_KEYS_PER_STEP]))
        if self.storage and (any(map(len, shares.values())) or self.storage.holds_removed_tables):
            self.storage.checkpoint(self.step)

    def checkpoint(self) -> None:
        self.stored.checkpoint(self.step)

    def groups(self, table: TableDefinition) -> list[GroupStatus]:
        with self.lock:
            return self.sequencer.statuses(table.id)

    def drop_group(self, table: TableDefinition, name: str) -> None:
        with self.lock:
            self.sequencer.drop_group(GroupKey(table.id, name))
        self.sync()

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

        def compaction_step(step: Callable[[], T], /) -> T:
            self._expire()  # which cannot wait for the end of a large table
            return self.step(step)

        self._expire()
        self.upkeep.compact(compaction_step)

    def checkpoint_if_due(self) -> None:
        if self.storage and self.storage.checkpoint_due:
            self.storage.checkpoint(self.step)
            self.storage.reserve.fill()

    def step(self, step: Callable[[], T], /) -> T:
        """Run one short step of a long job."""
        with self.lock:
            result = step()
        time.sleep(_PAUSE_AFTER_STEP_S)
        return result

    def _expire(self) -> None:
        with self.lock:
            self.upkeep.follow_clock()
            self.scans.end_idle()
            self.sequencer.waiting.expire()
            self.store.meter.count_histograms()
        self.upkeep.evict_due(self.step)

    def _table_now(self, table: TableDefinition) -> Table:
        return self.store.table(self.store.catalog.resolve(TableRef(table.name, table.id)))

    def _check_owned(self, batches: Sequence[Update | Read]) -> None:
        shard, shard_count = self.settings.shard, self.settings.shard_count
        for batch in batches:
            if (at := first_foreign(batch.keys, shard, shard_count)) >= 0:
                raise InvalidArgument(
                    f"{batch.table}: keys[{at}] is {batch.keys[at]}, which does not belong to "
                    f"shard {shard} of {shard_count}"
                )
