"""What a shard keeps of the writers whose positions it has had to forget."""

import numpy as np
from xxhash import xxh3_64_digest

from embedserve.core.dtypes import Array

_CELLS = 2**16


class ForgottenWriters:
    """Bounds each forgotten writer's latest `first_sent_ms` from above, in fixed memory.

    It is a count-min sketch with a maximum in place of the sum. A writer has four cells, and its
    bound is the least of them. So a clock that runs ahead raises another writer's bound only if it
    has reached all four of that writer's cells.
    """

    def __init__(self) -> None:
        self.floor_ms = 0  # one bound for all the writers that an earlier release forgot
        self._cells = np.zeros(_CELLS, np.int64)

    def latest_ms(self, writer: bytes) -> int:
        """No forgotten push of this writer was first sent later. 0 if there is none."""
        return int(self._cells[_cells_of(writer)].min())

    def add(self, writer: bytes, sent_ms: int) -> None:
        self.merge(_cells_of(writer), np.asarray(sent_ms))

    def merge(self, cells: Array, sent_ms: Array) -> None:
        """Take in what `used_cells` gave."""
        self._cells[cells] = np.maximum(self._cells[cells], sent_ms)

    def used_cells(self) -> tuple[Array, Array]:
        """The numbers and the values of the cells that are not 0, in new int64 arrays."""
        (cells,) = self._cells.nonzero()
        return cells, self._cells[cells]


def _cells_of(writer: bytes) -> Array:
    return np.frombuffer(xxh3_64_digest(writer), ">u2")
