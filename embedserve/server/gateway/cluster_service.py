"""ClusterService."""

from dataclasses import asdict

from embedserve.core.errors import Unavailable
from embedserve.core.version import __version__
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.follower import Follower
from embedserve.server.rpc.method import Handler
from embedserve.v1 import cluster_pb2 as pb
from embedserve.wire.addresses import CAPABILITIES


class ClusterService:
    def __init__(
        self, coordinator: Coordinator, follower: Follower | None, *, deterministic: bool
    ) -> None:
        self._follower, self._primary = follower, str(follower.primary.address) if follower else ""
        self._coordinator, self._deterministic = coordinator, deterministic

    def handlers(self) -> dict[str, Handler]:
        return {"GetShardMap": self._shard_map, "GetStatus": self._status}

    async def _shard_map(
        self, _request: pb.GetShardMapRequest, _: memoryview
    ) -> pb.GetShardMapResponse:
        addresses = [shard.address for shard in self._coordinator.shards]
        if not all(address.instance for address in addresses):
            raise Unavailable("the server is starting")
        return pb.GetShardMapResponse(
            shards=map(asdict, addresses), capabilities=CAPABILITIES, primary=self._primary
        )

    async def _status(self, _request: pb.GetStatusRequest, _: memoryview) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(
            version=__version__,
            shards=map(asdict, await self._coordinator.shards.statuses()),
            tables=len(self._coordinator.known_tables),
            deterministic=self._deterministic,
            role="follower" if self._follower else "primary",
            lag_s=self._follower.lag_s if self._follower else None,
            primary=self._primary,
        )
