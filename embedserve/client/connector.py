"""How a client reaches its server, and which way its rows take.

From best to worst, rows go to each shard's stream port, to its other port, or to the gateway. A
client takes the best route that works. It chooses again when a connection fails or the shards
change and, while it is on a detour, from time to time.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from embedserve.client.forks import note_connection
from embedserve.core.deadline import Deadline
from embedserve.core.errors import Error, FailedPrecondition
from embedserve.core.reports import ShardAddress
from embedserve.routing.remote import RemoteEndpoint, reachable_ports
from embedserve.routing.shard_map import ShardMap
from embedserve.v1 import cluster_pb2
from embedserve.wire.addresses import PATHS, Address
from embedserve.wire.messages.reports import decode_report
from embedserve.wire.runtime.interface import Channel, Runtime

_PROBE_TIMEOUT_S = 3.0
# The pause before a better route is tried again doubles from the first to the longest.
_FIRST_DETOUR_S, _LONGEST_DETOUR_S = 1.0, 30.0


class Connector(Protocol):
    runtime: Runtime
    shard_map: ShardMap | None  # until the first `refresh`
    is_direct: bool
    is_detoured: bool

    async def call(self, method: str, request: bytes, timeout_s: float) -> bytes:
        """One attempt at one of the gateway's unary calls. Raises only `Error`."""

    async def refresh(self, deadline: Deadline) -> None:
        """Bring `shard_map` up to date."""

    def seek_better_route(self) -> None:
        """Begin a `refresh` in the background, if it is time for one."""

    async def close(self) -> None: ...

    def close_soon(self) -> None:
        """`close`, from wherever the garbage collector happens to run."""


