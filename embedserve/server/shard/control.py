"""What the gateway asks of a shard apart from rows. In a cluster, these calls travel by Ray."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from prometheus_client import Metric

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.definition import TableDefinition
from embedserve.core.limits import Limits
from embedserve.core.reports import GroupStatus, ShardAddress, ShardStatus
from embedserve.server.rpc.access import Access
from embedserve.wire.addresses import Address


@dataclass(frozen=True)
class ShardSettings:
    """An empty host in `listen` is the shard's node. Without `data_dir` it is in memory only."""

    id: int
    count: int
    listen: Address
    data_dir: Path | None = None
    run: str = ""
    fsync: Literal["interval", "always"] = "interval"
    access: Access = field(default_factory=Access)
    limits: Limits = field(default_factory=Limits)
    # How many shards are known to share its machine, itself included.
    neighbours: int = 1


class ShardControl(Protocol):
    """A shard that cannot be reached raises `Unavailable`."""

    async def address(self) -> ShardAddress: ...

    async def catalog(self) -> tuple[Catalog, Matrices]: ...

    async def prepare(self, catalog: Catalog, matrices: Matrices, snapshot: str | None) -> None:
        """Do the slow or fallible part of an install, while serving the present catalog."""

    async def install(self, catalog: Catalog, matrices: Matrices, *, lost: bool = False) -> None:
        """Switch to a later catalog. If `lost`, its tables had rows here that are gone."""

    async def count(self, table: TableDefinition) -> int: ...

    async def digest(self, table: TableDefinition, with_state: bool) -> int: ...

    async def groups(self, table: TableDefinition) -> list[GroupStatus]: ...

    async def drop_group(self, table: TableDefinition, name: str) -> None: ...

    async def save_snapshot(self, folder: str) -> None: ...

    async def status(self) -> ShardStatus: ...

    async def metrics(self) -> list[Metric]: ...

    async def stop(self) -> None:
        """Answer what is under way, and flush."""
