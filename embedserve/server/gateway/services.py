"""Every call but those for rows, as both the gateway and `embedserve.open()` serve them."""

import asyncio

from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.server.gateway.change_service import CallShard, ChangeService
from embedserve.server.gateway.cluster_service import ClusterService
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.erasure import Erasure
from embedserve.server.gateway.follower import Follower
from embedserve.server.gateway.model_service import ModelService
from embedserve.server.gateway.monitoring_service import MonitoringService
from embedserve.server.gateway.snapshot_service import SnapshotService
from embedserve.server.gateway.table_service import TableService
from embedserve.server.metrics.requests import RequestMetrics


class Services:
    """Make it on a running event loop. It works in the background until `stop`."""

    def __init__(
        self,
        coordinator: Coordinator,
        directory: DataDirectory | None,
        call_shard: CallShard,
        *,
        deterministic: bool,
        metrics: RequestMetrics | None = None,
        follower: Follower | None = None,
    ) -> None:
        self.erasure = Erasure(coordinator, directory)
        self.changes = ChangeService(coordinator, self.erasure, call_shard, follower)
        snapshots = SnapshotService(coordinator, directory)
        self.handlers = (
            TableService(coordinator, deterministic=deterministic).handlers()
            | ClusterService(coordinator, follower, deterministic=deterministic).handlers()
            | ModelService(coordinator).handlers()
            | MonitoringService(coordinator, metrics).handlers()
            | self.changes.handlers()
            | snapshots.handlers()
            | self.erasure.handlers()
        )
        chores = coordinator.reconcile(), self.erasure.keep_resuming(), snapshots.keep_tidying()
        self._tasks = list(map(asyncio.create_task, chores))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
