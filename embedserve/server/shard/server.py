"""One shard as a server: its engine behind grpcio's port and the stream port."""

import asyncio
import secrets

from prometheus_client import Metric

from embedserve.core.errors import Error
from embedserve.core.reports import ShardAddress
from embedserve.engine.device.interface import Device
from embedserve.engine.maintenance import Maintenance
from embedserve.engine.shard import ShardEngine
from embedserve.engine.warm_up import warm_up
from embedserve.server.metrics.activity import ShardActivity
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.grpc_port import GrpcPort
from embedserve.server.rpc.method import methods_of
from embedserve.server.rpc.read_only import read_only
from embedserve.server.rpc.retrieval_service import retrieval_methods
from embedserve.server.rpc.row_service import row_methods
from embedserve.server.rpc.stream_port import StreamPort
from embedserve.server.shard.control import ShardControl, ShardSettings
from embedserve.server.shard.copy_service import CopyService
from embedserve.server.shard.feed_service import ShardFeedService
from embedserve.server.shard.rows import ShardRows
from embedserve.server.shard.searches import ShardSearches
from embedserve.wire.addresses import Address


class ShardServer(ShardControl):
    """Make one with `start`."""

    def __init__(self, settings: ShardSettings, engine: ShardEngine, node: str) -> None:
        super().__init__(engine, node)
        name, instance = str(settings.engine.shard), secrets.token_hex(8)
        self.context = ServerContext(name, settings.access, settings.engine.limits, instance)
        methods = row_methods(ShardRows(engine, self.context.metrics))
        searches = ShardSearches(engine, self.context.metrics, owns_loop=True)
        methods += retrieval_methods(searches, settings.engine.limits)
        methods += methods_of(ShardFeedService(engine).handlers())
        if primary := settings.engine.primary:
            copies = CopyService(engine, settings.access.copy_key)
            methods = read_only(methods, primary, copies) + methods_of(copies.handlers())
        self._stream_port = StreamPort(methods, self.context)
        self._grpc_port = GrpcPort(methods, self.context)
        self._address = ShardAddress("", 0, instance, up=False)
        self._maintenance = Maintenance(engine)

    @classmethod
    async def start(cls, settings: ShardSettings, device: Device, node: str) -> "ShardServer":
        """Compile, recover and listen. `node` is this machine's address in the cluster."""
        if settings.access.tls:
            settings.access.tls.credentials()  # reports a bad file before any lock is taken
        warm_up(device)
        server = cls(settings, ShardEngine.open(settings.engine, device), node)
        try:
            await server._listen(settings.listen.host or node, settings)
        except Error:
            await server.stop()
            raise
        return server

    @property
    def halted(self) -> str | None:
        """Why its process must end, if it must: its rows may no longer be those on disk."""
        return self.engine.storage.halted if self.engine.storage else None

    async def address(self) -> ShardAddress:
        return self._address

    async def metrics(self) -> list[Metric]:
        return self.context.families() + await super().metrics()

    async def activity(self) -> ShardActivity:
        process, tables = await super().activity()
        return ShardActivity(self.context.metrics.added_to(process), tables)

    async def stop(self) -> None:
        await asyncio.gather(self._stream_port.stop(), self._grpc_port.stop())
        self._maintenance.stop()
        await super().stop()

    async def _listen(self, host: str, settings: ShardSettings) -> None:
        bound = await self._grpc_port.start(Address(host, settings.listen.port))
        stream_port = self._stream_port.start(Address(host, settings.stream_port))
        host = "" if bound.is_wildcard else host
        self._address = ShardAddress(host, bound.port, self.context.instance, True, stream_port)
        await self._grpc_port.set_healthy(True)
