"""The one address that serves the whole API, and the metrics port beside it."""

import asyncio

from prometheus_client import CollectorRegistry

from embedserve.client.asyncio_runtime import AsyncioRuntime
from embedserve.server.access import Access
from embedserve.server.cluster_service import ClusterService
from embedserve.server.config import Config
from embedserve.server.control import ShardControl
from embedserve.server.coordinator import Coordinator
from embedserve.server.gateway_rows import GatewayRows
from embedserve.server.methods import Door
from embedserve.server.request_metrics import RequestMetrics
from embedserve.server.row_service import row_handlers
from embedserve.server.rpc import RpcServer
from embedserve.server.scrape import MetricsEndpoint
from embedserve.server.seats import Seats
from embedserve.server.snapshot_service import SnapshotService
from embedserve.server.table_service import TableService
from embedserve.storage import DataDirectory
from embedserve.wire.credentials import Credentials
from embedserve.wire.transport import Address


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
        seats = Seats(shards, runtime, local_host="127.0.0.1")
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
        self._levelling = asyncio.create_task(coordinator.keep_level())

    async def start(self) -> Address:
        return await self._server.start(self._listen)

    async def declare_ready(self) -> None:
        await self._server.set_healthy(True)
        self.metrics.is_ready = True

    async def stop(self) -> None:
        self.metrics.is_ready = False
        self._levelling.cancel()
        await asyncio.gather(self._server.stop(), self.metrics.close())
        await self.coordinator.seats.close()
