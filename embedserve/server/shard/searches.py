"""Runs a shard's searches on threads of their own, so that its event loop goes on serving.

On an idle shard, a small search begins on the loop itself. Waking a thread and pausing between
steps would add a fifth to its time.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from embedserve.core.errors import DeadlineExceeded, Overloaded
from embedserve.core.limits import MAX_SEARCHES
from embedserve.core.retrieval import Ranking, Search
from embedserve.engine.search import RunningSearch
from embedserve.engine.shard import ShardEngine
from embedserve.server.metrics.requests import RequestMetrics

# So many searches take turns, step by step, so that a long one does not hold up the short ones.
_THREADS = 4
_RETRY_AFTER_S = 0.05
_STEPS_ON_LOOP = 10  # few, since threads that want the lock may not get it between them
_SMALL = 8_192  # numbers in the queries, the results and the longer list of keys


class ShardSearches:
    """A `Searcher`. Use it on one event loop."""

    shard_count = 1

    def __init__(
        self, engine: ShardEngine, metrics: RequestMetrics | None = None, *, owns_loop: bool = False
    ) -> None:
        self._owns_loop = owns_loop  # rather than sharing it with other shards
        self._engine, self._metrics, self.resolve = engine, metrics, engine.resolve
        self._threads = ThreadPoolExecutor(_THREADS, "embedserve-search")
        self._unanswered = 0

    async def find(
        self, decode: Callable[[], Awaitable[Search]], deadline: float | None
    ) -> tuple[Search, Ranking]:
        search = await decode()
        return search, await self.rank(search, deadline)

    async def rank(self, search: Search, deadline: float | None) -> Ranking:
        """If it is cancelled, or `deadline` passes, the search ends at its next step."""
        if self._unanswered >= MAX_SEARCHES:
            raise Overloaded(
                f"a shard has {MAX_SEARCHES} top_k calls under way, the limit",
                limit="top_k_calls",
                retry_after_s=_RETRY_AFTER_S,
            )
        has_ended, busy_s = threading.Event(), 0.0
        begun: RunningSearch | None = None

        def check_wanted() -> None:
            if has_ended.is_set() or (deadline is not None and time.monotonic() > deadline):
                raise DeadlineExceeded(f"{search.table}: the deadline passed before top_k ended")

        def run() -> Ranking:
            nonlocal busy_s
            began_s = time.thread_time()
            try:
                return (begun or RunningSearch(self._engine, search)).finish(check_wanted)
            finally:
                busy_s = time.thread_time() - began_s

        self._unanswered += 1
        try:
            if self._owns_loop and self._unanswered == 1 and _is_small(search):
                begun = RunningSearch(self._engine, search)
                await self._step_while_idle(begun, check_wanted)
                if begun.is_done:
                    return begun.finish(check_wanted)
            return await asyncio.wrap_future(self._threads.submit(run))
        finally:
            has_ended.set()
            if begun and not begun.is_done:
                self._threads.submit(begun.abandon)  # which may have to wait for the lock
            self._unanswered -= 1
            if self._metrics:
                self._metrics.worker_busy_s += busy_s

    async def _step_while_idle(self, search: RunningSearch, check: Callable[[], None]) -> None:
        lock = self._engine.lock
        for _ in range(_STEPS_ON_LOOP):
            check()
            if self._unanswered > 1 or search.is_sharing or not lock.acquire(blocking=False):
                return
            try:
                search.step()
            finally:
                lock.release()
            if search.is_done:
                return
            await asyncio.sleep(0)


def _is_small(search: Search) -> bool:
    return search.queries.size + len(search.queries) * search.k + search.listed_keys <= _SMALL
