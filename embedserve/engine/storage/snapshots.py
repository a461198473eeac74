"""Named snapshots: a folder each, with an image from every shard and a manifest."""

import logging
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.clock import now_ms
from embedserve.core.errors import (
    AlreadyExists,
    DataLoss,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
)
from embedserve.core.reports import Snapshot
from embedserve.core.scalars import as_name
from embedserve.engine.storage.disk import Disk, make_durable_folder, writing
from embedserve.engine.storage.encoding import stored
from embedserve.engine.storage.image import ImageReader
from embedserve.engine.storage.layout import SNAPSHOTS, shard_name
from embedserve.engine.storage.records import FileRef, RecordReader, read_manifest, write_manifest

logger = logging.getLogger(__name__)

_MANIFEST = "manifest"
_IMAGE = re.compile(r"shard-\d{4}")
# Marks a folder that is being written or removed. One that a user is copying in never has it.
_UNLISTED = ".unlisted-"


@stored("SnapshotManifest")
@dataclass(frozen=True)
class SnapshotManifest:
    """`images` is by shard."""

    name: str
    created_ms: int
    tables: tuple[str, ...]
    images: tuple[FileRef, ...]


class SnapshotFolder:
    """`id` is the folder's name. It may be any, since users rename their copies."""

    def __init__(self, disk: Disk, root: Path, id_: str) -> None:
        if not id_ or id_.startswith(".") or "/" in id_ or not id_.isprintable():
            raise InvalidArgument(f"{id_!r:.80} is not the id of a snapshot's folder")
        self.id = id_
        self.path = root / SNAPSHOTS / id_
        self.unlisted = root / SNAPSHOTS / (_UNLISTED + id_)
        self._disk = disk

    def manifest(self) -> SnapshotManifest:
        if not self._disk.exists(self.path):
            raise NotFound(f"there is no snapshot at {self.path}")
        return read_manifest(self._disk, self.path / _MANIFEST, SnapshotManifest)

    def image(self, ref: FileRef) -> ImageReader:
        return ImageReader(self._disk, self.path / shard_name(ref.number), ref)

    def catalog(self) -> Catalog:
        with closing(self.image(self.manifest().images[0])) as image:
            return image.summary.head.catalog

    def publish(self, manifest: SnapshotManifest) -> None:
        """Replace the manifest of a listed snapshot. Its images must have been synced."""
        self._disk.sync_folder(self.path)
        write_manifest(self._disk, self.path / _MANIFEST, manifest)

    def remove_strays(self) -> None:
        """Remove, durably, the images that the manifest does not name."""
        self._disk.sync_folder(self.path)  # so that this manifest is the one that lasts
        named = {shard_name(ref.number) for ref in self.manifest().images}
        for name in self._disk.names(self.path):
            if _IMAGE.fullmatch(name) and name not in named:
                self._disk.remove(self.path / name)
        self._disk.sync_folder(self.path)

    def report(self) -> Snapshot:
        """Raises unless every file is there in full, as it is not while it is being copied."""
        manifest, size_bytes = self.manifest(), 0
        for ref in manifest.images:
            path = self.path / shard_name(ref.number)
            if not self._disk.exists(path) or self._disk.size(path) < (ref.size_bytes or 0):
                raise DataLoss(f"{path} is missing or cut short")
            size_bytes += ref.size_bytes or 0
        tables, place = list(manifest.tables), f"{SNAPSHOTS}/{self.id}"
        return Snapshot(manifest.name, manifest.created_ms, tables, size_bytes, place)


