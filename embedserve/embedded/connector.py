"""All of a server but its ports and Ray: engines, and the coordinator on a thread of its own."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Literal

from embedserve.client.forks import note_connection
from embedserve.cluster.devices import DeviceChoice
from embedserve.core.deadline import Deadline
from embedserve.core.errors import DeadlineExceeded, FailedPrecondition
from embedserve.embedded.endpoint import LocalEndpoint
from embedserve.engine.maintenance import Maintenance
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.routing.shard_map import ShardMap
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.follower_record import drop_stages, promote
from embedserve.server.gateway.registry import ShardRegistry
from embedserve.server.gateway.services import Services
from embedserve.server.rpc.method import Handler, encoded, parser_for
from embedserve.server.shard.control import ShardControl
from embedserve.server.shard.feed_service import ShardFeedService
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.scans import decode_scan, encode_page
from embedserve.wire.runtime.interface import Runtime
from embedserve.wire.runtime.threads import ThreadRuntime


class LocalConnector:
    """A `Connector`. It serves from when it is made until it is closed."""

    is_direct, is_detoured = True, False

    def __init__(
        self,
        data_dir: Path | None,
        shards: int | None,
        device: DeviceChoice,
        deterministic: bool,
        fsync: Literal["interval", "always"],
    ) -> None:
        note_connection()
        self.runtime: Runtime = ThreadRuntime()
        self.shard_map: ShardMap | None = None
        self._engines: list[ShardEngine] = []
        self._handlers: dict[str, Handler] = {}
        self._started, self._stopping, self._stopped = (Future[None]() for _ in range(3))

        async def start(stack: AsyncExitStack) -> None:
            directory = self._open_engines(stack, data_dir, shards, device, fsync)
            await self._coordinate(stack, directory, deterministic)

        threading.Thread(target=self._run, args=(start,), name="embedserve", daemon=True).start()
        try:
            self._started.result()
        except BaseException:
            self.close_soon()
            raise

    async def call(self, method: str, request: bytes, timeout_s: float) -> bytes:
        answer = asyncio.run_coroutine_threadsafe(self._serve(method, request), self._loop)
        try:
            return answer.result(timeout_s)
        except TimeoutError:
            raise DeadlineExceeded(f"{method} did not end within {timeout_s:.3g} s") from None

    async def refresh(self, deadline: Deadline) -> None:
        endpoints = [LocalEndpoint(engine, self.runtime, self._loop) for engine in self._engines]
        self.shard_map = self.shard_map or ShardMap(endpoints)

    def seek_better_route(self) -> None:
        """There is none."""

    async def close(self) -> None:
        """Raises if acknowledged writes could not be synced."""
        self.close_soon()
        self._stopped.result()

    def close_soon(self) -> None:
        self.runtime.close_soon()
        if not self._stopping.done():
            self._stopping.set_result(None)

    def _run(self, start: Callable[[AsyncExitStack], Awaitable[None]]) -> None:
        async def serve() -> None:
            self._loop = asyncio.get_running_loop()
            async with AsyncExitStack() as stack:
                await start(stack)
                self._started.set_result(None)
                await asyncio.wrap_future(self._stopping)

        try:
            asyncio.run(serve())
        except BaseException as fault:
            (self._stopped if self._started.done() else self._started).set_exception(fault)
        else:
            self._stopped.set_result(None)
        finally:  # so that a closed client holds no rows
            self._engines, self._handlers, self.shard_map = [], {}, ShardMap([])

    def _open_engines(
        self,
        stack: AsyncExitStack,
        data_dir: Path | None,
        shards: int | None,
        choice: DeviceChoice,
        fsync: Literal["interval", "always"],
    ) -> DataDirectory | None:
        device, directory, count = choice.open(), None, shards or 1
        if data_dir is not None:
            directory = stack.enter_context(closing(DataDirectory.open(data_dir, shards, 1)))
            count = directory.shard_count
            promote(directory)
        root, run = (directory.root, directory.run) if directory else (None, "")
        for shard in range(count):
            settings = EngineSettings(shard, count, root, run, fsync, shards_on_machine=count)
            self._engines.append(engine := ShardEngine.open(settings, device))
            stack.callback(engine.step, engine.store.clear)
            stack.callback(engine.close)
            stack.callback(Maintenance(engine).stop)
        return directory

    async def _coordinate(
        self, stack: AsyncExitStack, directory: DataDirectory | None, deterministic: bool
    ) -> None:
        registry = ShardRegistry([ShardControl(engine) for engine in self._engines])
        coordinator = Coordinator(
            registry,
            in_memory=directory is None,
            saved_catalogs=directory.saved_catalogs if directory else list,
        )
        for shard in registry:
            await coordinator.admit(shard)
        services = Services(coordinator, directory, self._call_shard, deterministic=deterministic)
        stack.callback(services.stop)
        await services.erasure.resume()
        await drop_stages(coordinator)
        self._handlers = services.handlers

    async def _serve(self, method: str, data: bytes) -> bytes:
        request, payload = parser_for(method)(data)
        if method == "Scan":
            return await asyncio.to_thread(self._scan, request)
        return b"".join(encoded(await self._handlers[method](request, payload)))

    async def _call_shard(self, shard: int, method: str, data: bytes) -> bytes:
        handle = ShardFeedService(self._engines[shard]).handlers()[method]
        return b"".join(encoded(await handle(*parser_for(method)(data))))

    def _scan(self, request: rows_pb2.ScanRequest) -> bytes:
        if request.cursor.shard >= len(self._engines):
            raise FailedPrecondition("the scan's cursor is from another number of shards")
        return b"".join(encode_page(self._engines[request.cursor.shard].scan(decode_scan(request))))
