"""When a shard evicts: with each push, and in short steps as time passes."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from embedserve.core.clock import now_ms
from embedserve.core.errors import Error
from embedserve.core.limits import KIB
from embedserve.engine.changes import Change, Commit
from embedserve.engine.eviction import evictions
from embedserve.engine.store import Store
from embedserve.engine.table.table import Table
from embedserve.server.shard.control import ShardSettings
from embedserve.server.shard.turns import Turns

_SWEPT_BYTES = 256 * KIB


class Evictor:
    def __init__(
        self, settings: ShardSettings, store: Store, turns: Turns, commit: Callable[[Change], None]
    ) -> None:
        self._settings, self._store, self._turns, self._commit = settings, store, turns, commit

    def commit(self, change: Change) -> None:
        """Commit, and make room in the same turn, so that no reader counts over `max_rows`."""
        self._commit(change)
        if isinstance(change, Commit) and any(update.table.evicts for update in change.updates):
            tables = {self._store.tables[update.table.id] for update in change.updates}
            self._evict(tables, sum(len(update.keys) for update in change.updates))

    async def sweep(self) -> None:
        """Evict all that is due."""
        for table_id in [table.id for table in self._store.catalog.tables if table.evicts]:
            more = True
            while more:
                more = await self._turns.take(partial(self._sweep_some, table_id))
                await asyncio.sleep(0)

    def _sweep_some(self, table_id: int) -> bool:
        table = self._store.tables.get(table_id)
        return table is not None and self._evict([table], _SWEPT_BYTES // table.slot_bytes + 1)

    def _evict(self, tables: Iterable[Table], at_most: int) -> bool:
        """Returns whether anything went."""
        time_ms = now_ms()
        if due := evictions(tables, self._settings.id, self._settings.count, time_ms, at_most):
            with suppress(Error):  # a full disk, for which the next sweep tries again
                self._commit(Commit(time_ms, due))
                return True
        return False