class NetworkConnector:
    """Its lookups carry `max_staleness_s`, unless that is 0."""

    def __init__(
        self, runtime: Runtime, gateway: Address, wants_direct: bool, max_staleness_s: float = 0.0
    ) -> None:
        self.runtime, self.max_staleness_s = runtime, max_staleness_s
        self.shard_map: ShardMap | None = None
        self.is_direct = self.is_detoured = False
        self.gateway, self._wants_direct = gateway, wants_direct
        self._channel: Channel | None = None
        self._endpoints: list[RemoteEndpoint] = []
        self._chosen_for: Sequence[ShardAddress] = ()
        self._detour_s, self._detour_ends_at = _FIRST_DETOUR_S, math.inf
        # A time and not a flag, so that an interrupt cannot leave it set for good.
        self._choosing_until = 0.0
        self._is_closed = False

    async def call(self, method: str, request: bytes, timeout_s: float) -> bytes:
        with self.runtime.lock:
            self._check_open()
            note_connection()
            channel = self._channel = self._channel or self.runtime.channel(self.gateway)
        return await channel.call(PATHS[method], request, timeout_s)

    async def refresh(self, deadline: Deadline) -> None:
        if self._wants_direct:
            shards = await self._fetch_shards(deadline)
            has_failed = self.is_direct and any(each.has_failed for each in self._endpoints)
            if has_failed or shards != self._chosen_for:
                await self._choose(shards, min(_PROBE_TIMEOUT_S, deadline.left_s / 2))
        with self.runtime.lock:
            if self.shard_map is None:
                self._switch_to([])
                if self._wants_direct:  # another caller is choosing, but may be cancelled
                    self.is_detoured = True
                    self._detour_ends_at = time.monotonic() + _FIRST_DETOUR_S

    def seek_better_route(self) -> None:
        async def seek() -> None:
            with suppress(Error):
                shards = await self._fetch_shards(Deadline(_PROBE_TIMEOUT_S))
                await self._choose(shards, _PROBE_TIMEOUT_S, upgrading=True)

        if time.monotonic() >= self._detour_ends_at:
            self._detour_ends_at = time.monotonic() + _LONGEST_DETOUR_S  # until it has chosen
            self.runtime.spawn(seek())

    async def interrupt(self) -> None:
        """Fail every call that is under way with `Unavailable`. Later ones connect anew."""
        with self.runtime.lock:
            channel, self._channel = self._channel, None
            for endpoint in self._endpoints:
                endpoint.close("it does not answer")
        if channel:
            await channel.close()

    async def close(self) -> None:
        with self.runtime.lock:
            self._is_closed = True
            self.runtime.close()
            for endpoint in self._endpoints:
                endpoint.close("the client was closed")
        if self._channel:
            await self._channel.close()

    def close_soon(self) -> None:
        """grpcio closes a channel that is freed."""
        self.runtime.close_soon()

    async def _fetch_shards(self, deadline: Deadline) -> list[ShardAddress]:
        data = await self.call("GetShardMap", b"", deadline.left_s)
        listed = cluster_pb2.GetShardMapResponse.FromString(data).shards
        shards = [decode_report(ShardAddress, shard) for shard in listed]
        return [replace(shard, host=shard.host or self.gateway.host) for shard in shards]

    async def _choose(
        self, shards: Sequence[ShardAddress], timeout_s: float, *, upgrading: bool = False
    ) -> None:
        """Callers who come meanwhile go on by the present route."""
        with self.runtime.lock:
            if time.monotonic() < self._choosing_until:
                return
            self._choosing_until = time.monotonic() + timeout_s
        try:
            endpoints = await self._direct_endpoints(shards, timeout_s, upgrading)
            with self.runtime.lock:
                self._switch_to(endpoints)
                self._chosen_for = shards
                self._note_detour(shards)
        finally:
            self._choosing_until = 0.0

    async def _direct_endpoints(
        self, shards: Sequence[ShardAddress], timeout_s: float, upgrading: bool
    ) -> list[RemoteEndpoint]:
        """One for each shard, or none if rows must go by the gateway."""
        if self._are_elsewhere(shards) or not (self.is_direct or all(s.up for s in shards)):
            return []
        working = {each.instance: each for each in self._endpoints if not each.has_failed}
        ports = {instance: each.address.port for instance, each in working.items()}
        doubtful = [
            shard
            for shard in shards
            if shard.up
            and (shard.instance not in ports or (upgrading and ports[shard.instance] == shard.port))
        ]
        ports |= await reachable_ports(self.runtime, doubtful, timeout_s)
        if any(shard.up and shard.instance not in ports for shard in shards):
            return []
        endpoints = []
        for shard in shards:  # one that is down fails its calls, until a refresh finds it back
            address = Address(shard.host, ports.get(shard.instance) or _fastest_port(shard))
            endpoint = working.get(shard.instance)
            if endpoint is None or endpoint.address != address:
                endpoint = RemoteEndpoint(self.runtime, address, shard.instance)
            endpoints.append(endpoint)
        return endpoints

    def _are_elsewhere(self, shards: Sequence[ShardAddress]) -> bool:
        """Whether the shards listen on a remote server's loopback, which cannot be reached here."""
        on_loopback = any(Address(shard.host, 0).is_loopback for shard in shards)
        return on_loopback and not self.gateway.is_loopback

    def _switch_to(self, direct: list[RemoteEndpoint]) -> None:
        self._check_open()
        if not direct and self.shard_map and not self.is_direct:
            return
        earlier, endpoints = (
            self._endpoints,
            direct or [RemoteEndpoint(self.runtime, self.gateway)],
        )
        for endpoint in endpoints:
            endpoint.max_staleness_s = self.max_staleness_s
        self.shard_map, self.is_direct, self._endpoints = (
            ShardMap(endpoints),
            bool(direct),
            endpoints,
        )
        for endpoint in set(earlier) - set(endpoints):
            endpoint.retire()

    def _note_detour(self, shards: Sequence[ShardAddress]) -> None:
        ports = [endpoint.address.port for endpoint in self._endpoints]
        is_best = self.is_direct and ports == list(map(_fastest_port, shards))
        self.is_detoured = not (is_best or self._are_elsewhere(shards))
        if not (self.is_detoured and all(shard.up for shard in shards)):
            self._detour_s = _FIRST_DETOUR_S
        self._detour_ends_at = time.monotonic() + self._detour_s
        self._detour_s = min(_LONGEST_DETOUR_S, 2 * self._detour_s)

    def _check_open(self) -> None:
        if self._is_closed:
            raise FailedPrecondition("the client is closed")


def _fastest_port(shard: ShardAddress) -> int:
    return shard.stream_port or shard.port
