"""Counts the updates of keys that have no row yet, for admission after `min_count` of them.

The counts are exact. A sketch would be smaller, but would admit differently on other shard counts.
"""

import numpy as np

from embedserve.core.dtypes import Keys, Mask
from embedserve.engine.device.host import HostArray
from embedserve.engine.index.slots import Slots
from embedserve.engine.index.snapshot_cursor import Chunk, SnapshotCursor


class AdmissionCounter:
    def __init__(self, *, with_recency: bool) -> None:
        self.slots = Slots(with_recency=with_recency)
        self._counts = HostArray(np.dtype(np.int64))

    @property
    def size_bytes(self) -> int:
        return self.slots.size_bytes + self._counts.array.itemsize * self.slots.index.slot_count

    def reserve(self, key_count: int) -> None:
        self._counts.grow(self.slots.reserve(key_count))

    def count(self, keys: Keys, min_count: int, time_ms: int) -> Mask:
        """Count each key. Returns which have now come often enough; those are forgotten."""
        slots = self.slots.place(keys, time_ms).slots
        np.add.at(self._counts.array, slots, 1)
        admitted: Mask = self._counts.array[slots] >= min_count
        self.forget(keys[admitted])
        return admitted

    def forget(self, keys: Keys) -> None:
        self._counts.array[self.slots.remove(keys)] = 0

    def cursor(self) -> SnapshotCursor:
        return self.slots.cursor(lambda slots: {"sightings": self._counts.array[slots, None]}, 8)

    def load(self, chunk: Chunk) -> None:
        self.reserve(len(chunk.keys))
        self._counts.array[self.slots.place_saved(chunk).slots] = chunk.arrays["sightings"][:, 0]
