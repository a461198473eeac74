"""A shard or a gateway across the network, and the search for the port that reaches a shard."""

import time
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial

from embedserve.core.deadline import as_timeout_ms
from embedserve.core.errors import Error
from embedserve.core.reads import Read, Result
from embedserve.core.reports import ShardAddress
from embedserve.core.retrieval import Ranking, Search
from embedserve.core.tickets import Push
from embedserve.routing.link import Link, Request
from embedserve.routing.shard_map import ShardMap
from embedserve.wire.addresses import SHARD_INSTANCE_KEY, Address
from embedserve.wire.messages.lookups import encode_lookup
from embedserve.wire.messages.pushes import encode_push
from embedserve.wire.messages.replies import decode_results
from embedserve.wire.messages.retrieval import decode_ranking, encode_search, parse_ranking
from embedserve.wire.runtime.interface import Metadata, Runtime


class RemoteEndpoint:
    """An `Endpoint`. With `instance`, it talks only to that run of a shard.

    Lookups have a connection of their own, so that they never queue behind large pushes.
    """

    def __init__(self, runtime: Runtime, address: Address, instance: str = "") -> None:
        self.address, self.instance = address, instance
        self.max_staleness_s = 0.0  # that its lookups ask for
        self._pushes = Link(runtime, address, "PushStream", metadata_for(instance))
        self.lookups = Link(runtime, address, "LookupStream", metadata_for(instance))
        self._searches = Link(runtime, address, "TopKStream", metadata_for(instance), parse_ranking)
        self._links = (self._pushes, self.lookups, self._searches)

    @property
    def has_failed(self) -> bool:
        return any(link.has_failed for link in self._links)

    def look_up(
        self,
        reads: Sequence[Read],
        deadline: float | None,
        done: Callable[[list[Result] | Error], None],
    ) -> None:
        message = encode_lookup(reads, as_timeout_ms(deadline), self.max_staleness_s)
        self.lookups.send(Request(message, deadline, done, partial(decode_results, reads)))

    def top_k(
        self, search: Search, deadline: float | None, done: Callable[[Ranking | Error], None]
    ) -> None:
        max_staleness_s = search.max_staleness_s or self.max_staleness_s
        message = encode_search(search, as_timeout_ms(deadline), max_staleness_s)
        decode = partial(decode_ranking, len(search.queries))
        self._searches.send(Request(message, deadline, done, decode))

    def push(
        self, push: Push, deadline: float | None, done: Callable[[Error | None], None]
    ) -> None:
        self._pushes.send(Request(encode_push(push, as_timeout_ms(deadline)), deadline, done, None))

    def close(self, reason: str) -> None:
        """Disconnect, and fail every request."""
        for link in self._links:
            link.on_reset(reason)

    def retire(self) -> None:
        """Disconnect once every request is answered."""
        for link in self._links:
            link.retire()


def limit_staleness(shard_map: ShardMap, max_staleness_s: float) -> ShardMap:
    """The same connections, for lookups that carry this limit. 0 is none."""
    if not max_staleness_s:
        return shard_map
    endpoints = list(map(copy, shard_map.endpoints))
    for endpoint in endpoints:
        assert isinstance(endpoint, RemoteEndpoint)
        endpoint.max_staleness_s = max_staleness_s
    return ShardMap(endpoints)


def metadata_for(instance: str) -> Metadata:
    return ((SHARD_INSTANCE_KEY, instance),) if instance else ()


async def reachable_ports(
    runtime: Runtime, shards: Sequence[ShardAddress], timeout_s: float
) -> dict[str, int]:
    """By instance, the fastest port that each shard answers on from here. Each needs its `host`."""
    by_stream_port = {shard: shard.stream_port for shard in shards if shard.stream_port}
    ports = await _answering(runtime, by_stream_port, timeout_s / 2)
    by_port = {shard: shard.port for shard in shards if shard.instance not in ports}
    return ports | await _answering(runtime, by_port, timeout_s / 2)


async def _answering(
    runtime: Runtime, ports: dict[ShardAddress, int], timeout_s: float
) -> dict[str, int]:
    deadline, answers = time.monotonic() + timeout_s, {shard: runtime.promise() for shard in ports}
    with runtime.lock:
        for shard, port in ports.items():
            link = Link(
                runtime, Address(shard.host, port), "LookupStream", metadata_for(shard.instance)
            )
            link.probe(answers[shard].set)
    return {
        each.instance: port for each, port in ports.items() if await answers[each].wait(deadline)
    }
