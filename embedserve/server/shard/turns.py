"""A shard's one lock. Whoever holds it keeps it for milliseconds; long jobs take many turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Turns:
    """First come, first served, so that a long job cannot starve requests."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = asyncio.Lock()
        self._waiting = 0  # the lock looks free while it passes to the next in line
        self._worker = ThreadPoolExecutor(1, "embedserve-turn")

    async def take(self, work: Callable[[], T], *, heavy: bool = False) -> T:
        """Light work runs on the event loop, since handing it to a thread would cost more."""
        if not (heavy or self._waiting or self._lock.locked()):
            return work()
        self._waiting += 1
        try:
            await self._lock.acquire()
        finally:
            self._waiting -= 1
        if not heavy:
            try:
                return work()
            finally:
                self._lock.release()
        running = self._loop.run_in_executor(self._worker, work)
        running.add_done_callback(self._release)  # not before, even if this caller is cancelled
        return await asyncio.shield(running)

    def from_thread(self, work: Callable[[], T]) -> T:
        return asyncio.run_coroutine_threadsafe(self.take(work, heavy=True), self._loop).result()

    def _release(self, running: "asyncio.Future[T]") -> None:
        running.exception()  # seen, in case its caller has gone
        self._lock.release()
