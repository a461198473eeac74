"""One shard's rows in a named snapshot, however many shards wrote it."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from embedserve.core.definition import TableDefinition
from embedserve.core.errors import NotFound
from embedserve.engine.storage.capture import overlapping, owned
from embedserve.engine.storage.image import Rows
from embedserve.engine.storage.snapshots import SnapshotFolder


def saved_rows(
    snapshot: SnapshotFolder,
    tables: Sequence[TableDefinition],
    shard: int,
    shard_count: int,
    now_ms: int,
) -> Iterator[Rows]:
    """The snapshot's rows for the tables of the same names, under those tables' present ids.

    At `now_ms` they have the ages that they had when they were saved.
    """
    images = snapshot.manifest().images
    for source in overlapping(shard, shard_count, len(images)):
        with closing(snapshot.image(images[source])) as image:
            head = image.summary.head
            saved, ids = head.catalog.by_name, {}
            for table in tables:
                namesake = saved.get(table.name)
                if not namesake or (namesake.dim, namesake.dtype) != (table.dim, table.dtype):
                    raise NotFound(f"{snapshot.path} holds no such {table}")
                ids[namesake.id] = table.id
            wanted = (Rows(ids[r.table], r.keys, r.arrays) for r in image.rows if r.table in ids)
            for rows in owned(wanted, shard, shard_count):
                yield rows.later_by(now_ms - head.time_ms - head.clock_offset_ms)
