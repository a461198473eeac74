"""Where rows are sent: to each shard, or all to the gateway."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from embedserve.core.errors import Error, OutOfOrder, Overloaded, StaleTable, Unavailable
from embedserve.core.reports import ShardAddress
from embedserve.routing.link import Link
from embedserve.v1 import rows_pb2
from embedserve.wire.addresses import SHARD_INSTANCE_KEY, Address
from embedserve.wire.runtime.interface import Runtime

RETRYABLE = (Unavailable, StaleTable, OutOfOrder, Overloaded)

next_request_id: Callable[[], int] = itertools.count(1).__next__


class Endpoint:
    """A connection to the gateway, or to one run of one shard."""

    def __init__(self, runtime: Runtime, address: Address, instance: str = "") -> None:
        self.instance = instance
        metadata = ((SHARD_INSTANCE_KEY, instance),) if instance else ()
        self.channel = runtime.channel(str(address), metadata)
        self.pushes = Link(self.channel, "PushStream", rows_pb2.PushResponse)
        self.lookups = Link(self.channel, "LookupStream", rows_pb2.LookupResponse)


# Keys are split over a route's endpoints as over shards.
Route: TypeAlias = Sequence[Endpoint]


def reroute(
    runtime: Runtime, old: Route, shards: Sequence[ShardAddress], gateway_host: str
) -> tuple[Route, Route]:
    """The route to `shards`, which keeps the connections that still serve, and those to close."""
    unused = {endpoint.instance: endpoint for endpoint in old}
    route = [
        unused.pop(shard.instance)
        if shard.instance in unused
        else Endpoint(runtime, Address(shard.host or gateway_host, shard.port), shard.instance)
        for shard in shards
    ]
    return route, list(unused.values())


class Tally:
    """Counts the answers to one request's messages, then calls `done` with the worst, if any.

    The error's `maybe_applied` covers all messages. An `impatient` tally ends at the first error.
    """

    def __init__(self, count: int, done: Callable[[Error | None], None], impatient: bool) -> None:
        self._count = self._left = count
        self._done, self._impatient = done, impatient
        self._errors: list[Error] = []
        self._lock = threading.Lock()

    def add(self, outcome: object) -> None:
        with self._lock:
            if self._left <= 0:
                return
            self._left -= 1
            if isinstance(outcome, Error):
                self._errors.append(outcome)
                self._left = 0 if self._impatient else self._left
            if self._left:
                return
        self._done(self._worst())

    def _worst(self) -> Error | None:
        if not self._errors:
            return None
        worst = min(self._errors, key=lambda error: isinstance(error, RETRYABLE))
        refusals = sum(not error.maybe_applied for error in self._errors)
        worst.maybe_applied = refusals < self._count
        return worst
