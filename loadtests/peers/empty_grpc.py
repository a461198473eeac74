"""The ceiling: embedserve's gRPC, options and messages, with handlers that do nothing.

The server does not even parse a request, and the client sends bytes that it packed beforehand.
A request's last bytes say how many zeros to answer with.
"""

import struct
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from queue import SimpleQueue
from typing import Any

import grpc
import uvloop

from embedserve import tune_allocator
from embedserve.wire.addresses import CHANNEL_OPTIONS, SERVER_OPTIONS

_PATH = "/empty/Stream"
_REPLY_SIZE = struct.Struct("<I")


def asking_for(reply_bytes: int, request: bytes) -> bytes:
    return request + _REPLY_SIZE.pack(reply_bytes)


class EmptyStream:
    """On gRPC's blocking client."""

    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        method: Any = self._channel.stream_stream(_PATH)
        self._replies = method(iter(self._requests.get, None))

    def send(self, request: bytes) -> Callable[[], None]:
        """Returns what waits for the reply. Replies come in order."""
        self._requests.put(request)
        return lambda: _check(request, next(self._replies))

    def close(self) -> None:
        self._requests.put(None)
        self._channel.close()


class AsyncEmptyStream:
    """On gRPC's asyncio client. Make it on the loop that will use it."""

    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._call: Any = self._channel.stream_stream(_PATH)()

    async def exchange(self, request: bytes, count: int, window: int) -> None:
        """Send it `count` times, with up to `window` unanswered."""
        for step in range(count + window - 1):
            if step < count:
                await self._call.write(request)
            if step >= window - 1:
                _check(request, await self._call.read())

    async def close(self) -> None:
        await self._channel.close(None)


@contextmanager
def empty_server() -> Iterator[str]:
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def _reply_bytes(request: bytes) -> int:
    return int(_REPLY_SIZE.unpack(request[-_REPLY_SIZE.size :])[0])


def _check(request: bytes, reply: bytes) -> None:
    if len(reply) != _reply_bytes(request):
        raise ValueError(f"a reply has {len(reply)} bytes; expected {_reply_bytes(request)}")


async def _answer(requests: AsyncIterator[bytes], context: Any) -> None:
    zeros = lru_cache(1)(bytes)
    async for request in requests:
        await context.write(zeros(_reply_bytes(request)))


async def _serve() -> None:
    tune_allocator()
    server = grpc.aio.server(options=SERVER_OPTIONS)
    handlers: Any = {"Stream": grpc.stream_stream_rpc_method_handler(_answer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("empty", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve())
