"""The record of the purges that have begun, and their work on named snapshots."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embedserve.core.catalog import Catalog
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Keys
from embedserve.core.errors import ResourceExhausted
from embedserve.core.hashing import shard_of
from embedserve.core.limits import MAX_SHARDS
from embedserve.engine.storage.disk import Disk, writing
from embedserve.engine.storage.encoding import stored
from embedserve.engine.storage.image import ImageReader, Rows, write_image
from embedserve.engine.storage.layout import PURGE_MANIFEST, shard_name
from embedserve.engine.storage.records import (
    UNFINISHED_SUFFIX,
    FileRef,
    read_manifest,
    reporting_damage,
    write_manifest,
)
from embedserve.engine.storage.snapshots import SnapshotFolder


@stored("Purge")
@dataclass(frozen=True)
class Purge:
    """Keys to erase from every table that has this `name`, or whose rows had one of these `ids`.

    It began at catalog `version`, and follows those rows into a table that takes them over later.
    """

    name: str
    ids: tuple[int, ...]
    keys: Keys
    version: int = 0

    def with_earlier_ids(self, live: Catalog, saved: Sequence[Catalog]) -> "Purge":
        """With the ids that the same rows had before a restore, or before they replaced others."""
        others = [t for t in live.visible if t.name != self.name and t.id not in self.ids]
        taken = {table.id for table in others} | {0}
        namesakes = {each.by_name[self.name].id for each in saved if self.name in each.by_name}
        ids, count = (namesakes - taken) | {*self.ids}, -1
        while len(ids) > count:
            count = len(ids)
            tables = [each.by_id[id_] for each in (live, *saved) for id_ in ids & each.by_id.keys()]
            ids |= {id_ for t in tables for id_ in (t.adopted_id, *t.former_ids)} - taken
        return replace(self, ids=tuple(sorted(ids)), version=live.version)

    def covers(self, table: TableDefinition) -> bool:
        owner = table.kept.table_id if table.kept else table.id
        is_heir = table.adopted_id in self.ids and table.restored_version > self.version
        return table.name == self.name or owner in self.ids or is_heir

    def is_like(self, other: "Purge") -> bool:
        return (self.name, self.ids) == (other.name, other.ids) and np.array_equal(
            self.keys, other.keys
        )


@stored("Purges")
@dataclass(frozen=True)
class Purges:
    unfinished: tuple[Purge, ...] = ()

    def keys_by_table(self, catalog: Catalog) -> dict[int, Keys]:
        """By id, what to erase from the tables of a live or a saved catalog."""
        found: dict[int, Keys] = {}
        for purge in self.unfinished:
            for table in filter(purge.covers, catalog.tables):
                found[table.id] = np.union1d(found.get(table.id, purge.keys), purge.keys)
        return found


def read_purges(disk: Disk, root: Path) -> Purges:
    path = root / PURGE_MANIFEST
    return read_manifest(disk, path, Purges) if disk.exists(path) else Purges()


def write_purges(disk: Disk, root: Path, purges: Purges) -> None:
    path = root / PURGE_MANIFEST
    with writing(path):
        try:
            if purges.unfinished:
                write_manifest(disk, path, purges)
            else:
                disk.remove(path)
                disk.sync_folder(root)
        finally:
            remove_unfinished_record(disk, root)


def remove_unfinished_record(disk: Disk, root: Path) -> None:
    """Remove the temporary file of a failed `write_purges`, since it holds keys."""
    disk.remove(root / (PURGE_MANIFEST + UNFINISHED_SUFFIX))


def erase_from_snapshot(disk: Disk, snapshot: SnapshotFolder, purges: Purges) -> None:
    """Rewrite the images that hold purged rows. The snapshot stays complete throughout."""
    manifest = snapshot.manifest()
    doomed = purges.keys_by_table(snapshot.catalog())
    owners = {
        int(s) for keys in doomed.values() for s in np.unique(shard_of(keys, len(manifest.images)))
    }
    with writing(snapshot.path), reporting_damage(snapshot.path):
        snapshot.remove_strays()  # of a purge that was interrupted
        for shard in sorted(owners):
            if ref := _rewritten(disk, snapshot, manifest.images[shard], doomed):
                images = (*manifest.images[:shard], ref, *manifest.images[shard + 1 :])
                manifest = replace(manifest, images=images)
                snapshot.publish(manifest)
                snapshot.remove_strays()


def _rewritten(
    disk: Disk, snapshot: SnapshotFolder, ref: FileRef, doomed: dict[int, Keys]
) -> FileRef | None:
    """A copy of the image without the doomed keys, or None if it has none of them."""
    erased: Counter[int] = Counter()
    has_any = False
    with closing(snapshot.image(ref)) as image:
        for rows in image.rows:
            if rows.table in doomed and (
                count := int(np.isin(rows.keys, doomed[rows.table]).sum())
            ):
                has_any = True
                erased[rows.table] += count if "rows" in rows.arrays else 0
    if not has_any:
        return None
    if (free_bytes := disk.free_bytes(snapshot.path)) < (ref.size_bytes or 0):
        raise ResourceExhausted(
            f"purging {snapshot.path} needs {ref.size_bytes} bytes, and {free_bytes} are free",
            limit="disk",
        )
    # An image alternates between two file names, so that the copy does not overwrite it.
    number = (ref.number + MAX_SHARDS) % (2 * MAX_SHARDS)
    with closing(snapshot.image(ref)) as image:
        head = image.summary.head
        counts = zip(head.catalog.tables, head.row_counts, strict=False)
        head = replace(head, row_counts=tuple(count - erased[table.id] for table, count in counts))
        summary, path = replace(image.summary, head=head), snapshot.path / shard_name(number)
        return write_image(disk, path, number, summary, _spared(image, doomed))


def _spared(image: ImageReader, doomed: dict[int, Keys]) -> Iterator[Rows]:
    for rows in image.rows:
        if rows.table not in doomed:
            yield rows
        elif (kept := ~np.isin(rows.keys, doomed[rows.table])).any():
            yield rows.take(kept)
