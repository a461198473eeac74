"""How a follower's shard takes in its primary's rows."""

from functools import partial
from typing import TYPE_CHECKING

from embedserve.core.dtypes import Array, Keys
from embedserve.core.errors import Unavailable
from embedserve.core.updates import Operation, Update
from embedserve.engine.changes import Commit
from embedserve.engine.table.table import Table
from embedserve.engine.table.validation import checked_copy

if TYPE_CHECKING:
    from embedserve.engine.shard import ShardEngine

_SWEPT_SLOTS_PER_STEP = 16_384


class Copies:
    """One thread at a time may call it. It takes the shard's lock itself.

    A reset is taken in place, so that readers go on. The table's own feed tells which rows came.
    """

    def __init__(self, engine: "ShardEngine") -> None:
        self._engine = engine
        self._reset_at: dict[int, int] = {}  # by table id, its feed's position; 0 if it was empty

    def begin_reset(self, table_id: int) -> None:
        engine = self._engine
        with engine.lock:
            table = self._table(table_id)
            position = engine.feeds.feed_of(table).history.position if len(table) else 0
            known = self._reset_at.keys() & engine.store.tables.keys()
            self._reset_at = {id_: self._reset_at[id_] for id_ in known} | {table_id: position}

    def write(self, table_id: int, keys: Keys, rows: Array, deleted: Keys) -> None:
        """`rows` is (keys, dim), in the table's type. All arrays are only read."""
        with self._engine.lock:
            table = self._table(table_id).definition
            updates = [Update(table, Operation.DELETE, deleted)] if len(deleted) else []
            self._commit(updates + ([checked_copy(table, keys, rows)] if len(keys) else []))

    def end_reset(self, table_id: int) -> None:
        """Delete the rows that have not been written since `begin_reset`. It may be repeated."""
        position = self._reset_at[table_id]

        def sweep(swept: Table | None, start: int) -> tuple[Table | None, int]:
            table = self._table(table_id)
            start = start if table is swept else 0  # a compaction has moved its rows
            end = start + _SWEPT_SLOTS_PER_STEP
            if len(keys := table.slots.keep_feed().written_before(position, start, end)):
                self._commit([Update(table.definition, Operation.DELETE, keys)])
            return table if end < table.slots.index.slot_count else None, end

        table, start = self._engine.step(partial(sweep, None, 0)) if position else (None, 0)
        while table is not None:
            table, start = self._engine.step(partial(sweep, table, start))

    def dim_of(self, table_id: int) -> int:
        return self._table(table_id).definition.dim

    def _table(self, table_id: int) -> Table:
        store = self._engine.store
        if table_id not in store.catalog.by_id:
            raise Unavailable("the table of a copy has not arrived at this shard yet")
        return store.table(store.catalog.by_id[table_id])

    def _commit(self, updates: list[Update]) -> None:
        if updates:
            self._engine.commit_and_evict(Commit(self._engine.store.clock.now_ms(), updates))
