"""The one address that serves the whole API, and the metrics port beside it."""

import asyncio

from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.server.config import Config
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.metrics_endpoint import MetricsEndpoint
from embedserve.server.gateway.registry import ShardRegistry
from embedserve.server.gateway.routes import Routes
from embedserve.server.gateway.rows import GatewayRows
from embedserve.server.gateway.services import Services
from embedserve.server.rpc.access import Access
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.grpc_port import GrpcPort
from embedserve.server.rpc.method import methods_of
from embedserve.server.rpc.row_service import row_methods
from embedserve.server.shard.control import ShardControl
from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials


class Gateway:
    """Listens from the start, and answers UNAVAILABLE until the coordinator has admitted shards."""

    def __init__(
        self,
        config: Config,
        shards: list[ShardControl],
        directory: DataDirectory | None,
        access: Access,
        toward_shards: Credentials,
    ) -> None:
        context = ServerContext("gateway", access, config.limits)
        self._listen, self._routes = config.listen, Routes(len(shards), toward_shards)
        self.coordinator = coordinator = Coordinator(
            ShardRegistry(shards, self._routes.connect),
            in_memory=directory is None,
            max_tables=config.max_tables,
        )
        self._services = Services(
            coordinator, directory, deterministic=config.deterministic, metrics=context.metrics
        )
        rows = GatewayRows(coordinator, self._routes, context)
        self._port = GrpcPort(row_methods(rows) + methods_of(self._services.handlers), context)
        self.metrics = MetricsEndpoint(config.metrics_listen, coordinator, context)

    async def start(self) -> Address:
        return await self._port.start(self._listen)

    async def declare_ready(self) -> None:
        await self._services.erasure.resume()
        await self._port.set_healthy(True)
        self.metrics.is_ready = True

    async def stop(self) -> None:
        self.metrics.is_ready = False
        self._services.stop()
        await asyncio.gather(self._port.stop(), self.metrics.close())
        await self._routes.close()
