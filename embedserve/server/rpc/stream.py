"""Serves one long-lived stream: requests in order, answers as they are ready, memory bounded."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import grpc

from embedserve.core.limits import KIB, MIB, STREAM_BACKLOG_BYTES
from embedserve.server.rpc.budget import Budget

# Counted for every message, so that tiny ones are bounded too.
OVERHEAD_BYTES = 4 * KIB
# A deadline counts from when its request is read, so reading goes on while one waits its turn.
_READ_AHEAD_BYTES = 2 * MIB
# A small request is answered first, for its latency. Behind a large one, the next read goes first.
_ANSWERED_FIRST_BYTES = 16 * KIB


class Later(NamedTuple):
    """Replies that are not ready yet, and the memory that is tied up until they are.

    `size_bytes` is None for a push that waits for its group. The waiting room bounds those, and
    to stop reading for them could keep out the very batch that they wait for.
    """

    replies: Awaitable[Sequence[bytes]]
    size_bytes: int | None


Answer: TypeAlias = Sequence[bytes] | Later


class _Bell:
    """Wakes one waiter, at a fraction of what an `asyncio.Queue` or `Event` costs."""

    def __init__(self) -> None:
        self._new_future = asyncio.get_running_loop().create_future
        self._rung: asyncio.Future[None] | None = None

    def wait(self) -> Awaitable[None]:
        self._rung = self._new_future()
        return self._rung

    def ring(self, *_: object) -> None:
        if self._rung and not self._rung.done():
            self._rung.set_result(None)


class Stream:
    """A client that does not read its answers is no longer read from.

    `begin` takes a request and its time of arrival. Queued messages count against `memory`.
    """

    def __init__(
        self, context: Any, begin: Callable[[bytes, float], Awaitable[Answer]], memory: Budget
    ) -> None:
        self._context, self._begin, self._memory = context, begin, memory
        self._inbox: deque[tuple[bytes, float]] = deque()
        self._outbox: deque[bytes] = deque()
        self._inbox_bytes = self._backlog_bytes = self._charged_bytes = 0
        self._may_read, self._may_begin, self._may_write, self._may_end = (
            _Bell() for _ in range(4)
        )
        self._pending: set[asyncio.Task[None]] = set()
        self._is_beginning = False
        self.cut_short = ""  # why, if the server ended the stream
        self.writing_since: float | None = None
        self._reading = asyncio.create_task(self._read_all())
        self._writing = asyncio.create_task(self._write_all())

    async def serve(self) -> None:
        beginning = asyncio.create_task(self._begin_all())
        tasks = (self._reading, self._writing, beginning)
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.add_done_callback(self._may_end.ring)
            while not (self._writing.done() or beginning.done() or self._is_done):
                await self._may_end.wait()
            for task in tasks:
                if task.done() and not task.cancelled():
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            try:
                await asyncio.sleep(0)  # a task cancelled before it starts would not clean up
            finally:
                for task in self._pending:
                    task.cancel()
                self._charge(-self._charged_bytes)

    def drain(self) -> None:
        """Take no more requests, and end once those taken are answered."""
        self.cut_short = "the server is stopping"
        self._reading.cancel()
        self._may_end.ring()

    def cut_off(self) -> None:
        self.cut_short = "this client left its replies unread while the server was short of memory"
        self.writing_since = None
        self._writing.cancel()

    @property
    def _is_done(self) -> bool:
        waits_for_groups = self._pending and not self.cut_short
        return not (
            self._inbox_bytes or self._is_beginning or self._backlog_bytes or waits_for_groups
        )

    async def _read_all(self) -> None:
        while (request := await self._context.read()) is not grpc.aio.EOF:
            self._inbox.append((request, time.monotonic()))
            size_bytes = self._charge(len(request) + OVERHEAD_BYTES)
            self._inbox_bytes += size_bytes
            self._may_begin.ring()
            del request
            if size_bytes < _ANSWERED_FIRST_BYTES:
                await asyncio.sleep(0)  # for it to be begun,
                await asyncio.sleep(0)  # and its reply sent, before the next read is set up
            while self._inbox_bytes >= _READ_AHEAD_BYTES:
                await self._may_read.wait()

    async def _begin_all(self) -> None:
        while True:
            while not self._inbox or self._backlog_bytes > STREAM_BACKLOG_BYTES:
                await self._may_begin.wait()
            request, arrival = self._inbox.popleft()
            self._inbox_bytes += self._charge(-len(request) - OVERHEAD_BYTES)
            self._is_beginning = True
            self._may_read.ring()
            answer = await self._begin(request, arrival)
            if isinstance(answer, Later):
                self._pending.add(asyncio.create_task(self._await_replies(answer)))
                self._backlog_bytes += _weight(answer)
                self._may_end.ring()
            else:
                self._post(answer)
            self._is_beginning = False
            del request, answer

    async def _await_replies(self, later: Later) -> None:
        self._post(await later.replies)
        self._pending.discard(asyncio.current_task())
        self._backlog_bytes -= _weight(later)
        self._may_begin.ring()

    def _post(self, replies: Sequence[bytes]) -> None:
        for reply in replies:
            self._backlog_bytes += self._charge(len(reply) + OVERHEAD_BYTES)
        self._outbox += replies
        self._may_write.ring()

    async def _write_all(self) -> None:
        try:
            while True:
                while not self._outbox:
                    self._may_end.ring()
                    await self._may_write.wait()
                reply = self._outbox.popleft()
                self.writing_since = time.monotonic()
                await self._context.write(reply)
                self.writing_since = None
                self._backlog_bytes += self._charge(-len(reply) - OVERHEAD_BYTES)
                if self._inbox:
                    self._may_begin.ring()
                del reply
        except grpc.aio.BaseError:
            pass  # the client has gone

    def _charge(self, size_bytes: int) -> int:
        self._charged_bytes += size_bytes
        self._memory.used += size_bytes
        return size_bytes


def _weight(later: Later) -> int:
    return 0 if later.size_bytes is None else later.size_bytes + OVERHEAD_BYTES
