"""Gives keys slots, and sees to all that must happen before a slot's contents change."""

from collections.abc import Callable
from weakref import ref

from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.core.limits import MIB
from embedserve.engine.index.feed import Feed, History
from embedserve.engine.index.key_index import KeyIndex, Placement
from embedserve.engine.index.recency import Recency
from embedserve.engine.index.snapshot_cursor import Chunk, SnapshotCursor

CHUNK_BYTES = 2 * MIB
_RECENCY_BYTES = 16


class Slots:
    """A key index and its open cursors; and, where they are needed, its rows' recency and feed."""

    def __init__(self, *, with_recency: bool) -> None:
        self.index = KeyIndex()
        self.recency = Recency() if with_recency else None
        self.feed: Feed | None = None
        # Weakly, since a cursor holds its table, and a cycle would keep both until a collection.
        self._cursors: list[ref[SnapshotCursor]] = []
        # Is given the keys of all rows that are about to change.
        self.on_change: Callable[[Keys], None] | None = None

    @property
    def size_bytes(self) -> int:
        recency_bytes = bool(self.recency) * _RECENCY_BYTES * self.index.slot_count
        return self.index.size_bytes + recency_bytes + (self.feed.size_bytes if self.feed else 0)

    @property
    def is_watched(self) -> bool:
        """Whether `place` must hear of a write, even to rows that exist."""
        return bool(self._cursors or self.on_change or self.recency or self.feed)

    def keep_feed(self, history: History | None = None) -> Feed:
        """Its feed, which begins now if there is none."""
        self.feed = self.feed or Feed(self.index, history or History())
        return self.feed

    def reserve(self, key_count: int) -> int:
        slots = self.index.reserve(key_count)
        if self.recency:
            self.recency.grow(slots)
        if self.feed:
            self.feed.grow(slots)
        return slots

    def place(self, keys: Keys, time_ms: int) -> Placement:
        """The slots of keys that are about to be written."""
        placement = self.index.place(keys)
        if self._cursors or self.on_change:
            self._preserve(placement.distinct)
        if self.recency:
            self.recency.touch(placement.distinct, time_ms)
        if self.feed:
            self.feed.note_written(placement.slots)
        return placement

    def place_saved(self, chunk: Chunk) -> Placement:
        placement = self.index.place(chunk.keys)
        self._preserve(placement.distinct)
        if self.recency:
            self.recency.load(placement.slots, chunk.arrays["written"][:, 0])
        if self.feed and "positions" in chunk.arrays:
            self.feed.load(placement.slots, chunk.arrays["positions"][:, 0])
        return placement

    def remove(self, keys: Keys) -> Positions:
        """Free the keys' slots, which the caller then clears."""
        freed = self.index.remove(keys)
        self._preserve(freed)
        if self.recency:
            self.recency.remove(freed)
        if self.feed:
            self.feed.note_deleted(freed)
        return freed

    def overdue(self, capacity: int | None, before_ms: int, at_most: int) -> Keys:
        """The least recently written keys: those over `capacity`, and those older than the time."""
        assert self.recency
        excess = 0 if capacity is None else len(self.index) - capacity
        return self.index.keys_at(self.recency.oldest(excess, before_ms, at_most))

    def cursor(
        self, arrays_at: Callable[[Positions], dict[str, Array]], slot_bytes: int
    ) -> SnapshotCursor:
        cursor = SnapshotCursor(
            self.index.live_slots(),
            lambda slots: self.chunk_at(slots, arrays_at(slots)),
            CHUNK_BYTES // (slot_bytes + 16),
        )
        self._cursors = [ref(each) for each in (*self._open_cursors(), cursor)]
        return cursor

    def chunk_at(self, slots: Positions, arrays: dict[str, Array]) -> Chunk:
        """The slots' `arrays`, with their keys, and their last writes' times and positions."""
        written = {"written": self.recency.stamps(slots)[:, None]} if self.recency else {}
        positions = {"positions": self.feed.stamps(slots)[:, None]} if self.feed else {}
        return Chunk(self.index.keys_at(slots), arrays | written | positions)

    def _preserve(self, slots: Positions) -> None:
        cursors = self._open_cursors()
        self._cursors = list(map(ref, cursors))
        for cursor in cursors:
            cursor.preserve(slots)
        if self.on_change:
            self.on_change(self.index.keys_at(slots))

    def _open_cursors(self) -> list[SnapshotCursor]:
        cursors = (each() for each in self._cursors)
        return [cursor for cursor in cursors if cursor and not cursor.finished]
