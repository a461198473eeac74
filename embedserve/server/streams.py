"""Serves one long-lived stream: requests in order, answers as they are ready, memory bounded."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import grpc

from embedserve.core.limits import KIB, STREAM_BACKLOG_BYTES

# Counted for every message, so that tiny ones are bounded too.
_OVERHEAD_BYTES = 4 * KIB


class Later(NamedTuple):
    """Replies that are not ready yet, and the memory that is tied up until they are.

    `size_bytes` is None for a push that waits for its group. The waiting room bounds those, and
    to stop reading for them could keep out the very batch that they wait for.
    """

    replies: Awaitable[Sequence[bytes]]
    size_bytes: int | None


Answer: TypeAlias = Sequence[bytes] | Later


class Stream:
    """A client that does not read its answers is no longer read from, and holds up no one else."""

    def __init__(self, context: Any, begin: Callable[[bytes], Awaitable[Answer]]) -> None:
        self._context, self._begin = context, begin
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._backlog_bytes = 0
        self._shrunk = asyncio.Event()
        self._pending: set[asyncio.Task[None]] = set()
        self.was_drained = self._is_idle = False
        self._reading = asyncio.create_task(self._read_all())

    async def serve(self) -> None:
        reading, writing = self._reading, asyncio.create_task(self._write_all())
        try:
            await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
            while not writing.done() and (
                self._backlog_bytes or (self._pending and not self.was_drained)
            ):
                self._shrunk.clear()
                await self._shrunk.wait()
            if reading.done() and not reading.cancelled():
                reading.result()
        finally:
            for task in (reading, writing, *self._pending):
                task.cancel()

    def drain(self) -> None:
        """Take no more requests, and end once those taken are answered."""
        self.was_drained = True
        self._shrunk.set()
        if self._is_idle:
            self._reading.cancel()

    async def _read_all(self) -> None:
        while not self.was_drained:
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
            self._backlog_bytes += len(reply) + _OVERHEAD_BYTES
            self._outbox.put_nowait(reply)

    async def _write_all(self) -> None:
        try:
            while True:
                reply = await self._outbox.get()
                await self._context.write(reply)
                self._release(len(reply) + _OVERHEAD_BYTES)
        except grpc.aio.BaseError:
            pass  # the client has gone
        finally:
            self._shrunk.set()

    def _release(self, size_bytes: int) -> None:
        self._backlog_bytes -= size_bytes
        self._shrunk.set()


def _weight(later: Later) -> int:
    return 0 if later.size_bytes is None else later.size_bytes + _OVERHEAD_BYTES
