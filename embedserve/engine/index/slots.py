"""Gives keys slots, and sees to all that must happen before a slot's contents change."""

from collections.abc import Callable

from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.core.limits import MIB
from embedserve.engine.index.key_index import KeyIndex, Placement
from embedserve.engine.index.recency import Recency
from embedserve.engine.index.snapshot_cursor import Chunk, SnapshotCursor

CHUNK_BYTES = 2 * MIB
_RECENCY_BYTES = 16


class Slots:
    """A key index, its open cursors and, where rows can be evicted, their recency."""

    def __init__(self, *, with_recency: bool) -> None:
        self.index = KeyIndex()
        self._recency = Recency() if with_recency else None
        self._cursors: list[SnapshotCursor] = []

    @property
    def size_bytes(self) -> int:
        return self.index.size_bytes + bool(self._recency) * _RECENCY_BYTES * self.index.slot_count

    def reserve(self, key_count: int) -> int:
        slots = self.index.reserve(key_count)
        if self._recency:
            self._recency.grow(slots)
        return slots

    def place(self, keys: Keys, time_ms: int) -> Placement:
        """The slots of keys that are about to be written."""
        placement = self.index.place(keys)
        if self._cursors:
            self._preserve(placement.distinct)
        if self._recency:
            self._recency.touch(placement.distinct, time_ms)
        return placement

    def place_saved(self, chunk: Chunk) -> Placement:
        placement = self.index.place(chunk.keys)
        self._preserve(placement.distinct)
        if self._recency:
            self._recency.load(placement.slots, chunk.arrays["written"][:, 0])
        return placement

    def remove(self, keys: Keys) -> Positions:
        """Free the keys' slots, which the caller then clears."""
        freed = self.index.remove(keys)
        self._preserve(freed)
        if self._recency:
            self._recency.remove(freed)
        return freed

    def overdue(self, capacity: int | None, before_ms: int, at_most: int) -> Keys:
        """The least recently written keys: those over `capacity`, and those older than the time."""
        assert self._recency
        excess = 0 if capacity is None else len(self.index) - capacity
        return self.index.keys_at(self._recency.oldest(excess, before_ms, at_most))

    def cursor(
        self, arrays_at: Callable[[Positions], dict[str, Array]], slot_bytes: int
    ) -> SnapshotCursor:
        def copy(slots: Positions) -> Chunk:
            written = {"written": self._recency.stamps(slots)[:, None]} if self._recency else {}
            return Chunk(self.index.keys_at(slots), arrays_at(slots) | written)

        cursor = SnapshotCursor(self.index.live_slots(), copy, CHUNK_BYTES // (slot_bytes + 16))
        self._cursors = [*self._open_cursors(), cursor]
        return cursor

    def _preserve(self, slots: Positions) -> None:
        self._cursors = self._open_cursors()
        for cursor in self._cursors:
            cursor.preserve(slots)

    def _open_cursors(self) -> list[SnapshotCursor]:
        return [cursor for cursor in self._cursors if not cursor.finished]
