"""The runtime of `AsyncClient` and of the gateway, and the poller that servers use too."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import grpc

from embedserve.core.errors import FailedPrecondition
from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials
from embedserve.wire.http2.connection import Connection
from embedserve.wire.messages.errors import broken, from_rpc_error
from embedserve.wire.runtime.interface import Metadata

T = TypeVar("T")

_log = logging.getLogger(__name__)


class LoopPoller:
    """Has the running event loop poll connections, and tick them while there are any."""

    def __init__(self) -> None:
        self.connections: dict[Connection, None] = {}  # oldest first
        self._loop = asyncio.get_running_loop()
        self._ticker: asyncio.TimerHandle | None = None

    def watch(self, connection: Connection, *, writable: bool) -> None:
        if connection not in self.connections:
            self.connections[connection] = None
            self._loop.add_reader(connection.fileno, _guarded, connection, connection.on_readable)
            self._ticker = self._ticker or self._loop.call_later(1, self._tick)
        if writable:
            self._loop.add_writer(connection.fileno, _guarded, connection, connection.on_writable)
        else:
            self._loop.remove_writer(connection.fileno)

    def forget(self, connection: Connection) -> None:
        if connection in self.connections:
            del self.connections[connection]
            if not self._loop.is_closed():
                self._loop.remove_reader(connection.fileno)
                self._loop.remove_writer(connection.fileno)

    def close(self) -> None:
        for connection in list(self.connections):
            connection.close()

    def _tick(self) -> None:
        self._ticker = self._loop.call_later(1, self._tick) if self.connections else None
        for connection in list(self.connections):
            connection.tick()


def _guarded(connection: Connection, handle: Callable[[], None]) -> None:
    try:
        handle()
    except BaseException as fault:  # it may have stopped in the middle of a frame
        connection.close("the connection was interrupted")
        if not isinstance(fault, Exception):
            raise
        _log.exception("a connection failed")


class LoopRuntime:
    def __init__(self, credentials: Credentials | None = None) -> None:
        self.credentials = credentials or Credentials()
        self.lock: AbstractContextManager[Any] = nullcontext()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._poller: LoopPoller | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        self._is_closed = False

    def check_caller(self) -> None:
        loop = asyncio.get_running_loop()
        self._loop = self._loop or loop
        if self._loop is not loop:
            raise FailedPrecondition("an AsyncClient belongs to the event loop of its first call")

    def channel(self, address: Address, metadata: Metadata = ()) -> "_Channel":
        return _Channel(self.credentials, str(address), metadata)

    async def connect(self, address: Address) -> Connection:
        # On a thread of its own, since a few that hang would use up the loop's own executor.
        opened: Future[socket.socket] = Future()
        opened.set_running_or_notify_cancel()
        threading.Thread(target=self._open_socket, args=(address, opened), daemon=True).start()
        peer = await asyncio.wrap_future(opened)
        if self._is_closed:
            peer.close()
            raise OSError("the client is closed")
        self._poller = self._poller or LoopPoller()
        return Connection(peer, self._poller)

    def keep_polling(self, is_needed: Callable[[], bool]) -> None:
        """The event loop always does."""

    def promise(self) -> "_Promise[Any]":
        return _Promise()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def expose(self, work: Coroutine[Any, Any, None]) -> Coroutine[Any, Any, None]:
        return work

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def close(self) -> None:
        self._is_closed = True
        if self._poller:
            self._poller.close()

    def close_soon(self) -> None:
        """`close`, from any thread."""
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.close)

    def _open_socket(self, address: Address, opened: "Future[socket.socket]") -> None:
        try:
            opened.set_result(self.credentials.open_socket(address))
        except Exception as error:
            opened.set_exception(error)


class _Promise(Generic[T]):
    __slots__ = ("_future",)

    def __init__(self) -> None:
        self._future: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()

    def set(self, value: T | None) -> None:
        if not self._future.done():
            self._future.set_result(value)

    async def wait(self, deadline: float | None) -> T | None:
        if deadline is None:
            return await self._future
        timer = self._future.get_loop().call_later(deadline - time.monotonic(), self.set, None)
        try:
            return await self._future
        finally:
            timer.cancel()


class _Channel:
    def __init__(self, credentials: Credentials, target: str, metadata: Metadata) -> None:
        self._target, self._metadata = target, metadata + credentials.metadata
        self._channel = credentials.open_channel(grpc.aio, target)

    async def call(self, path: str, request: bytes, timeout_s: float) -> bytes:
        try:
            method: Any = self._channel.unary_unary(path)
            return bytes(await method(request, timeout=timeout_s, metadata=self._metadata))
        except grpc.aio.AioRpcError as failure:
            raise from_rpc_error(failure, self._target) from None
        except grpc.aio.UsageError as failure:
            raise broken(self._target, str(failure)) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # It is grpcio that cancels, when the channel is closed, and not the caller.
            raise broken(self._target, "the connection was closed") from None

    async def close(self) -> None:
        await self._channel.close()
