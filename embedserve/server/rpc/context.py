"""What all calls to one server share, whichever of its ports they come by."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from prometheus_client import Metric

from embedserve.core.errors import Overloaded, Unavailable
from embedserve.core.limits import MIB, Limits
from embedserve.server.metrics.families import Families
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.server.rpc.access import Access
from embedserve.wire.addresses import SHARD_INSTANCE_KEY
from embedserve.wire.credentials import AUTHORIZATION_KEY

if TYPE_CHECKING:
    from embedserve.server.rpc.stream import RowStream

# When memory is short, a stream is closed once its client has stalled for this long.
_STALLED_S = 1.0


class Budget:
    """A limited resource. The last `take` may exceed it, so none is refused for its size alone."""

    def __init__(self, limit: str, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._limit = limit

    def take(self, amount: int) -> None:
        if self.used >= self.capacity:
            raise self.refusal()
        self.used += amount

    def release(self, amount: int) -> None:
        self.used -= amount

    def refusal(self) -> Overloaded:
        message = f"the server is at its {self._limit} of {self.capacity}"
        return Overloaded(message, limit=self._limit, retry_after_s=0.05)


class ServerContext:
    """`name` is a shard's id, or "gateway". `instance` identifies one run of a shard."""

    def __init__(self, name: str, access: Access, limits: Limits, instance: str = "") -> None:
        self.name, self.access, self.limits, self.instance = name, access, limits, instance
        self.metrics = RequestMetrics()
        self.calls = Budget("max_streams", limits.max_streams)
        self.memory = Budget("max_bytes_in_flight", limits.max_bytes_in_flight)
        self.streams: set[RowStream] = set()
        # Hard limits, a little above the configured ones. Past these a stream is just ended;
        # between the two, a request still gets an error that names the limit.
        self.most_read_bytes = min(limits.max_message_bytes + 16 * MIB, 2**31 - 1)
        self.most_connections = 2 * limits.max_streams + 64

    def admit(self, method: str, metadata: Mapping[str, str]) -> None:
        """Let a call or a stream in, or raise. Release it from `calls` when it ends."""
        if metadata.get(SHARD_INSTANCE_KEY, self.instance) != self.instance:
            raise Unavailable("that shard is no longer here")
        self.access.tokens.check(method, metadata.get(AUTHORIZATION_KEY))
        self.calls.take(1)

    def short_of_memory(self) -> Overloaded:
        """The error to refuse with. It also closes the stream that has been stalled the longest."""
        slowest = min(self.streams, key=_stalled_since, default=None)
        if slowest and _stalled_since(slowest) < time.monotonic() - _STALLED_S:
            slowest.cut_off()
        return self.memory.refusal()

    def families(self) -> list[Metric]:
        """Call it on the server's event loop."""
        families = Families(self.name)
        self.metrics.add_to(families)
        depth = self.metrics.unanswered + sum(len(stream.inbox) for stream in self.streams)
        families.gauge("queue_depth", "Requests that have arrived and are not yet answered.", depth)
        families.gauge("open_streams", "Streams and unary calls that are open.", self.calls.used)
        text = "Requests and replies that are held in memory."
        families.gauge("in_flight_bytes", text, self.memory.used)
        return list(families)


def _stalled_since(stream: "RowStream") -> float:
    return stream.stalled_since or math.inf
