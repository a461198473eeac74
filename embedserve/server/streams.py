"""Serves one long-lived stream: requests in order, answers as they are ready, memory bounded."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import grpc

from embedserve.core.limits import KIB, STREAM_BACKLOG_BYTES
from embedserve.server.admission import Budget

# Counted for every message, so that tiny ones are bounded too.
OVERHEAD_BYTES = 4 * KIB
_WRITE_TIMEOUT_S = 60.0


class Later(NamedTuple):
    """Replies that are not ready yet, and the memory that is tied up until they are.

    `size_bytes` is None for a push that waits for its group. The waiting room bounds those, and
    to stop reading for them could keep out the very batch that they wait for.
    """

    replies: Awaitable[Sequence[bytes]]
    size_bytes: int | None


Answer: TypeAlias = Sequence[bytes] | Later


class Stream:
    """A client that does not read its answers is no longer read from, and in the end is cut off.

    So it holds up no one else. Unsent replies count against the server's `memory`.
    """

    def __init__(
        self, context: Any, begin: Callable[[bytes], Awaitable[Answer]], memory: Budget
    ) -> None:
        self._context, self._begin, self._memory = context, begin, memory
        self._unsent_bytes = 0
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._backlog_bytes = 0
        self._shrunk = asyncio.Event()
        self._pending: set[asyncio.Task[None]] = set()
        self._is_idle = False
        self.cut_short = ""  # why, if the server ended the stream
        self._reading = asyncio.create_task(self._read_all())

    async def serve(self) -> None:
        reading, writing = self._reading, asyncio.create_task(self._write_all())
        try:
            await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
            while not writing.done() and (
                self._backlog_bytes or (self._pending and not self.cut_short)
            ):
                self._shrunk.clear()
                await self._shrunk.wait()
            if reading.done() and not reading.cancelled():
                reading.result()
        finally:
            reading.cancel()
            writing.cancel()
            try:
                await asyncio.sleep(0)  # a task cancelled before it starts would not clean up
            finally:
                for task in self._pending:
                    task.cancel()
                self._count_unsent(-self._unsent_bytes)

    def drain(self) -> None:
        """Take no more requests, and end once those taken are answered."""
        self.cut_short = "the server is stopping"
        self._shrunk.set()
        if self._is_idle:
            self._reading.cancel()

    async def _read_all(self) -> None:
        while not self.cut_short:
            self._is_idle = True
            request = await self._context.read()
            self._is_idle = False
            if request is grpc.aio.EOF:
                return
            answer = await self._begin(request)
            del request
            if isinstance(answer, Later):
                task = asyncio.create_task(self._await_replies(answer))
                self._pending.add(task)
                self._backlog_bytes += _weight(answer)
            else:
                self._post(answer)
            del answer
            while self._backlog_bytes > STREAM_BACKLOG_BYTES:
                self._shrunk.clear()
                await self._shrunk.wait()

    async def _await_replies(self, later: Later) -> None:
        self._post(await later.replies)
        self._pending.discard(asyncio.current_task())
        self._release(_weight(later))

    def _post(self, replies: Sequence[bytes]) -> None:
        for reply in replies:
            self._backlog_bytes += len(reply) + OVERHEAD_BYTES
            self._count_unsent(len(reply))
            self._outbox.put_nowait(reply)

    async def _write_all(self) -> None:
        try:
            while True:
                reply = await self._outbox.get()
                async with asyncio.timeout(_WRITE_TIMEOUT_S):
                    await self._context.write(reply)
                self._count_unsent(-len(reply))
                self._release(len(reply) + OVERHEAD_BYTES)
        except TimeoutError:
            self.cut_short = f"the client has read no reply for {_WRITE_TIMEOUT_S:g} s"
        except grpc.aio.BaseError:
            pass  # the client has gone
        finally:
            self._shrunk.set()

    def _count_unsent(self, size_bytes: int) -> None:
        self._unsent_bytes += size_bytes
        self._memory.used += size_bytes

    def _release(self, size_bytes: int) -> None:
        self._backlog_bytes -= size_bytes
        self._shrunk.set()


def _weight(later: Later) -> int:
    return 0 if later.size_bytes is None else later.size_bytes + OVERHEAD_BYTES
