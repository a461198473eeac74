"""Keeps a shard's tables within `max_shard_memory_bytes`, before the OOM killer steps in."""

from collections.abc import Sequence

import numpy as np

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.errors import ResourceExhausted
from embedserve.core.updates import REMOVALS, Update
from embedserve.engine.machine_memory import machine_memory_bytes
from embedserve.engine.settings import EngineSettings
from embedserve.engine.store import Store
from embedserve.engine.table.table import Table

# What a key may come to cost beside its columns: index entries while they grow, and bookkeeping.
_KEY_BYTES = 96
_RETRY_AFTER_S = 30.0
# The rest of the memory is for requests, and for the rows that snapshots and scans hold back.
_TABLES_SHARE = 0.75


class MemoryLimit:
    """Only what needs more memory is refused: rows that exist can still be written, and deleted."""

    def __init__(self, store: Store, limit_bytes: int) -> None:
        self._store, self.limit_bytes = store, limit_bytes
        # A lower bound on the free memory. With it, most pushes skip the exact calculation.
        self._room_bytes = 0

    def check_push(self, updates: Sequence[Update]) -> None:
        store = self._store
        for update in updates:
            key_bytes = store.table(update.table).slot_bytes + _KEY_BYTES
            self._room_bytes -= len(update.keys) * key_bytes
        if self._room_bytes < 0:
            self.check(self._needed_bytes([u for u in updates if u.operation not in REMOVALS]))

    def check_projections(self, matrices: Matrices) -> None:
        if matrices:
            tables = self._store.tables | self._store.restored
            self.check(
                sum(
                    len(tables.get(id_, ())) * matrix[0].nbytes + 2 * matrix.nbytes
                    for (id_, _), matrix in matrices.items()
                )
            )

    def check_states(self, later: Catalog) -> None:
        """For the tables that keep their rows, and get an optimizer with more state."""
        tables, present = self._store.tables, self._store.catalog
        changed = later.since(present).changed
        kept = [t for t in changed if t.id in tables and not present.replaces_rows(t)]
        if needed_bytes := sum(tables[table.id].state_growth_bytes(table) for table in kept):
            self.check(needed_bytes)

    def check(self, needed_bytes: int) -> None:
        """Refuse, or count, memory that is about to be taken."""
        if 0 <= needed_bytes <= self._room_bytes:
            self._room_bytes -= needed_bytes
            return
        used_bytes = self._store.size_bytes
        self._room_bytes = self.limit_bytes - used_bytes - needed_bytes
        if needed_bytes and self._room_bytes < 0:
            raise ResourceExhausted(
                f"a shard holds {used_bytes} bytes and needs {needed_bytes} more, but "
                f"max_shard_memory_bytes is {self.limit_bytes}; drop tables, prune models, or "
                "delete three quarters of a table's rows",
                limit="max_shard_memory_bytes",
                retry_after_s=_RETRY_AFTER_S,
            )

    def check_rows(self, table: Table, row_count: int) -> None:
        self.check(row_count * (table.slot_bytes + _KEY_BYTES))

    def has_room_to_copy(self, table: Table) -> bool:
        return self.has_room_briefly(table.size_bytes * len(table) / table.slots.index.slot_count)

    def has_room_briefly(self, size_bytes: float) -> bool:
        """A job may go past the limit for a moment, into the share that requests have."""
        spare_bytes = self.limit_bytes * (1 / _TABLES_SHARE - 1)
        return size_bytes <= spare_bytes + max(0, self.limit_bytes - self._store.size_bytes)

    def _needed_bytes(self, updates: Sequence[Update]) -> int:
        needed_bytes = 0
        for table_id in {update.table.id for update in updates}:
            table = self._store.tables[table_id]
            index = table.slots.index
            keys = np.concatenate([u.keys for u in updates if u.table.id == table_id])
            new_count = table.count_new(keys)
            needed_bytes += max(0, new_count - index.free_count) * (table.slot_bytes + _KEY_BYTES)
            if table.admission:  # the counts have slots of their own
                counted = table.admission.slots.index
                needed_bytes += max(0, new_count - counted.free_count) * _KEY_BYTES
        return needed_bytes


def limit_bytes_for(settings: EngineSettings, device_name: str) -> int:
    """An NPU has no limit by default, since it refuses allocations when it is full."""
    share_bytes = int(_TABLES_SHARE * machine_memory_bytes() / settings.shards_on_machine)
    return settings.limits.max_shard_memory_bytes or (
        share_bytes if device_name == "cpu" else 2**62
    )
