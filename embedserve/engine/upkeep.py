"""A shard's background work on its tables: evicting rows, and freeing deleted rows' memory.

It notes which tables will need it, and when, so that idle tables cost nothing.
"""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial

from embedserve.core.errors import Error
from embedserve.core.limits import KIB
from embedserve.engine.changes import Change, Commit, SetClock
from embedserve.engine.compaction import Compaction, is_sparse
from embedserve.engine.eviction import evictions, next_eviction_ms
from embedserve.engine.memory_limit import MemoryLimit
from embedserve.engine.settings import EngineSettings
from embedserve.engine.storage.jobs import Exclusively
from embedserve.engine.store import Store
from embedserve.engine.table.table import Table

_EVICTED_BYTES_PER_STEP = 256 * KIB
_log = logging.getLogger(__name__)


class Upkeep:
    """The methods that take `step` lock the shard through it. Call the others under its lock."""

    def __init__(
        self,
        store: Store,
        settings: EngineSettings,
        memory: MemoryLimit,
        commit: Callable[[Change], None],
    ) -> None:
        self._store, self._memory, self._commit = store, memory, commit
        self._share = settings.shard, settings.shard_count
        self._may_evict = not settings.primary
        self._due_ms: dict[int, float] = {}  # by table id, no later than its next eviction
        self._earliest_ms = math.inf
        self._sparse: set[int] = set()
        self._unlogged_jump_ms = 0
        self.adopt(store.tables.values())

    @property
    def will_free_memory(self) -> bool:
        return bool(self._sparse)

    def adopt(self, tables: Iterable[Table]) -> None:
        """Take on tables that are new, restored or altered."""
        for table in tables:
            for recency in table.recencies:
                recency.cap(self._store.clock.now_ms())
            self.note(table)

    def note(self, table: Table) -> None:
        """Schedule the eviction or compaction that a table needs after a change."""
        definition = table.definition
        is_new = definition.id not in self._sparse
        if is_new and is_sparse(table) and self._memory.has_room_to_copy(table):
            self._sparse.add(definition.id)
        if definition.evicts and self._may_evict:
            due_ms = next_eviction_ms(table, *self._share)
            if due_ms < math.inf:
                self._due_ms[definition.id] = due_ms
                self._earliest_ms = min(self._earliest_ms, due_ms)

    def evict(self, tables: Iterable[Table], at_most: int) -> bool:
        """Returns whether any row was evicted."""
        time_ms = self._store.clock.now_ms()
        if self._may_evict and (due := evictions(tables, *self._share, time_ms, at_most)):
            with suppress(Error):  # a full disk, for which the next sweep tries again
                self._commit(Commit(time_ms, due))
                return True
        return False

    def follow_clock(self) -> None:
        """Rows go on ageing steadily when the wall clock jumps. The log keeps the difference."""
        clock = self._store.clock
        jump_ms = clock.jump_ms()
        if jump_ms and abs(jump_ms - self._unlogged_jump_ms) > 1_000:
            _log.warning("the clock has jumped by %+.0f s; no row ages by that", jump_ms / 1000)
        self._unlogged_jump_ms = jump_ms
        if jump_ms:
            with suppress(Error):
                self._commit(SetClock(clock.offset_ms - jump_ms))
                self._unlogged_jump_ms = 0

    def evict_due(self, step: Exclusively) -> None:
        if self._store.clock.now_ms() >= self._earliest_ms:
            for table_id in step(self._take_due):
                while step(partial(self._evict_some, table_id)):
                    pass

    def compact(self, step: Exclusively) -> None:
        for table_id in list(self._sparse):
            if self._store.prepared:  # a change of the catalog holds on to tables
                return
            try:
                self._compact(table_id, step)
            except Error:
                self._sparse.discard(table_id)
                raise

    def _take_due(self) -> list[int]:
        now_ms = self._store.clock.now_ms()
        due = [table_id for table_id, due_ms in self._due_ms.items() if due_ms <= now_ms]
        for table_id in due:
            del self._due_ms[table_id]
        self._earliest_ms = min(self._due_ms.values(), default=math.inf)
        return due

    def _evict_some(self, table_id: int) -> bool:
        table = self._store.tables.get(table_id)
        if table is None:
            return False
        has_evicted = self.evict([table], _EVICTED_BYTES_PER_STEP // table.slot_bytes + 1)
        self.note(table)
        return has_evicted

    def _compact(self, table_id: int, step: Exclusively) -> None:
        """If a change of the table's definition cuts it short, the next sweep begins again."""
        store = self._store

        def begin() -> Compaction | None:
            table = store.tables.get(table_id)
            if table is not None and is_sparse(table):
                return Compaction(table)
            self._sparse.discard(table_id)
            return None

        def go_on(copying: Compaction) -> bool:
            old, new = copying.old, copying.new
            is_current = store.tables.get(table_id) is old and old.definition is new.definition
            if store.prepared or not is_current:
                return False
            if not copying.step():
                return True
            store.tables[table_id] = new
            store.detached.add(old)
            return False

        if copying := step(begin):
            with closing(copying):
                while step(partial(go_on, copying)):
                    pass
