"""Redistributes the rows over a new number of shards, with one old shard in memory at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from embedserve.core.clock import now_ms
from embedserve.engine.changes import Install
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.ordering.forgotten import ForgottenWriters
from embedserve.engine.ordering.groups import Group, GroupKey, Holder
from embedserve.engine.storage.capture import Capture, overlapping, owned
from embedserve.engine.storage.disk import Disk
from embedserve.engine.storage.image import Forgotten, Head, Rows, Summary, write_image
from embedserve.engine.storage.jobs import directly
from embedserve.engine.storage.layout import Layout
from embedserve.engine.storage.recovery import Recovery
from embedserve.engine.storage.shard_folder import ShardFolder
from embedserve.engine.store import Store

logger = logging.getLogger(__name__)


def repartition(disk: Disk, root: Path, old: Layout, new: Layout, locks: ExitStack) -> None:
    """Write the `new` generation. The old shards' locks are held until `locks` is closed."""
    logger.info("repartitioning %s from %d shards to %d", root, old.shard_count, new.shard_count)
    folders = []
    for shard in range(old.shard_count):
        folder = locks.enter_context(closing(ShardFolder(disk, root, old, shard)))
        folder.lock.wait()
        folder.lock.sign()
        folder.load()
        folders.append(folder)
    sources = _Sources(folders)
    for shard in range(new.shard_count):
        with closing(ShardFolder.create(disk, root, new, shard)) as folder:
            folder.lock.sign()
            number, rows = folder.new_number(), sources.rows(shard, new.shard_count)
            path = folder.file("checkpoint", number)
            folder.publish(checkpoint=write_image(disk, path, number, sources.summary, rows))


class _Sources:
    """The old shards, each rolled forward to the newest catalog that any has."""

    def __init__(self, folders: list[ShardFolder]) -> None:
        self._folders = folders
        self._device = CpuDevice()
        self._loaded: dict[int, Store] = {}
        stores = [Recovery(folder, self._device, with_rows=False).store for folder in folders]
        newest = max(stores, key=lambda store: store.catalog.version)
        self._install = Install(newest.catalog, newest.matrices())
        for store in stores:
            self._roll_forward(store)
        forgotten = _all_writers(stores)
        self.summary = Summary(
            Head(now_ms(), newest.catalog, forgotten_ms=forgotten.floor_ms),
            self._install.matrices,
            groups=_merged_groups(stores),
            forgotten=Forgotten(*forgotten.used_cells()),
        )

    def rows(self, shard: int, shard_count: int) -> Iterator[Rows]:
        """The new shards' clocks are the wall clock, whatever each old one's was."""
        for source in overlapping(shard, shard_count, len(self._folders)):
            shift_ms = -self._store(source).clock.present_offset_ms()
            for rows in owned(Capture(self._store(source), directly).rows(), shard, shard_count):
                yield rows.later_by(shift_ms)

    def _store(self, shard: int) -> Store:
        if shard not in self._loaded:
            self._loaded.clear()
            self._loaded[shard] = Recovery(self._folders[shard], self._device).store
            self._roll_forward(self._loaded[shard])
        return self._loaded[shard]

    def _roll_forward(self, store: Store) -> None:
        if store.catalog.version < self._install.catalog.version:
            store.reserve(self._install)
            store.apply(self._install)


def _all_writers(stores: list[Store]) -> ForgottenWriters:
    """Mark all writers as forgotten: an old shard's positions do not cover a new shard's keys."""
    forgotten = ForgottenWriters()
    for dedup in (store.dedup for store in stores):
        forgotten.floor_ms = max(forgotten.floor_ms, dedup.forgotten.floor_ms)
        forgotten.merge(*dedup.forgotten.used_cells())
        for writer, position in dedup.positions.items():
            forgotten.add(writer, position.sent_ms)
    return forgotten


def _merged_groups(stores: list[Store]) -> dict[GroupKey, Group]:
    merged: dict[GroupKey, Group] = {}
    for store in stores:
        for key, group in store.groups.items():
            if key not in merged:
                merged[key] = group.copy()
                merged[key].torn |= any(other.groups.get(key) != group for other in stores)
            holders = merged[key].holders
            for rank, holder in group.holders.items():
                holders[rank] = max(holder, holders.get(rank, holder), key=Holder.precedence)
    return merged
