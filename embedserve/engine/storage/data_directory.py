"""Opens and locks a server's data directory."""

import re
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from embedserve.core.catalog import Catalog
from embedserve.core.errors import DataLoss, Error, FailedPrecondition, ResourceExhausted
from embedserve.core.limits import MAX_SHARDS
from embedserve.core.scalars import as_integer
from embedserve.engine.storage.disk import REAL_DISK, Disk, make_durable_folder, writing
from embedserve.engine.storage.layout import (
    FOLLOWER_MANIFEST,
    GENERATION_PREFIX,
    ROOT_MANIFEST,
    SERVER_LOCK,
    SNAPSHOTS,
    Following,
    Layout,
)
from embedserve.engine.storage.locks import Lock
from embedserve.engine.storage.purges import (
    Purge,
    Purges,
    erase_from_snapshot,
    read_purges,
    remove_unfinished_record,
    write_purges,
)
from embedserve.engine.storage.records import UNFINISHED_SUFFIX, read_manifest, write_manifest
from embedserve.engine.storage.shard_folder import ShardFolder
from embedserve.engine.storage.snapshots import Snapshots

_GENERATION = re.compile(GENERATION_PREFIX + r"\d{4,}")
# Written before any shard's folder, so that shards without a manifest always mean a loss.
_NO_SHARDS = Layout(generation=0, shard_count=0)
# What a new volume, an interrupted first start or a backup put in place may leave.
_ALLOWED_WHEN_NEW = {"lost+found", SERVER_LOCK, ROOT_MANIFEST + UNFINISHED_SUFFIX, SNAPSHOTS}


class DataDirectory(Snapshots):
    """`run` identifies this start of the server. Shards from an earlier start cannot open it."""

    def __init__(self, disk: Disk, root: Path, shard_count: int, lock: Lock) -> None:
        super().__init__(disk, root, shard_count)
        self.run = lock.token
        self._lock = lock

    @classmethod
    def open(
        cls, root: Path, shard_count: int | None, default_shard_count: int, disk: Disk = REAL_DISK
    ) -> "DataDirectory":
        """Create or open it, and repartition it if it has another `shard_count`."""
        root = root.absolute()
        for count in (shard_count, default_shard_count):
            if count is not None:
                as_integer(count, "the number of shards", 1, MAX_SHARDS)
        with writing(root), ExitStack() as on_failure:
            if not disk.exists(root):
                make_durable_folder(disk, root)
            _stored_layout(disk, root)  # refuse before leaving a lock file in a stranger's folder
            lock = on_failure.enter_context(closing(Lock(disk, root / SERVER_LOCK)))
            if not lock.try_take():
                raise FailedPrecondition(f"another server is using the data directory {root}")
            layout = _stored_layout(disk, root) or _claim(disk, root)
            lock.sign()
            wanted = shard_count or layout.shard_count or default_shard_count
            _remove_other_generations(disk, root, layout)
            if wanted != layout.shard_count:
                _change_layout(disk, root, layout, Layout(layout.generation + 1, wanted))
            directory = cls(disk, root, wanted, lock)
            directory.remove_leftovers()
            remove_unfinished_record(disk, root)
            on_failure.pop_all()
        return directory

    def read_purges(self) -> Purges:
        return read_purges(self._disk, self.root)

    def write_purges(self, purges: Purges) -> None:
        write_purges(self._disk, self.root, purges)

    def read_following(self) -> Following | None:
        path = self.root / FOLLOWER_MANIFEST
        return read_manifest(self._disk, path, Following) if self._disk.exists(path) else None

    def write_following(self, following: Following | None) -> None:
        path = self.root / FOLLOWER_MANIFEST
        with writing(path):
            if following:
                write_manifest(self._disk, path, following)
            else:
                self._disk.remove(path)
                self._disk.sync_folder(self.root)

    def saved_catalogs(self) -> list[Catalog]:
        """The catalogs of the snapshots that can be read."""
        catalogs = []
        for id_ in self._survey()[0]:
            with suppress(Error):
                catalogs.append(self._folder(id_).catalog())
        return catalogs

    def erase_from_snapshots(self, purges: Purges) -> list[tuple[Error, Purge | None]]:
        """Remove the purged keys from all snapshots. No snapshot may be under way.

        Returns the errors. Each comes with the purge to try again, or None if that would not help.
        """
        self.remove_leftovers()
        whole, unreadable = self._survey()
        failures: list[tuple[Error, Purge | None]] = [(DataLoss(why), None) for why in unreadable]
        for snapshot in map(self._folder, whole):
            try:
                erase_from_snapshot(self._disk, snapshot, purges)
            except ResourceExhausted as error:
                saved = snapshot.catalog()
                failures += [
                    (error, each)
                    for each in purges.unfinished
                    if Purges((each,)).keys_by_table(saved)
                ]
            except Error as error:
                failures.append((error, None))
        return failures

    def close(self) -> None:
        self._lock.close()


def _stored_layout(disk: Disk, root: Path) -> Layout | None:
    names = set(disk.names(root))
    if ROOT_MANIFEST in names:
        return read_manifest(disk, root / ROOT_MANIFEST, Layout)
    if any(_GENERATION.fullmatch(name) for name in names):
        raise DataLoss(f"{root / ROOT_MANIFEST} is missing")
    if strangers := names - _ALLOWED_WHEN_NEW:
        raise FailedPrecondition(
            f"{root} is neither empty nor a data directory: it holds {min(strangers)!r}"
        )
    return None


def _claim(disk: Disk, root: Path) -> Layout:
    disk.sync_folder(root.parent)
    write_manifest(disk, root / ROOT_MANIFEST, _NO_SHARDS)
    return _NO_SHARDS


def _change_layout(disk: Disk, root: Path, old: Layout, new: Layout) -> None:
    """Until the manifest is replaced, the old generation is whole and the new one is ignored."""
    with ExitStack() as locks:
        try:
            if old.shard_count:
                from embedserve.engine.storage.repartition import repartition  # loads torch

                repartition(disk, root, old, new, locks)
            else:
                _create_shards(disk, root, new)
        except Exception:
            disk.remove(new.folder(root))
            raise
        write_manifest(disk, root / ROOT_MANIFEST, new)
    _remove_other_generations(disk, root, new)


def _create_shards(disk: Disk, root: Path, layout: Layout) -> None:
    for shard in range(layout.shard_count):
        with closing(ShardFolder.create(disk, root, layout, shard)) as folder:
            folder.lock.sign()
            folder.publish()


def _remove_other_generations(disk: Disk, root: Path, layout: Layout) -> None:
    current = layout.folder(root)
    if layout.shard_count and not disk.exists(current):
        raise DataLoss(f"{current} is missing")
    disk.sync_folder(root)  # an earlier run may have died just before this sync
    for name in disk.names(root):
        if _GENERATION.fullmatch(name) and name != current.name:
            disk.remove(root / name)
