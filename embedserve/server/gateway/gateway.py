"""The one address that serves the whole API, and the metrics port beside it."""

import asyncio

from prometheus_client import CollectorRegistry

from embedserve.engine.storage import DataDirectory
from embedserve.server.config import Config
from embedserve.server.gateway.cluster_service import ClusterService
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.metrics_endpoint import MetricsEndpoint
from embedserve.server.gateway.registry import ShardRegistry
from embedserve.server.gateway.rows import GatewayRows
from embedserve.server.gateway.snapshot_service import SnapshotService
from embedserve.server.gateway.table_service import TableService
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.server.rpc.access import Access
from embedserve.server.rpc.grpc_port import RpcServer
from embedserve.server.rpc.method import Door
from embedserve.server.rpc.row_service import row_handlers
from embedserve.server.shard.control import ShardControl
from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials
from embedserve.wire.runtime.event_loop import AsyncioRuntime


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
        runtime, registry = AsyncioRuntime(toward_shards), CollectorRegistry()
        door = Door(access.tokens, config.limits, RequestMetrics(registry, "gateway"))
        self._listen = config.listen
        seats = ShardRegistry(shards, runtime, local_host="127.0.0.1")
        self.coordinator = coordinator = Coordinator(
            seats, in_memory=directory is None, max_tables=config.max_tables
        )
        handlers = (
            row_handlers(GatewayRows(coordinator, runtime, door))
            | TableService(coordinator, deterministic=config.deterministic).handlers()
            | ClusterService(coordinator, deterministic=config.deterministic).handlers()
            | SnapshotService(coordinator, directory).handlers()
        )
        self._server = RpcServer(handlers, access, door)
        self.metrics = MetricsEndpoint(config.metrics_listen, coordinator, registry)
        self._reconciling = asyncio.create_task(coordinator.reconcile())

    async def start(self) -> Address:
        return await self._server.start(self._listen)

    async def declare_ready(self) -> None:
        await self._server.set_healthy(True)
        self.metrics.is_ready = True

    async def stop(self) -> None:
        self.metrics.is_ready = False
        self._reconciling.cancel()
        await asyncio.gather(self._server.stop(), self.metrics.close())
        await self.coordinator.seats.close()
