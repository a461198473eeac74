"""When a checkpoint is worth its cost."""

import time
from dataclasses import dataclass

from embedserve.core.limits import KIB, MIB
from embedserve.engine.store import Store

MIN_SURPLUS_BYTES = 128 * MIB
# Files may hold this much more than the rows, so checkpoints add at most half to what is written.
_SURPLUS_RATIO = 2
# Small updates take little room, but each is slow to replay.
MIN_UPDATES = 20_000
_ROW_BYTES_PER_UPDATE = 8 * KIB
MAX_SEGMENTS = 64
# How long the files keep a table that is gone, so that many drops share one checkpoint.
REMOVED_TABLE_KEPT_S = 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0


def row_bytes(store: Store) -> int:
    """About what a checkpoint would hold. Safe without the shard's lock."""
    return sum(table.saved_bytes for table in list(store.tables.values()))


def allowed_surplus_bytes(row_bytes: int) -> int:
    return max(MIN_SURPLUS_BYTES, _SURPLUS_RATIO * row_bytes)


@dataclass(frozen=True)
class Usage:
    row_bytes: int
    file_bytes: int
    free_bytes: int
    logged_updates: int
    segments: int

    @property
    def calls_for_checkpoint(self) -> bool:
        allowed = allowed_surplus_bytes(self.row_bytes)
        # On a tight disk, go early, while there is still room for the checkpoint itself.
        spare = (self.free_bytes - self.row_bytes) // 2
        allowed = min(allowed, max(spare, self.row_bytes // 4, MIB))
        return (
            self.file_bytes - self.row_bytes > allowed
            or self.logged_updates > max(MIN_UPDATES, self.row_bytes // _ROW_BYTES_PER_UPDATE)
            or self.segments > MAX_SEGMENTS
        )


class Backoff:
    """Pauses between the attempts at a failing checkpoint."""

    def __init__(self) -> None:
        self._pause_s = self._until_s = 0.0

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._until_s

    def failed(self) -> None:
        self._pause_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        self._until_s = time.monotonic() + self._pause_s

    def succeeded(self) -> None:
        self._pause_s = self._until_s = 0.0
