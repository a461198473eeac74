"""The gateway's connections to its shards."""

from dataclasses import replace

from embedserve.core.errors import FailedPrecondition, Unavailable
from embedserve.core.reports import ShardAddress
from embedserve.routing.remote import RemoteEndpoint, metadata_for, reachable_ports
from embedserve.routing.shard_map import ShardMap
from embedserve.wire.addresses import PATHS, Address
from embedserve.wire.credentials import Credentials
from embedserve.wire.runtime.event_loop import LoopRuntime
from embedserve.wire.runtime.interface import Channel

_PROBE_TIMEOUT_S = 10.0
_CALL_TIMEOUT_S = 60.0


class Routes:
    def __init__(self, shard_count: int, credentials: Credentials) -> None:
        self.runtime = LoopRuntime(credentials)
        self._shard_count = shard_count
        self._endpoints: dict[int, RemoteEndpoint] = {}
        self._channels: dict[int, Channel] = {}
        self._shard_map: ShardMap | None = None

    @property
    def shard_map(self) -> ShardMap:
        if self._shard_map is None:
            raise Unavailable("the server is starting")
        return self._shard_map

    def channel(self, shard: int) -> Channel:
        """For unary calls to the present run of that shard."""
        if shard >= len(self.shard_map.endpoints):
            raise FailedPrecondition("the scan's cursor is from another number of shards")
        return self._channels[shard]

    async def call(self, shard: int, method: str, request: bytes) -> bytes:
        return await self.channel(shard).call(PATHS[method], request, _CALL_TIMEOUT_S)

    async def connect(self, shard: int, address: ShardAddress) -> None:
        """Send that shard's rows to this run of it from now on."""
        host, instance = address.host or "127.0.0.1", address.instance
        ports = await reachable_ports(self.runtime, [replace(address, host=host)], _PROBE_TIMEOUT_S)
        endpoint, channel = self._endpoints.get(shard), self._channels.get(shard)
        for_rows = Address(host, ports.get(instance, address.port))
        self._endpoints[shard] = RemoteEndpoint(self.runtime, for_rows, instance)
        self._channels[shard] = self.runtime.channel(
            Address(host, address.port), metadata_for(instance)
        )
        if len(self._endpoints) == self._shard_count:
            self._shard_map = ShardMap([self._endpoints[i] for i in range(self._shard_count)])
        if endpoint and channel:
            endpoint.close("the shard was replaced")
            await channel.close()

    async def close(self) -> None:
        self.runtime.close()
        for channel in self._channels.values():
            await channel.close()
