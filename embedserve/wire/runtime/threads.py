"""The runtime of `Client`: every await blocks the calling thread."""

import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import grpc

from embedserve.core.errors import Error
from embedserve.wire.credentials import Credentials
from embedserve.wire.messages.errors import broken, from_rpc_error
from embedserve.wire.runtime.interface import Metadata, Request

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine whose awaits all block."""
    try:
        work.send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    raise RuntimeError("a coroutine of the blocking client tried to suspend")


class ThreadRuntime:
    def __init__(self, credentials: Credentials | None = None) -> None:
        self._credentials = credentials or Credentials()

    def channel(self, target: str, metadata: Metadata) -> "_Channel":
        return _Channel(self._credentials, target, metadata)

    def check_caller(self) -> None:
        """Any thread will do."""

    def signal(self) -> "_Signal":
        return _Signal()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=run, args=(work,), name="embedserve-task", daemon=True).start()

    def expose(self, work: Coroutine[Any, Any, None]) -> None:
        run(work)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251


class _Signal:
    """A bare lock, which wakes its waiter faster than `threading.Event` does."""

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        self._unset.release()

    async def wait(self, timeout_s: float | None) -> bool:
        return self._unset.acquire(timeout=-1 if timeout_s is None else timeout_s)


class _Channel:
    def __init__(self, credentials: Credentials, target: str, metadata: Metadata) -> None:
        self._target, self._metadata = target, metadata + credentials.metadata
        self._channel = credentials.connect(grpc, target)

    async def call(self, path: str, request: bytes, timeout_s: float) -> bytes:
        try:
            method: Any = self._channel.unary_unary(path)
            return bytes(method(request, timeout=timeout_s, metadata=self._metadata))
        except grpc.RpcError as failure:
            raise from_rpc_error(failure, self._target) from None
        except ValueError as failure:  # the channel is closed
            raise broken(self._target, str(failure)) from None

    def stream(
        self,
        path: str,
        on_reply: Callable[[bytes], None],
        on_end: Callable[[Error], None],
        quick: bool,
    ) -> Callable[[Request], None]:
        requests: SimpleQueue[Request | None] = SimpleQueue()

        def take(reply: bytes) -> bytes:
            """As the deserializer it runs on gRPC's own thread, which saves waking another."""
            on_reply(reply)
            return b""

        def read_all() -> None:
            error = broken(self._target, "the stream was closed")
            try:
                method: Any = self._channel.stream_stream(path, None, take if quick else None)
                for reply in method(_wanted(requests), metadata=self._metadata):
                    if not quick:
                        on_reply(reply)
            except grpc.RpcError as failure:
                error = from_rpc_error(failure, self._target)
            except ValueError:
                pass  # the channel is closed
            finally:
                requests.put(None)
                on_end(error)

        threading.Thread(target=read_all, name="embedserve-stream", daemon=True).start()
        return requests.put

    async def close(self) -> None:
        self._channel.close()


def _wanted(requests: SimpleQueue[Request | None]) -> Iterator[bytes]:
    while request := requests.get():
        if (data := request()) is not None:
            yield data
