"""Rebuilds a store from a shard's folder, changing nothing in the folder."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from embedserve.engine.changes import Change, Commit, Install
from embedserve.engine.clock import SteadyClock
from embedserve.engine.device.interface import Device
from embedserve.engine.index.feed import History
from embedserve.engine.index.snapshot_cursor import Chunk
from embedserve.engine.storage.entries import Entry, RestorePrepared, change_of
from embedserve.engine.storage.image import ImageReader, Summary
from embedserve.engine.storage.log_reader import LogReader
from embedserve.engine.storage.records import FileRef, reporting_damage, unknown_content
from embedserve.engine.storage.shard_folder import ShardFolder
from embedserve.engine.store import Store
from embedserve.engine.table.table import Table
from embedserve.engine.table.validation import rechecked


class Recovery:
    """`store` is as the log left it. Without `with_rows`, its tables stay empty, which is quick.

    `restore` is prepared and not yet installed. The next recovery will need all `restore_files`.
    """

    def __init__(self, folder: ShardFolder, device: Device, *, with_rows: bool = True) -> None:
        self.store = Store(device)
        self.log = LogReader(folder)
        self.restore: RestorePrepared | None = None
        self.restore_files: list[FileRef] = []
        self.checkpoint_time_ms = 0
        self.replayed_updates = 0
        self._folder = folder
        self._with_rows = with_rows
        self._latest_ms = 0  # by the store's clock
        if folder.manifest.checkpoint:
            self._load_checkpoint(folder.manifest.checkpoint)
        for path, entry in self.log.entries():
            with reporting_damage(path):
                if isinstance(entry, RestorePrepared):
                    self._prepare(entry)
                else:
                    self._replay(path, entry)
        self._load_restore()  # shard 0 may have installed it, and then this shard must follow
        self.store.clock = SteadyClock(self.store.clock.offset_ms, self._latest_ms)

    def _load_checkpoint(self, ref: FileRef) -> None:
        path = self._folder.file("checkpoint", ref.number)
        with reporting_damage(path), closing(ImageReader(self._folder.disk, path, ref)) as image:
            self._adopt(image.summary)
            self._load_rows(image, self.store.tables)

    def _adopt(self, summary: Summary) -> None:
        store, head = self.store, summary.head
        store.apply(Install(head.catalog, summary.matrices))
        store.dedup.positions.update(summary.positions)
        store.dedup.forgotten.floor_ms = head.forgotten_ms
        if summary.forgotten:
            store.dedup.forgotten.merge(summary.forgotten.cells, summary.forgotten.sent_ms)
        store.clock.offset_ms = head.clock_offset_ms
        self._latest_ms = head.time_ms + head.clock_offset_ms
        store.fences.epochs.update(summary.epochs)
        store.groups.update(summary.groups)
        for saved in summary.feeds:
            epochs = [(epoch, start) for epoch, start in saved.epochs]  # JSON has made lists
            deleted = saved.deleted.copy()
            history = History(epochs, saved.position, saved.deletion_count, len(deleted), deleted)
            store.tables[saved.table].slots.keep_feed(history)
        self.checkpoint_time_ms = head.time_ms
        if head.restore:
            self._prepare(head.restore)

    def _load_rows(self, image: ImageReader, tables: dict[int, Table]) -> None:
        if not self._with_rows:
            return
        head = image.summary.head
        for definition, row_count in zip(head.catalog.tables, head.row_counts, strict=False):
            tables[definition.id].reserve(row_count)
        for rows in image.rows:
            tables[rows.table].load(Chunk(rows.keys, rows.arrays))

    def _prepare(self, restore: RestorePrepared) -> None:
        self.restore = restore
        self.restore_files.append(restore.file)

    def _load_restore(self) -> None:
        if self.restore:
            path = self._folder.file("restore", self.restore.file.number)
            with (
                reporting_damage(path),
                closing(ImageReader(self._folder.disk, path, self.restore.file)) as image,
            ):
                definitions = image.summary.head.catalog.tables
                self.store.restored = {t.id: Table(t, self.store.device) for t in definitions}
                self._load_rows(image, self.store.restored)

    def _replay(self, path: Path, entry: Entry) -> None:
        try:
            change = change_of(entry, self.store.catalog)
        except (TypeError, ValueError) as error:  # an operation or a field that came later
            raise unknown_content(path, error) from None
        self.replayed_updates += replay_cost(change)
        if isinstance(change, Install):
            if self.store.restores(change.catalog):
                self._load_restore()
            self.restore = None
        elif isinstance(change, Commit):
            self._latest_ms = change.time_ms
            updates = change.updates if self._with_rows else ()
            change = replace(change, updates=[rechecked(update) for update in updates])
        self.store.apply(change)


def replay_cost(change: Change) -> int:
    """How many small updates take as long to replay."""
    return max(1, len(change.updates)) if isinstance(change, Commit) else 1
