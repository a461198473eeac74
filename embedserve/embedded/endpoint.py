"""Rows to and from an engine in this process, by function calls."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import copy

from embedserve.core.errors import DeadlineExceeded, Error, Internal, Unavailable
from embedserve.core.reads import Read, Result
from embedserve.core.retrieval import Ranking, Search
from embedserve.core.tickets import Push
from embedserve.engine.shard import ShardEngine
from embedserve.server.shard.lookup_plan import read_in_process
from embedserve.server.shard.searches import ShardSearches
from embedserve.wire.runtime.interface import Runtime

_log = logging.getLogger(__name__)


class LocalEndpoint:
    """An `Endpoint`. Reads run in the caller's thread, since they change nothing.

    Pushes run on `loop`, where Ctrl-C cannot stop one halfway.
    """

    def __init__(
        self, engine: ShardEngine, runtime: Runtime, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._engine, self._runtime, self._loop = engine, runtime, loop
        self._searches = ShardSearches(engine)

    def look_up(
        self,
        reads: Sequence[Read],
        deadline: float | None,
        done: Callable[[list[Result] | Error], None],
    ) -> None:
        engine = self._engine
        try:
            with engine.lock:
                for read in reads:
                    engine.resolve(read.table.ref)
                results = read_in_process(engine, reads)
        except Error as error:
            done(error)
        else:
            done(results)

    def top_k(
        self, search: Search, deadline: float | None, done: Callable[[Ranking | Error], None]
    ) -> None:
        """On threads, since the caller holds the runtime's lock, and shards work side by side."""

        async def rank() -> None:
            outcome: Ranking | Error = Unavailable("the client was closed")
            try:
                outcome = await self._searches.rank(search, deadline)
            except Error as error:
                outcome = error
            except Exception as fault:
                _log.exception("a top_k failed")
                outcome = Internal(f"top_k failed in the engine: {fault!r}")
            finally:
                with self._runtime.lock:
                    done(outcome)

        asyncio.run_coroutine_threadsafe(rank(), self._loop)

    def push(
        self, push: Push, deadline: float | None, done: Callable[[Error | None], None]
    ) -> None:
        self._loop.call_soon_threadsafe(self._apply, push, deadline, done)

    def _apply(
        self, push: Push, deadline: float | None, done: Callable[[Error | None], None]
    ) -> None:
        engine, member = self._engine, push.ticket and push.ticket.membership
        try:
            if deadline is not None and time.monotonic() > deadline:
                raise DeadlineExceeded("the push's deadline passed before its turn came")
            with engine.lock:
                for table in member.tables if member else [each.table for each in push.updates]:
                    engine.resolve(table.ref)
                held = engine.push(push)
        except Error as error:
            self._answer(done, error)
        except Exception as fault:
            _log.exception("a push failed")
            self._answer(done, Internal(f"the push failed in the engine: {fault!r}"), applied=True)
        else:
            self._after(held, done, lambda: self._acknowledge(done), applied=False)

    def _acknowledge(self, done: Callable[[Error | None], None]) -> None:
        self._after(self._engine.durable(), done, lambda: self._answer(done, None), applied=True)

    def _after(
        self,
        awaited: "Future[None] | None",
        done: Callable[[Error | None], None],
        then: Callable[[], None],
        *,
        applied: bool,
    ) -> None:
        """Call `then` on the loop once `awaited` has succeeded, or answer with its error."""

        def go_on(ended: "asyncio.Future[None]") -> None:
            error = ended.exception()
            self._answer(done, copy(error), applied) if isinstance(error, Error) else then()

        if awaited is None:
            then()
        else:
            asyncio.wrap_future(awaited).add_done_callback(go_on)

    def _answer(
        self, done: Callable[[Error | None], None], error: Error | None, applied: bool = False
    ) -> None:
        if error and applied:
            error.maybe_applied = True
        with self._runtime.lock:
            done(error)
