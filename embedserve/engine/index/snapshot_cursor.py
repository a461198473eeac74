"""A table as it was at one moment, read piece by piece while writes go on."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from embedserve.core.dtypes import Array, Keys, Mask, Positions


class Chunk(NamedTuple):
    """Some rows: their keys, and each named per-slot array's (keys, width) part."""

    keys: Keys
    arrays: dict[str, Array]

    @property
    def size_bytes(self) -> int:
        return self.keys.nbytes + sum(array.nbytes for array in self.arrays.values())


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """Small writes make a cursor copy out a few rows at a time."""
    if len(chunks) == 1:
        return chunks[0]
    arrays = {name: np.concatenate([c.arrays[name] for c in chunks]) for name in chunks[0].arrays}
    return Chunk(np.concatenate([chunk.keys for chunk in chunks]), arrays)


class SnapshotCursor:
    """Sweeps over the slots. A row about to change ahead of the sweep is copied out first.

    Each row comes once, in no set order. At worst the copies add up to the table itself.
    """

    def __init__(self, live: Mask, copy: Callable[[Positions], Chunk], chunk_slots: int) -> None:
        self._owed = live
        self._copy = copy
        self._chunk_slots = chunk_slots
        self._swept = 0
        self._saved: deque[Chunk] = deque()
        self.saved_bytes = 0

    @property
    def finished(self) -> bool:
        return self._swept >= len(self._owed) and not self._saved

    def preserve(self, slots: Positions) -> None:
        """Copy out what is still owed of these distinct slots."""
        slots = slots[slots < len(self._owed)]
        self._save(slots[self._owed[slots]])

    def advance(self) -> list[Chunk]:
        """Sweep a little further, and hand over all that has been copied out. Maybe nothing."""
        start, self._swept = self._swept, self._swept + self._chunk_slots
        self._save(start + self._owed[start : self._swept].nonzero()[0])
        return self.take_copies()

    def pass_over(self, count: int) -> tuple[slice, Mask]:
        """Sweep over slots without copying. Gives them, and which the caller must read at once."""
        slots = slice(self._swept, min(self._swept + count, len(self._owed)))
        owed = self._owed[slots].copy()
        self._swept, self._owed[slots] = slots.stop, False
        return slots, owed

    def take_copies(self) -> list[Chunk]:
        chunks = list(self._saved)
        self._saved.clear()
        self.saved_bytes = 0
        return chunks

    def abandon(self) -> None:
        self._owed = self._owed[:0]
        self._saved.clear()
        self.saved_bytes = 0

    def _save(self, slots: Positions) -> None:
        if len(slots):
            self._saved.append(self._copy(slots))
            self.saved_bytes += self._saved[-1].size_bytes
            self._owed[slots] = False
