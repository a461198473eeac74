"""What stands in for grpcio, for Ray and for the metrics port."""

import asyncio
import pickle
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from embedserve.core.errors import Error, Unavailable
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.method import Deferred, Method, RequestScope
from embedserve.server.rpc.stream_port import StreamPort
from embedserve.wire.addresses import PATHS, Address
from embedserve.wire.http2.headers import Status
from embedserve.wire.messages.errors import as_status, broken, from_status
from embedserve.wire.runtime.interface import Metadata
from loadtests.simulation.machine.calls import Call
from loadtests.simulation.machine.loop import Loop
from loadtests.simulation.machine.sockets import Network

_DEADLINE_EXCEEDED = Status(4, "Deadline Exceeded")


class Port:
    """A `GrpcPort`, listed in `ports` while it listens. The real stream port serves its streams."""

    def __init__(
        self, ports: dict[int, "Port"], methods: Iterable[Method], context: ServerContext
    ) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, Loop)
        self.loop, self.context = loop, context
        self._ports, self._number = ports, 0
        self._methods = {PATHS[method.name]: method for method in methods}
        self._streams = StreamPort(self._methods.values(), context)

    async def start(self, address: Address) -> Address:
        self._number = self._streams.start(address)
        self._ports[self._number] = self
        return Address(address.host, self._number)

    async def set_healthy(self, healthy: bool) -> None:
        """No one asks."""

    async def stop(self) -> None:
        self._ports.pop(self._number, None)
        await self._streams.stop()

    async def serve(
        self, path: str, request: bytes, metadata: Metadata, timeout_s: float
    ) -> bytes | Status:
        method, context = self._methods[path], self.context
        try:
            context.admit(method.name, dict(metadata))
        except Error as error:
            return as_status(error)
        scope = RequestScope(method, context, time.monotonic())
        try:
            answer = scope.begin(request, time.monotonic() + timeout_s)
            while isinstance(answer, Deferred):
                scope.defer(answer)
                answer = await answer.answer
        except BaseException as fault:
            status = as_status(scope.fail(fault))
            if not isinstance(fault, Exception):
                raise
            return status
        finally:
            context.calls.release(1)
        scope.end()
        return b"".join(answer[0])


class Channel:
    def __init__(
        self, network: Network, ports: dict[int, Port], address: Address, metadata: Metadata = ()
    ) -> None:
        self._network, self._ports = network, ports
        self._address, self._metadata = address, metadata

    async def call(self, path: str, request: bytes, timeout_s: float) -> bytes:
        target, port = str(self._address), self._ports.get(self._address.port)
        if port is None:
            await asyncio.sleep(0.001)
            raise broken(target, "Connection refused")
        serve = partial(port.serve, path, request, self._metadata, timeout_s)
        call = Call(self._network, port.loop, serve)
        try:
            async with asyncio.timeout(timeout_s):
                answer = await call.answer
        except TimeoutError:
            answer = _DEADLINE_EXCEEDED
        finally:
            call.cancel()
        if answer is None:
            raise broken(target, "Socket closed")
        if isinstance(answer, Status):
            raise from_status(answer, target)
        return answer

    async def close(self) -> None:
        """It holds nothing."""


class Actor:
    """Has the methods of `ShardControl`, and pickles what it carries, as Ray does.

    `loop` is that of the shard's present run, and `server` is there once that has started.
    """

    loop: Loop

    def __init__(self, network: Network, shard: int) -> None:
        self.server: Any = None
        self.lost_touch = asyncio.Event()
        self._network, self._shard = network, shard

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, method)

    async def ask(self, work: Callable[[], Awaitable[Any]]) -> Any:
        async def serve() -> bytes:
            try:
                return pickle.dumps(await work())
            except Error as error:
                return pickle.dumps(error)

        data = await Call(self._network, self.loop, serve, but=("drop", "outlive")).answer
        if data is None:
            self.lost_touch.set()
            raise Unavailable(f"the process of shard {self._shard} has gone")
        if isinstance(answer := pickle.loads(data), Error):
            raise answer
        return answer

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = pickle.loads(pickle.dumps((args, kwargs)))

        async def work() -> Any:
            if self.server is None:
                raise Unavailable(f"shard {self._shard} is restarting")
            return await getattr(self.server, method)(*args, **kwargs)

        return await self.ask(work)


class NoMetrics:
    """A `MetricsEndpoint` without its port."""

    def __init__(self, address: Address, *_: object) -> None:
        self.address, self.is_ready = address, False

    async def close(self) -> None:
        """It holds nothing."""
