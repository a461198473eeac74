"""What the gateway asks of a shard apart from rows. In a cluster, these calls travel by Ray."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prometheus_client import Metric

from embedserve.core.catalog import Catalog, CatalogChange, Matrices
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Keys
from embedserve.core.reports import GroupStatus, ShardAddress, ShardStatus
from embedserve.engine.settings import EngineSettings
from embedserve.server.metrics.activity import (
    ShardActivity,
    ShardHotKeys,
    engine_activity,
    engine_hot_keys,
)
from embedserve.server.metrics.engine import engine_metrics
from embedserve.server.rpc.access import Access
from embedserve.wire.addresses import Address

if TYPE_CHECKING:  # it loads torch, which the gateway does without
    from embedserve.engine.shard import ShardEngine

_DIGESTS_AT_ONCE = 2  # each takes a thread, and keeps the rows that change meanwhile


@dataclass(frozen=True)
class ShardSettings:
    """An empty host in `listen` is the shard's node. A port of 0 is any that is free."""

    engine: EngineSettings
    listen: Address
    stream_port: int = 0
    access: Access = field(default_factory=Access)


class ShardControl:
    """The engine's calls of the same names, each on a thread, since each may wait for its lock.

    One that stands for a shard in another process raises `Unavailable` if it cannot be reached.
    """

    def __init__(self, engine: "ShardEngine", node: str = "") -> None:
        self.engine, self._node = engine, node
        self._digests = asyncio.Semaphore(_DIGESTS_AT_ONCE)

    async def address(self) -> ShardAddress:
        """It has none, unless it is a `ShardServer`."""
        return ShardAddress("", 0, "in this process", up=True)

    async def catalog(self) -> tuple[Catalog, Matrices]:
        return await asyncio.to_thread(self.engine.catalog)

    async def prepare(
        self, later: Catalog | CatalogChange, matrices: Matrices, snapshot: str | None
    ) -> None:
        await asyncio.to_thread(self.engine.prepare, later, matrices, snapshot)

    async def install(
        self, later: Catalog | CatalogChange, matrices: Matrices, *, lost: bool = False
    ) -> None:
        await asyncio.to_thread(self.engine.install, later, matrices, lost=lost)

    async def abort(self) -> None:
        await asyncio.to_thread(self.engine.abort)

    async def count(self, table: TableDefinition) -> int:
        return await asyncio.to_thread(self.engine.count, table)

    async def digest(self, table: TableDefinition, with_state: bool) -> int:
        async with self._digests:
            return await asyncio.to_thread(self.engine.digest, table, with_state)

    async def purge(self, doomed: Mapping[int, Keys]) -> None:
        await asyncio.to_thread(self.engine.purge, doomed)

    async def flush(self) -> None:
        await asyncio.to_thread(self.engine.flush)

    async def checkpoint(self) -> None:
        await asyncio.to_thread(self.engine.checkpoint)

    async def groups(self, table: TableDefinition) -> list[GroupStatus]:
        return await asyncio.to_thread(self.engine.groups, table)

    async def drop_group(self, table: TableDefinition, name: str) -> None:
        await asyncio.to_thread(self.engine.drop_group, table, name)

    async def save_snapshot(
        self, folder: str, version: int, table_ids: frozenset[int] | None = None
    ) -> None:
        await asyncio.to_thread(self.engine.save_snapshot, folder, version, table_ids)

    async def status(self) -> ShardStatus:
        return await asyncio.to_thread(self.engine.status, self._node)

    async def metrics(self) -> list[Metric]:
        return await asyncio.to_thread(engine_metrics, self.engine)

    async def activity(self) -> ShardActivity:
        return await asyncio.to_thread(engine_activity, self.engine)

    async def hot_keys(self, table: TableDefinition, k: int, pushed: bool) -> ShardHotKeys:
        return await asyncio.to_thread(engine_hot_keys, self.engine, table, k, pushed)

    async def stop(self) -> None:
        """Answer what is under way, and flush."""
        await asyncio.to_thread(self.engine.close)
