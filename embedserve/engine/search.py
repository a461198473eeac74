"""One shard's part of a top_k, in steps short enough for other requests to run between them.

A search of all rows sees the table as it was when it began. It sweeps over the slots with a
`SnapshotCursor`, and scores rows where they lie; the cursor copies out those that are about to
change. So it needs nothing of the catalog after its first step, and outlasts a compaction, a new
matrix and the table's replacement. A search `among` keys sees each row as it is at its turn.
"""

import time
from collections.abc import Callable, Generator, Iterator

import numpy as np

from embedserve.core.dtypes import Keys
from embedserve.core.errors import StaleTable
from embedserve.core.retrieval import KeyLists, Ranking, Search
from embedserve.engine.device.interface import Column
from embedserve.engine.device.scoring import Scorer
from embedserve.engine.index.snapshot_cursor import SnapshotCursor, joined
from embedserve.engine.meter import Meter
from embedserve.engine.shard import ShardEngine
from embedserve.engine.table.table import Table

# How long a step and the pause after it are. A pause on an idle shard only has to let a waiting
# request take the lock. Once others have used one, they get half of the time.
_ALONE_S = (0.001, 0.000_05)
_SHARING_S = (0.000_5, 0.000_5)
_KEYS_PER_PIECE = 4_096  # each is a probe of the index, and a row from anywhere in memory


class RunningSearch:
    """Any thread may call it. It takes the engine's lock for each step, and to `abandon`."""

    def __init__(self, engine: ShardEngine, search: Search) -> None:
        self._engine, self._mode = engine, search.table.mode
        device, is_cosine = engine.store.device, search.metric == "cosine"
        self._scorer = Scorer(device, search.queries, search.k, search.exclude, cosine=is_cosine)
        among = search.among and search.among.distinct()
        self._pieces = _pieces(engine, search, self._scorer, among)
        self._traffic: int | None = None  # at the end of the last step
        self.is_done = False

    @property
    def is_sharing(self) -> bool:
        """Whether the shard has served other requests since the last step."""
        return self._traffic not in (None, _traffic(self._engine.store.meter))

    def step(self) -> None:
        with self._engine.lock:
            meter, self._scorer.is_sharing = self._engine.store.meter, self.is_sharing
            step_s, began_s = self._pace_s[0], time.perf_counter()
            self.is_done = all(time.perf_counter() - began_s < step_s for _ in self._pieces)
            meter.kernel_seconds[self._mode]["top_k"].observe(time.perf_counter() - began_s)
            self._traffic = _traffic(meter)

    def finish(self, check_wanted: Callable[[], None]) -> Ranking:
        """Take the steps that are left. `check_wanted` may raise, before each one, to end it."""
        try:
            while not self.is_done:
                check_wanted()
                self.step()
                if not self.is_done:
                    time.sleep(self._pace_s[1])
        except BaseException:
            self.abandon()
            raise
        return self._scorer.finish()

    def abandon(self) -> None:
        with self._engine.lock:
            self._pieces.close()

    @property
    def _pace_s(self) -> tuple[float, float]:
        return _SHARING_S if self._scorer.is_sharing else _ALONE_S


def _traffic(meter: Meter) -> int:
    return meter.rows_read + meter.rows_pushed


def _pieces(
    engine: ShardEngine, search: Search, scorer: Scorer, among: KeyLists | None
) -> Generator[None, None, None]:
    """Yields wherever the lock may be released. It then holds no view of a table's arrays."""
    table = engine.store.table(engine.resolve(search.table.ref))
    table.meter.batch_rows["top_k"].observe(len(search.queries))
    column = table.column(search.projection)
    if among is None:
        yield from _sweep(table, search.projection, column, scorer)
        return
    for query, keys in _in_pieces(among, scorer):
        if not table.maintains(column):
            raise StaleTable(f"{search.table}: the projection was replaced during a top_k")
        slots = table.slots.index.find(keys)
        if len(found := slots.nonzero()[0]):
            scorer.offer_at(column.tensor, slots[found], keys[found], query)
        yield


def _sweep(table: Table, projection: str, column: Column, scorer: Scorer) -> Iterator[None]:
    index, cursor = table.slots.index, table.cursor(projection, with_state=False)
    try:
        while not cursor.finished:
            yield from _score_copies(cursor, scorer)
            slots, owed = cursor.pass_over(scorer.piece_rows())
            if owed.any():
                scorer.offer(column.tensor[slots], index.keys_in(slots), owed)
            if not cursor.finished:
                yield
    finally:
        cursor.abandon()


def _score_copies(cursor: SnapshotCursor, scorer: Scorer) -> Iterator[None]:
    if chunks := cursor.take_copies():
        (keys, arrays), size = joined(chunks), scorer.piece_rows()
        for start in range(0, len(keys), size):
            scorer.offer_copies(arrays["rows"][start : start + size], keys[start : start + size])
            yield


def _in_pieces(among: KeyLists, scorer: Scorer) -> Iterator[tuple[int | None, Keys]]:
    """Some keys at a time, with the query that they are for, or None if they are for all."""
    is_shared = among.offsets is None
    size = min(_KEYS_PER_PIECE, scorer.piece_rows(one_query=not is_shared))
    ends = np.array([0, len(among.keys)]) if among.offsets is None else among.offsets
    for query in np.diff(ends).nonzero()[0]:
        keys = among.keys[ends[query] : ends[query + 1]]
        for start in range(0, len(keys), size):
            yield None if is_shared else int(query), keys[start : start + size]
