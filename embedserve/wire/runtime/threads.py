"""The runtime of `Client`: every await blocks the calling thread.

Handing a reply from one thread to another would cost as much as the round trip. So a caller that
waits is itself the one who polls the sockets: the leader. Callers who come meanwhile sleep until
the leader sets their promise, or leaves and wakes one of them to lead. One background thread polls
when no caller does, to answer pings and to keep writers' pushes moving.

Ctrl-C may strike a caller anywhere. A connection that it was reading or writing is then closed,
and what was on it is sent again as after any other failure. A signal handler that makes a
call of its own takes over as the leader, or is refused if it has struck in the middle of I/O.
"""

import logging
import select
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, TypeVar

import grpc

from embedserve.core.errors import FailedPrecondition
from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials
from embedserve.wire.http2.connection import Connection
from embedserve.wire.messages.errors import broken, from_rpc_error
from embedserve.wire.runtime.interface import Metadata

T = TypeVar("T")

# How long pushes are left without a caller that polls, before the background thread does.
_UNATTENDED_S = 0.003
_TICK_S = 1.0
_log = logging.getLogger(__name__)


def run(work: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine whose awaits all block."""
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("a coroutine of the blocking client tried to suspend")


class ThreadRuntime:
    def __init__(self, credentials: Credentials | None = None) -> None:
        self.credentials = credentials or Credentials()
        self.lock: AbstractContextManager[Any] = threading.RLock()
        self._holds_lock: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self._connections: dict[int, Connection] = {}
        self._poll = select.poll()
        self._polls = 0
        self._leader: _Promise[Any] | None = None
        self._leader_thread = 0
        self._leader_is_asleep = False
        self._followers: dict[_Promise[Any], None] = {}
        # A byte written to the second wakes the leader. They are made at first need, so that a
        # client that is inherited by a fork before its first call shares nothing with its parent.
        self._waker: tuple[socket.socket, socket.socket] | None = None
        self._unattended: set[Callable[[], bool]] = set()
        self._has_unattended = threading.Event()
        self._background: threading.Thread | None = None
        self._is_closed = False

    def check_caller(self) -> None:
        """Any thread will do, unless it is in the middle of this client's own work."""
        if self._holds_lock():
            raise FailedPrecondition(
                "a signal handler has called the client while it was sending or receiving; set a "
                "flag in the handler and make the call outside it, or use a second client"
            )

    def channel(self, address: Address, metadata: Metadata = ()) -> "_Channel":
        return _Channel(self.credentials, str(address), metadata)

    async def connect(self, address: Address) -> Connection:
        peer = self.credentials.open_socket(address)
        with self.lock:
            if self._is_closed:
                peer.close()
                raise OSError("the client is closed")
            if self._background is None:
                self._background = _start("embedserve-io", self._poll_in_background)
            return Connection(peer, self)

    def keep_polling(self, is_needed: Callable[[], bool]) -> None:
        self._unattended.add(is_needed)
        if not self._has_unattended.is_set():
            self._has_unattended.set()

    def promise(self) -> "_Promise[Any]":
        return _Promise(self)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        _start("embedserve-task", lambda: run(work))

    def expose(self, work: Coroutine[Any, Any, None]) -> None:
        run(work)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            for connection in list(self._connections.values()):
                connection.close("the client was closed")
            self._has_unattended.set()
            self._wake_leader()
            if self._leader is None:
                self._close_waker()

    def close_soon(self) -> None:
        """It takes no lock, since the garbage collector may call it anywhere."""
        self._is_closed = True  # which the background thread sees within a tick
        if self._background is None:
            self._close_waker()

    # As the connections' poller.

    def watch(self, connection: Connection, *, writable: bool) -> None:
        self._connections[connection.fileno] = connection
        self._poll.register(connection.fileno, select.POLLIN | select.POLLOUT * writable)
        self._wake_leader()

    def forget(self, connection: Connection) -> None:
        if self._connections.get(connection.fileno) is connection:
            with suppress(KeyError):
                self._poll.unregister(connection.fileno)
            del self._connections[connection.fileno]
            self._wake_leader()

    # For promises.

    def lead_or_follow(self, promise: "_Promise[Any]") -> bool:
        """Whether to poll. If not, sleep on `promise.sleep`, unless the value has come."""
        with self.lock:
            if promise.value is not None:
                promise.sleep = None
                return False
            thread = threading.get_ident()
            if self._leader not in (None, promise) and self._leader_thread == thread:
                self._depose_leader()
            if self._leader is None or self._leader is promise:
                self._leader, self._leader_thread, self._leader_is_asleep = promise, thread, True
                self._waker = self._waker or self._open_waker()
                return True
            promise.sleep = threading.Lock()
            promise.sleep.acquire()
            self._followers[promise] = None
            return False

    def poll_once(self, timeout_s: float) -> None:
        events = self._poll.poll(1000 * timeout_s if timeout_s < _TICK_S else 1000 * _TICK_S)
        with self.lock:
            self._leader_is_asleep = False
            self._polls += 1
            for fileno, event in events:
                connection = self._connections.get(fileno)
                if connection is None:
                    if self._waker and fileno == self._waker[0].fileno():
                        with suppress(BlockingIOError):  # a signal handler's call has read it
                            self._waker[0].recv(4096, socket.MSG_DONTWAIT)
                    continue
                try:
                    if event != select.POLLOUT:
                        connection.on_readable()
                    if event & select.POLLOUT:
                        connection.on_writable()
                except BaseException:
                    connection.close("the connection was interrupted")
                    raise

    def leave(self, promise: "_Promise[Any]") -> None:
        with self.lock:
            if self._leader is promise:
                self._leader, self._leader_is_asleep = None, False
            if self._followers:
                self._followers.pop(promise, None)
                if self._leader is None and self._followers:
                    next(iter(self._followers)).wake()

    def _depose_leader(self) -> None:
        """Take over from the leader that a signal handler has interrupted, perhaps in its poll."""
        self._leader, self._poll = None, select.poll()
        for connection in list(self._connections.values()):
            self.watch(connection, writable=connection.is_blocked)
        if self._waker:
            self._poll.register(self._waker[0], select.POLLIN)

    def _wake_leader(self) -> None:
        if self._leader_is_asleep and self._waker:
            self._waker[1].send(b"\0")
            self._leader_is_asleep = False

    def _open_waker(self) -> tuple[socket.socket, socket.socket]:
        waker = socket.socketpair()
        self._poll.register(waker[0], select.POLLIN)
        return waker

    def _close_waker(self) -> None:
        if waker := self._waker:
            self._waker = None
            self._poll.unregister(waker[0])
            for end in waker:
                end.close()

    # The background thread.

    def _poll_in_background(self) -> None:
        next_tick = time.monotonic() + _TICK_S
        while not self._is_closed:
            try:
                polls = self._polls
                if self._has_unattended.wait(next_tick - time.monotonic()):
                    time.sleep(_UNATTENDED_S)
                if self._polls == polls:
                    self._stand_in(until=next_tick)
                with self.lock:
                    self._note_attended()
                    if time.monotonic() >= next_tick:
                        next_tick = time.monotonic() + _TICK_S
                        for connection in list(self._connections.values()):
                            connection.tick()
            except Exception:
                _log.exception("a connection failed")
        self.close()

    def _stand_in(self, until: float) -> None:
        """Lead for one poll, and for more while pushes are unattended and no caller wants to."""
        promise: _Promise[Any] = _Promise(self)
        try:
            while not self._followers and not self._is_closed and self.lead_or_follow(promise):
                with self.lock:
                    left_s = max(0, until - time.monotonic()) if self._note_attended() else 0
                self.poll_once(left_s)
                if not left_s:
                    break
        finally:
            self.leave(promise)

    def _note_attended(self) -> bool:
        """Forget what no longer needs polling. Returns whether anything still does."""
        self._unattended = {is_needed for is_needed in self._unattended if is_needed()}
        if not self._unattended and not self._is_closed:
            self._has_unattended.clear()
        return bool(self._unattended)


class _Promise(Generic[T]):
    __slots__ = ("_runtime", "sleep", "value")

    def __init__(self, runtime: ThreadRuntime) -> None:
        self._runtime = runtime
        self.value: T | None = None
        self.sleep: threading.Lock | None = None  # a bare lock wakes faster than an Event

    def set(self, value: T) -> None:
        if self.value is None:
            self.value = value
        runtime = self._runtime
        if runtime._leader is not self:
            if self in runtime._followers:
                runtime.leave(
                    self
                )  # for it, so that many who wake at once do not queue at the lock
            self.wake()
        elif runtime._leader_is_asleep:
            runtime._wake_leader()

    def wake(self) -> None:
        if self.sleep and self.sleep.locked():
            self.sleep.release()

    async def wait(self, deadline: float | None) -> T | None:
        runtime = self._runtime
        try:
            while self.value is None:
                left_s = _TICK_S if deadline is None else deadline - time.monotonic()
                if left_s <= 0:
                    break
                if runtime.lead_or_follow(self):
                    runtime.poll_once(left_s)
                elif self.sleep:
                    self.sleep.acquire(timeout=min(left_s, _TICK_S))
            if runtime._leader is self or self in runtime._followers:
                runtime.leave(self)
        except BaseException:  # not `finally`, since the interrupt may strike `leave` itself
            runtime.leave(self)
            raise
        return self.value


class _Channel:
    def __init__(self, credentials: Credentials, target: str, metadata: Metadata) -> None:
        self._target, self._metadata = target, metadata + credentials.metadata
        self._channel = credentials.open_channel(grpc, target)

    async def call(self, path: str, request: bytes, timeout_s: float) -> bytes:
        try:
            method: Any = self._channel.unary_unary(path)
            return bytes(method(request, timeout=timeout_s, metadata=self._metadata))
        except grpc.RpcError as failure:
            raise from_rpc_error(failure, self._target) from None
        except ValueError as failure:  # the channel is closed
            raise broken(self._target, str(failure)) from None

    async def close(self) -> None:
        self._channel.close()


def _start(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
