"""Gives keys slots, and sees to all that must happen before a slot's contents change."""

from collections.abc import Callable

from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.core.limits import MIB
from embedserve.table.cut import Chunk, Cut
from embedserve.table.key_index import KeyIndex, Placement
from embedserve.table.recency import Recency

CHUNK_BYTES = 2 * MIB
_RECENCY_BYTES = 16


class Slots:
    """A key index, the cuts that are open on it, and, where rows can be evicted, their recency."""

    def __init__(self, *, with_recency: bool) -> None:
        self.index = KeyIndex()
        self._recency = Recency() if with_recency else None
        self._cuts: list[Cut] = []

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

    def cut(self, arrays_at: Callable[[Positions], dict[str, Array]], slot_bytes: int) -> Cut:
        def copy(slots: Positions) -> Chunk:
            written = {"written": self._recency.stamps(slots)[:, None]} if self._recency else {}
            return Chunk(self.index.keys_at(slots), arrays_at(slots) | written)

        cut = Cut(self.index.live_slots(), copy, CHUNK_BYTES // (slot_bytes + 16))
        self._cuts = [*self._open_cuts(), cut]
        return cut

    def _preserve(self, slots: Positions) -> None:
        if self._cuts:
            self._cuts = self._open_cuts()
            for cut in self._cuts:
                cut.preserve(slots)

    def _open_cuts(self) -> list[Cut]:
        return [cut for cut in self._cuts if not cut.finished]
