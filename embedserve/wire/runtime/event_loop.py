"""The runtime of `AsyncClient` and of the gateway."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import grpc

from embedserve.core.errors import Error, FailedPrecondition
from embedserve.wire.credentials import Credentials
from embedserve.wire.messages.errors import broken, from_rpc_error
from embedserve.wire.runtime.interface import Metadata, Request


class AsyncioRuntime:
    def __init__(self, credentials: Credentials | None = None) -> None:
        self._credentials = credentials or Credentials()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    def channel(self, target: str, metadata: Metadata) -> "_Channel":
        return _Channel(self._credentials, target, metadata)

    def check_caller(self) -> None:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise FailedPrecondition("an AsyncClient belongs to the event loop of its first call")

    def signal(self) -> "_Signal":
        return _Signal()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def expose(self, work: Coroutine[Any, Any, None]) -> Coroutine[Any, Any, None]:
        return work

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class _Signal:
    def __init__(self) -> None:
        self._future: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    def set(self, in_time: bool = True) -> None:
        if not self._future.done():
            self._future.set_result(in_time)

    async def wait(self, timeout_s: float | None) -> bool:
        if timeout_s is None:
            return await self._future
        timer = self._future.get_loop().call_later(timeout_s, self.set, False)
        try:
            return await self._future
        finally:
            timer.cancel()


class _Channel:
    def __init__(self, credentials: Credentials, target: str, metadata: Metadata) -> None:
        self._target, self._metadata = target, metadata + credentials.metadata
        self._channel = credentials.connect(grpc.aio, target)
        self._streams: set[asyncio.Task[None]] = set()

    async def call(self, path: str, request: bytes, timeout_s: float) -> bytes:
        try:
            method: Any = self._channel.unary_unary(path)
            return bytes(await method(request, timeout=timeout_s, metadata=self._metadata))
        except grpc.aio.AioRpcError as failure:
            raise from_rpc_error(failure, self._target) from None
        except grpc.aio.UsageError as failure:
            raise broken(self._target, str(failure)) from None

    def stream(
        self,
        path: str,
        on_reply: Callable[[bytes], None],
        on_end: Callable[[Error], None],
        quick: bool,
    ) -> Callable[[Request], None]:
        requests: asyncio.Queue[Request] = asyncio.Queue()
        task = asyncio.create_task(self._run(path, requests, on_reply, on_end))
        self._streams.add(task)
        task.add_done_callback(self._streams.discard)
        return requests.put_nowait

    async def close(self) -> None:
        await asyncio.sleep(0)  # a task cancelled before it starts would not report its end
        for task in self._streams:
            task.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)
        await self._channel.close()

    async def _run(
        self,
        path: str,
        requests: asyncio.Queue[Request],
        on_reply: Callable[[bytes], None],
        on_end: Callable[[Error], None],
    ) -> None:
        error = broken(self._target, "the stream was closed")
        try:
            call: Any = self._channel.stream_stream(path)(metadata=self._metadata)
            writing = asyncio.create_task(_write_all(call, requests))
            try:
                while (reply := await call.read()) is not grpc.aio.EOF:
                    on_reply(reply)
            finally:
                writing.cancel()
                call.cancel()
        except grpc.aio.AioRpcError as failure:
            # A write that meets a broken connection ends the call as INTERNAL.
            if failure.code() != grpc.StatusCode.INTERNAL:
                error = from_rpc_error(failure, self._target)
        except grpc.aio.UsageError:
            pass  # the channel is closed
        finally:
            on_end(error)


async def _write_all(call: Any, requests: asyncio.Queue[Request]) -> None:
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader reports the end
        while True:
            if (data := (await requests.get())()) is not None:
                await call.write(data)
                del data
