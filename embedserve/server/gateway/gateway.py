"""The one address that serves the whole API, and the metrics port beside it."""

import asyncio
import sys
from functools import partial

from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.replication.primary import Primary
from embedserve.server.config import Config
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.copier import Copier
from embedserve.server.gateway.follower import Follower
from embedserve.server.gateway.follower_record import FollowerRecord, drop_stages, promote
from embedserve.server.gateway.metrics_endpoint import MetricsEndpoint
from embedserve.server.gateway.registry import ShardRegistry
from embedserve.server.gateway.routes import Routes
from embedserve.server.gateway.rows import GatewayRows
from embedserve.server.gateway.searches import GatewaySearches
from embedserve.server.gateway.services import Services
from embedserve.server.metrics.copying import copying_metrics
from embedserve.server.rpc.access import Access, toward_primary
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.grpc_port import GrpcPort
from embedserve.server.rpc.method import methods_of
from embedserve.server.rpc.read_only import read_only
from embedserve.server.rpc.retrieval_service import retrieval_methods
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
            saved_catalogs=directory.saved_catalogs if directory else list,
            # The primary has its own limit, and a follower needs stages beside its tables.
            max_tables=sys.maxsize if config.follow else config.max_tables,
        )
        self.follower = None
        if config.follow:
            self.follower = Follower(
                Primary(config.follow, toward_primary(config), config.follow_tables),
                coordinator,
                Copier(coordinator.shards, self._routes, access.copy_key),
                FollowerRecord(directory, str(config.follow)),
            )
        elif directory:
            promote(directory)
        self._services = Services(
            coordinator,
            directory,
            self._routes.call,
            deterministic=config.deterministic,
            metrics=context.metrics,
            follower=self.follower,
        )
        rows = GatewayRows(coordinator, self._routes, context)
        top_k = retrieval_methods(GatewaySearches(coordinator, self._routes), config.limits)
        methods = [*row_methods(rows), *top_k, *methods_of(self._services.handlers)]
        if self.follower:
            methods = read_only(methods, str(config.follow), self.follower)
        self._port = GrpcPort(methods, context)
        copying = partial(copying_metrics, self._services.changes.counts, self.follower)
        self.metrics = MetricsEndpoint(config.metrics_listen, coordinator, context, copying)

    async def start(self) -> Address:
        return await self._port.start(self._listen)

    async def declare_ready(self) -> None:
        """Call it once all shards are up. A follower must first catch up, which may take long."""
        if self.follower:
            await self.follower.start()
        else:
            await self._services.erasure.resume()
            await drop_stages(self.coordinator)
        await self._port.set_healthy(True)
        self.metrics.is_ready = True

    async def stop(self) -> None:
        self.metrics.is_ready = False
        self._services.stop()
        if self.follower:
            await self.follower.stop()
        await asyncio.gather(self._port.stop(), self.metrics.close())
        await self._routes.close()
