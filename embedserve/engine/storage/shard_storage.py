"""One shard's store, with everything that keeps it on disk."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from embedserve.core.catalog import Catalog
from embedserve.core.clock import now_ms
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import (
    Error,
    FailedPrecondition,
    NotFound,
    Overloaded,
    ResourceExhausted,
    Unavailable,
)
from embedserve.engine.changes import Change, Commit, Install
from embedserve.engine.device.interface import Device
from embedserve.engine.index.snapshot_cursor import Chunk
from embedserve.engine.storage.capture import Capture
from embedserve.engine.storage.disk import REAL_DISK, Disk, writing
from embedserve.engine.storage.entries import RestorePrepared, entry_of
from embedserve.engine.storage.image import Head, Rows, Summary, write_image
from embedserve.engine.storage.jobs import Exclusively, Jobs, directly
from embedserve.engine.storage.journal import Journal
from embedserve.engine.storage.layout import ROOT_MANIFEST, SERVER_LOCK, Layout, shard_name
from embedserve.engine.storage.locks import token_in
from embedserve.engine.storage.records import UNFINISHED_SUFFIX, read_manifest, reporting_damage
from embedserve.engine.storage.recovery import Recovery, replay_cost
from embedserve.engine.storage.reserve import RESERVE_BYTES, Reserve
from embedserve.engine.storage.saved_rows import saved_rows
from embedserve.engine.storage.schedule import (
    REMOVED_TABLE_KEPT_S,
    Backoff,
    allowed_surplus_bytes,
    row_bytes,
)
from embedserve.engine.storage.shard_folder import ShardFolder
from embedserve.engine.storage.snapshots import SnapshotFolder
from embedserve.engine.store import Store
from embedserve.engine.table.table import Table

_CATCH_UP_S = 0.02
_log = logging.getLogger(__name__)


class ShardStorage:
    """Call `log` under the shard's lock, and the long jobs without it.

    The long jobs block, and run one at a time. They reach the store only through `exclusively`.
    """

    def __init__(self, root: Path, folder: ShardFolder, device: Device, sync_always: bool) -> None:
        recovery = Recovery(folder, device)
        self.store: Store = recovery.store
        self._root = root
        self._folder = folder
        self._restore = recovery.restore
        self._journal = Journal(folder, recovery, sync_always)
        self._halted: str | None = None
        self._checkpoint_failure: str | None = None
        # Pushes wait while the log is larger than this, so that they cannot outrun checkpoints.
        # `checkpoint_due` sets it, so there is no bound unless something takes checkpoints.
        self._log_bound_bytes = math.inf
        self._row_bytes, self._sized_at = 0, (-1, -1)
        # The store's `removal_count` at the last checkpoint, and the time by which a table removed
        # since then needs the next checkpoint.
        self._removals_saved = 0
        self._removals_due_at = -math.inf if self.store.removal_count else math.inf
        self.reserve = Reserve(folder.disk, folder.path)
        self._is_refusing = False
        self._backoff = Backoff()
        self._jobs = Jobs(self._check_running)
        self._closing = False

    @classmethod
    def open(
        cls,
        root: Path,
        shard: int,
        shard_count: int,
        device: Device,
        fsync: Literal["interval", "always"],
        run: str,
        disk: Disk = REAL_DISK,
    ) -> "ShardStorage":
        """Wait for the shard's lock, then recover its store."""

        def check_run() -> None:
            if token_in(disk, root / SERVER_LOCK) != run:
                raise FailedPrecondition(f"{root} has passed to a later run of the server")

        layout = read_manifest(disk, root / ROOT_MANIFEST, Layout)
        with writing(root), ExitStack() as on_failure:
            check_run()
            if layout.shard_count != shard_count or not 0 <= shard < shard_count:
                raise FailedPrecondition(
                    f"{root} has {layout.shard_count} shards, so no shard {shard} of {shard_count}"
                )
            folder = on_failure.enter_context(closing(ShardFolder(disk, root, layout, shard)))
            folder.lock.wait(check_run)
            folder.lock.sign()
            folder.load()
            storage = cls(root, folder, device, fsync == "always")
            on_failure.pop_all()
        return storage

    @property
    def log_bytes(self) -> int:
        return self._journal.log_bytes

    @property
    def checkpoint_time_ms(self) -> int:
        """When the last checkpoint was taken, or 0."""
        return self._journal.checkpoint_time_ms

    @property
    def failure(self) -> str | None:
        """Why the last write or the last checkpoint failed, until one succeeds."""
        log = self._journal.log
        return self._halted or log.broken or log.refused or self._checkpoint_failure

    @property
    def halted(self) -> str | None:
        """Why this process must stop serving, if it must. Only a restart ends that."""
        if not self._halted and not self._closing:
            try:
                self._folder.lock.check()
            except Unavailable as lost:
                self._halted = str(lost)
        return self._halted

    @property
    def checkpoint_due(self) -> bool:
        if self.halted or self._closing or self._backoff.resting:
            return False
        journal = self._journal
        spent_restores = len(journal.restore_files) > (self._restore is not None)
        if journal.log.broken or spent_restores or self._checkpoint_failure:
            return True
        if self.holds_removed_tables:
            now_s = time.monotonic()
            self._removals_due_at = min(self._removals_due_at, now_s + REMOVED_TABLE_KEPT_S)
            if now_s >= self._removals_due_at or self._is_nearly_full:
                return True
        progress = self.store.commit_count, self.store.removal_count + len(journal.restore_files)
        if self._sized_at != progress:  # the sum goes through every table
            self._sized_at, self._row_bytes = progress, row_bytes(self.store)
        usage = journal.usage(self._row_bytes)
        self._log_bound_bytes = usage.row_bytes + 2 * allowed_surplus_bytes(usage.row_bytes)
        return usage.calls_for_checkpoint

    @property
    def holds_removed_tables(self) -> bool:
        """Whether its files may hold the rows of a table that was dropped or replaced."""
        return self.store.removal_count > self._removals_saved

    @property
    def _is_nearly_full(self) -> bool:
        free_bytes = self._folder.disk.free_bytes(self._folder.path)
        return free_bytes < RESERVE_BYTES or self._is_refusing

    def log(self, change: Change) -> None:
        """Log a change that is about to be applied. Wait for `durable` before acknowledging it."""
        self._check_running()
        if isinstance(change, Install):
            self._append(change)
            self._restore = None
        elif self.reserve.is_lent:
            raise Overloaded(
                "the disk is full, and room is being made", limit="disk", retry_after_s=_CATCH_UP_S
            )
        elif self.log_bytes > self._log_bound_bytes and not self._checkpoint_failure:
            raise Overloaded(
                "the log is waiting for a checkpoint", limit="log_size", retry_after_s=_CATCH_UP_S
            )
        else:
            self._append(change)

    def halt(self, fault: BaseException) -> Unavailable:
        """Refuse all further work, since a logged change was not applied. Returns the error.

        The log is ahead of memory, so a retry of that change would be applied twice in replay.
        """
        self._halted = f"the shard must restart from its log: {fault!s}"
        error = Unavailable(self._halted)
        error.maybe_applied = True
        return error

    def durable(self) -> "Future[None] | None":
        """None if all that was committed may be acknowledged now; else what to wait for.

        In either mode, that includes the sync of every change but a `Commit`.
        """
        return self._journal.log.durable()

    def flush(self) -> None:
        self._check_running()
        self._journal.log.flush()

    def checkpoint(self, exclusively: Exclusively) -> None:
        """Write the store as it is at one moment, and delete the log up to that moment."""
        try:
            removal_count = self.store.removal_count
            with (
                self._reserve_if_full() if self.holds_removed_tables else nullcontext(),
                self._job(exclusively) as guarded,
            ):
                self._checkpoint(guarded)
                # So that deleted files do not return after a crash.
                self._folder.disk.sync_folder(self._folder.path)
        except Error as error:
            self._checkpoint_failure = str(error)
            self._backoff.failed()
            raise
        self._checkpoint_failure = None
        self._removals_saved, self._removals_due_at = removal_count, math.inf
        self._backoff.succeeded()

    @contextmanager
    def room_to_drop(self, exclusively: Exclusively) -> Iterator[None]:
        """A drop that is logged in this block goes through on a full disk."""
        with self._reserve_if_full():
            if self._journal.log.broken:
                with self._job(exclusively):
                    self._journal.resume()
            yield

    def save_snapshot(
        self,
        folder: str,
        version: int,
        exclusively: Exclusively,
        table_ids: frozenset[int] | None = None,
    ) -> None:
        """Write this shard's part of those tables, or of all, to the snapshot begun in `folder`.

        It refuses unless its catalog has that `version`, so that all shards save the same tables.
        """
        disk, shard = self._folder.disk, self._folder.manifest.shard
        path = SnapshotFolder(disk, self._root, folder).unlisted / shard_name(shard)
        unfinished = path.with_suffix(UNFINISHED_SUFFIX)
        with self._job(exclusively) as guarded:
            if not disk.exists(path.parent):
                raise NotFound(f"no snapshot is being taken in {path.parent}")
            disk.remove(unfinished)  # left if this shard died in an earlier try
            capture = partial(Capture, self.store, guarded, table_ids=table_ids)
            with closing(guarded(capture)) as captured:
                head = captured.summary.head
                if head.catalog.version != version:
                    raise FailedPrecondition(f"the tables changed while {path} was saved")
                summary = Summary(
                    replace(head, forgotten_ms=0),
                    captured.summary.matrices if shard == 0 else {},
                )
                write_image(disk, unfinished, shard, summary, captured.rows())
            self._folder.lock.check()
            disk.rename(unfinished, path)
            disk.sync_folder(path.parent)

    def prepare_restore(
        self,
        folder: str,
        catalog: Catalog,
        exclusively: Exclusively,
        check_room: Callable[[Table, int], None] = lambda *_: None,
    ) -> None:
        """Fill `store.restored` for the next catalog, keeping a copy that a recovery will find.

        `check_room` raises if a table may not have so many more rows.
        """
        store, disk = self.store, self._folder.disk
        snapshot = SnapshotFolder(disk, self._root, folder)
        with self._job(exclusively) as guarded, reporting_damage(snapshot.path):
            definitions = guarded(partial(self._to_restore, catalog))
            if not definitions:
                return
            tables = {t.id: guarded(partial(Table, t, store.device)) for t in definitions}
            guarded(lambda: store.detached.update(tables.values()))

            def load(rows: Rows) -> None:
                check_room(tables[rows.table], len(rows.keys))
                tables[rows.table].load(Chunk(rows.keys, rows.arrays))

            def loading() -> Iterator[Rows]:
                own = self._folder.manifest
                place = own.shard, own.layout.shard_count
                for rows in saved_rows(snapshot, definitions, *place, store.clock.now_ms()):
                    guarded(partial(load, rows))
                    yield rows

            number = self._folder.new_number()
            summary = Summary(Head(now_ms(), Catalog(catalog.version, tuple(definitions))))
            file = write_image(
                disk, self._folder.file("restore", number), number, summary, loading()
            )
            disk.sync_folder(self._folder.path)
            guarded(partial(self._log_restore, RestorePrepared(catalog.version, file), tables))
            self._journal.log.flush()

    def discard_restore(self) -> None:
        """Call it under the shard's lock. It makes a checkpoint due, which removes the file."""
        self._restore = None

    def close(self) -> None:
        """Stop any job, sync and unlock. Raises if acknowledged writes could not be synced."""
        if self._closing:
            return
        halted, self._closing = self.halted, True
        with self._jobs.paused, closing(self._folder):
            log = self._journal.log
            try:
                log.flush()
            except Error:
                if not halted and log.unsynced:
                    with writing(self._folder.path):
                        self._checkpoint(directly)
            finally:
                self._journal.close()

    def _append(self, change: Change) -> None:
        entry = entry_of(change, self.store.catalog)
        try:
            self._journal.append(
                entry, replay_cost(change), must_sync=not isinstance(change, Commit)
            )
        except ResourceExhausted as error:
            if not self._is_refusing:
                _log.error("the disk is full or failing, so writes are refused: %s", error)
            self._is_refusing = True
            raise
        if self._is_refusing and isinstance(change, Commit):
            _log.info("the disk takes writes again")
            self._is_refusing = False
        try:
            self._folder.lock.check(cached=True)  # every sync makes the full check
        except BaseException as fault:
            raise self.halt(fault) from fault

    def _reserve_if_full(self) -> AbstractContextManager[None]:
        return self.reserve.lent() if self._is_nearly_full else nullcontext()

    def _check_running(self) -> None:
        if self._halted or self._closing:
            raise Unavailable(self._halted or "the shard is closing")

    @contextmanager
    def _job(self, exclusively: Exclusively) -> Iterator[Exclusively]:
        with self._jobs.run(exclusively) as guarded, writing(self._folder.path):
            self._folder.lock.check()
            yield guarded

    def _checkpoint(self, exclusively: Exclusively) -> None:
        self._journal.checkpoint(
            lambda: Capture(self.store, exclusively, self._restore),
            exclusively,
            row_bytes(self.store),
        )

    def _to_restore(self, catalog: Catalog) -> list[TableDefinition]:
        if catalog.version > self.store.catalog.version + 1:
            raise Unavailable(f"catalog {catalog.version - 1} has not reached this shard yet")
        return self.store.restores(catalog)

    def _log_restore(self, restore: RestorePrepared, tables: dict[int, Table]) -> None:
        if restore.version != self.store.catalog.version + 1:
            raise FailedPrecondition("the tables changed while a restore was being prepared")
        self._journal.append(restore, 1, must_sync=True)
        self._restore, self.store.restored = restore, tables