class Snapshots:
    """A data directory's named snapshots. The folders are the only record of them."""

    def __init__(self, disk: Disk, root: Path, shard_count: int) -> None:
        self.root = root
        self.shard_count = shard_count
        self._disk = disk
        self._shelf = root / SNAPSHOTS
        self._begun: dict[str, str] = {}  # names, by folder
        self.may_have_leftovers = False  # unlisted folders, after a failure of the disk
        self._naming = threading.Lock()
        self._warned: set[str] = set()

    def begin_snapshot(self, name: str) -> str:
        """Claim the name. Returns the folder in which every shard is then to save."""
        name = as_name(name, "a snapshot's name")
        id_ = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime()) + secrets.token_hex(4)
        with self._naming, writing(self._shelf), self._noting_leftovers():
            if name in self._begun.values() or any(s.name == name for s in self.snapshots()):
                raise AlreadyExists(f"snapshot {name!r} already exists")
            make_durable_folder(self._disk, self._folder(id_).unlisted)
            self._begun[id_] = name
        return id_

    def finish_snapshot(self, folder: str, name: str, catalog: Catalog) -> Snapshot:
        """List the snapshot, once every shard has saved the tables of `catalog`."""
        place = self._folder(folder)
        if self._begun.get(folder) != name:
            raise NotFound(f"snapshot {name!r} was not begun in {place.unlisted}")
        images = tuple(self._saved(place, shard) for shard in range(self.shard_count))
        tables = tuple(table.name for table in catalog.tables)
        manifest = SnapshotManifest(name, now_ms(), tables, images)
        with self._naming, writing(place.path):
            write_manifest(self._disk, place.unlisted / _MANIFEST, manifest)
            self._disk.rename(place.unlisted, place.path)
            self._disk.sync_folder(self._shelf)
            del self._begun[folder]
            return place.report()

    def abandon_snapshot(self, folder: str) -> None:
        """Remove what was saved of a snapshot that did not finish, and free its name."""
        place = self._folder(folder)
        with self._naming:
            if self._begun.pop(folder, None) is None:
                return
        with writing(place.unlisted), self._noting_leftovers():
            self._disk.remove(place.path)  # there if only the last sync failed
            self._disk.remove(place.unlisted)

    def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        return sorted(self._survey()[0].values(), key=lambda s: (s.created_ms, s.name))

    def find_snapshot(self, name: str) -> tuple[str, Catalog, Matrices]:
        """Its folder, and its tables and matrices under the ids that they had then."""
        place = self._find(name)
        with closing(place.image(place.manifest().images[0])) as image:
            return place.id, image.summary.head.catalog, image.summary.matrices

    def drop_snapshot(self, name: str) -> None:
        with self._naming, writing(self._shelf), self._noting_leftovers():
            place = self._find(name)
            self._disk.remove(place.unlisted)
            self._disk.rename(place.path, place.unlisted)
            self._disk.sync_folder(self._shelf)
        with writing(place.unlisted), self._noting_leftovers():
            self._disk.remove(place.unlisted)

    def remove_leftovers(self) -> None:
        """Remove, durably, the unlisted folders in which no snapshot is being saved."""
        self.may_have_leftovers = False
        with self._naming, writing(self._shelf), self._noting_leftovers():
            make_durable_folder(self._disk, self._shelf)
            for name in self._disk.names(self._shelf):
                if name.startswith(_UNLISTED) and name.removeprefix(_UNLISTED) not in self._begun:
                    self._disk.remove(self._shelf / name)
            self._disk.sync_folder(self._shelf)

    @contextmanager
    def _noting_leftovers(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.may_have_leftovers = True
            raise

    def _folder(self, id_: str) -> SnapshotFolder:
        return SnapshotFolder(self._disk, self.root, id_)

    def _saved(self, place: SnapshotFolder, shard: int) -> FileRef:
        path = place.unlisted / shard_name(shard)
        if not self._disk.exists(path):
            raise FailedPrecondition(f"shard {shard} has not saved {path}")
        with closing(RecordReader(self._disk, path, b"IMAG")) as file:
            return FileRef(shard, file.mark, file.size_bytes)

    def _survey(self) -> tuple[dict[str, Snapshot], list[str]]:
        """The whole snapshots, by folder, and what is wrong with the other folders."""
        whole, faults = {}, []
        for id_ in self._disk.names(self._shelf) if self._disk.exists(self._shelf) else []:
            if id_.startswith("."):
                continue
            try:
                whole[id_] = self._folder(id_).report()
            except (Error, OSError) as error:
                faults.append(str(error))
                if id_ not in self._warned:
                    self._warned.add(id_)
                    logger.warning("a snapshot's folder is not listed: %s", error)
        return whole, faults

    def _find(self, name: str) -> SnapshotFolder:
        whole, faults = self._survey()
        ids = [id_ for id_, snapshot in whole.items() if snapshot.name == name]
        if not ids:
            hints = "".join(f"; it may be one that cannot be read: {fault}" for fault in faults[:3])
            raise NotFound(f"there is no snapshot {name!r}{hints}")
        if len(ids) > 1:
            raise FailedPrecondition(
                f"folders {' and '.join(ids)} in {self._shelf} each hold a snapshot {name!r}; "
                "move all but one away"
            )
        return self._folder(ids[0])
