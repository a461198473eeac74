"""Gives back the memory of deleted rows, by copying what is left of a table into a new one."""

import numpy as np

from embedserve.core.dtypes import Keys
from embedserve.core.limits import KIB
from embedserve.core.updates import Operation, Update
from embedserve.engine.index.key_index import ABSENT
from embedserve.engine.index.slots import CHUNK_BYTES
from embedserve.engine.table.table import Table

_LEAST_GAIN_BYTES = 64 * KIB
_KEY_BYTES = 32


def is_sparse(table: Table) -> bool:
    """Waiting until half of the slots are free keeps the copying below the cost of the deletes."""
    free_count = table.slots.index.free_count
    return free_count >= max(len(table), _LEAST_GAIN_BYTES / (table.slot_bytes + _KEY_BYTES))


class Compaction:
    """Copies rows a few at a time while the table serves, and again if they change meanwhile.

    When `step` returns True, `new` equals the table, and must replace it before any other change.
    """

    def __init__(self, table: Table) -> None:
        self.old, self.new = table, table.empty_like()
        self.new.reserve(len(table))
        self._keys_per_step = CHUNK_BYTES // (table.slot_bytes + _KEY_BYTES) + 1
        self._unswept = table.slots.index.live_slots()
        self._swept = 0
        self._changed: list[Keys] = []
        table.slots.on_change = self._changed.append

    def step(self) -> bool:
        """It copies all that has changed since the last step, so no rate of pushes outruns it."""
        feed = self.old.slots.feed
        if feed:  # it may have begun since the last step
            self.new.slots.keep_feed()
        start, self._swept = self._swept, self._swept + self._keys_per_step
        slots = start + self._unswept[start : self._swept].nonzero()[0]
        self._copy(np.unique(np.concatenate([self.old.slots.index.keys_at(slots), *self._changed])))
        self._changed.clear()
        if self._swept < len(self._unswept):
            return False
        self.new.admission, self.new.meter = self.old.admission, self.old.meter
        if feed:
            self.new.slots.keep_feed().adopt(feed.history)
        return True

    def close(self) -> None:
        self.old.slots.on_change = None

    def _copy(self, keys: Keys) -> None:
        slots = self.old.slots.index.find(keys)
        gone = slots == ABSENT
        self.new.apply(Update(self.new.definition, Operation.EVICT, keys[gone]))
        if not gone.all():
            self.new.load(self.old.chunk_at(slots[~gone]))
