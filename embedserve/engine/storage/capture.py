"""Takes a store's image while it goes on changing, and picks out the rows that a shard owns."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from embedserve.core.clock import now_ms
from embedserve.core.hashing import shard_of
from embedserve.core.limits import MIB
from embedserve.engine.index.feed import History
from embedserve.engine.index.snapshot_cursor import Chunk, joined
from embedserve.engine.storage.entries import RestorePrepared
from embedserve.engine.storage.image import Forgotten, Head, Rows, SavedFeed, Summary
from embedserve.engine.storage.jobs import Exclusively
from embedserve.engine.store import Store

_RECORD_BYTES = 1 * MIB
_PIECES_PER_RECORD = 1_024


class Capture:
    """Create it while holding the shard's lock. Then read `rows`, and always `close` it."""

    def __init__(
        self,
        store: Store,
        exclusively: Exclusively,
        restore: RestorePrepared | None = None,
        table_ids: frozenset[int] | None = None,
    ) -> None:
        catalog, matrices = store.catalog, store.matrices()
        if table_ids is not None:
            catalog = replace(catalog, tables=tuple(t for t in catalog.tables if t.id in table_ids))
            matrices = {key: matrix for key, matrix in matrices.items() if key[0] in table_ids}
        tables = [store.table(definition) for definition in catalog.tables]
        row_counts = tuple(len(table) for table in tables)
        forgotten, time_ms = store.dedup.forgotten, now_ms()
        offset_ms = store.clock.present_offset_ms()
        self.summary = Summary(
            Head(time_ms, catalog, row_counts, forgotten.floor_ms, restore, offset_ms),
            matrices,
            list(store.dedup.positions.items()),
            {key: group.copy() for key, group in store.groups.items()},
            Forgotten(*forgotten.used_cells()),
            list(store.fences.epochs.items()),
            [_saved(id_, feed.history) for id_, feed in store.feeds().items()],
        )
        self._cursors = [
            (table.definition.id, cursor) for table in tables for cursor in table.cursors()
        ]
        self._exclusively = exclusively

    def rows(self) -> Iterator[Rows]:
        for id_, cursor in self._cursors:
            # Only a sweep can finish a cursor, so this thread may ask without the lock.
            while not cursor.finished:
                for chunk in _merged(self._exclusively(cursor.advance)):
                    yield Rows(id_, *chunk)

    def close(self) -> None:
        for _, cursor in self._cursors:
            if not cursor.finished:
                self._exclusively(cursor.abandon)


def overlapping(shard: int, shard_count: int, other_count: int) -> range:
    """Which of `other_count` shards can hold keys of this one. Each owns one range of hashes."""
    first = shard * other_count // shard_count
    return range(first, -(-(shard + 1) * other_count // shard_count))


def owned(rows: Iterable[Rows], shard: int, shard_count: int) -> Iterator[Rows]:
    for some in rows:
        mine = shard_of(some.keys, shard_count) == shard
        if mine.all():
            yield some
        elif mine.any():
            yield some.take(mine)


def _saved(table_id: int, history: History) -> SavedFeed:
    deleted = history.deleted[: history.kept_count]
    return SavedFeed(table_id, history.epochs, history.position, history.deletion_count, deleted)


def _merged(pieces: Iterable[Chunk]) -> Iterator[Chunk]:
    """Join small chunks, which would be slow to load. Small writes make a cursor give many."""
    gathered: list[Chunk] = []
    size_bytes = 0
    for piece in pieces:
        if piece.size_bytes >= _RECORD_BYTES:
            yield piece
            continue
        gathered.append(piece)
        size_bytes += piece.size_bytes
        if size_bytes >= _RECORD_BYTES or len(gathered) == _PIECES_PER_RECORD:
            yield joined(gathered)
            gathered, size_bytes = [], 0
    if gathered:
        yield joined(gathered)
