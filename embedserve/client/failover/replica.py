"""One of the servers that a client may read from, and what the client has found out about it."""

import math
import time
from collections.abc import Iterable

from embedserve.client.connector import NetworkConnector
from embedserve.client.rows import Rows
from embedserve.client.session import Session
from embedserve.core.definition import TableRef
from embedserve.core.errors import Error, Overloaded, StaleTable, TooStale, Unavailable
from embedserve.v1 import cluster_pb2

# How long a server is avoided after it has failed. That doubles while it keeps failing.
_FIRST_AVOIDED_S, _LONGEST_AVOIDED_S = 1.0, 30.0
_FORGIVEN_AFTER_S = 60.0
# How long a table that it lacked is not asked of it again.
_LACKING_S = 1.0


class Replica:
    """Its session reports an outage at once. All times are on the monotonic clock."""

    def __init__(self, connector: NetworkConnector, timeout_s: float) -> None:
        self.connector = connector
        self.session = Session(connector, timeout_s, True, retried=(StaleTable, Overloaded))
        self.rows = Rows(self.session)
        self.is_reachable = True  # at the last probe
        self.is_primary: bool | None = None  # until it has answered a probe
        self.primary_address = ""  # as a follower names it
        self.complete_until = -math.inf  # it has all that the primary had at this time
        self.avoided_until = -math.inf
        self._avoided_s = _FIRST_AVOIDED_S
        self._lacking_until = -math.inf

    @property
    def lag_s(self) -> float:
        """At most."""
        return max(0.0, time.monotonic() - self.complete_until)

    @property
    def is_avoided(self) -> bool:
        return time.monotonic() < self.avoided_until

    async def probe(self, timeout_s: float) -> Error | None:
        """Ask for its status. Returns why it cannot answer every read, if it cannot."""
        asked_at, where = time.monotonic(), f"embedserve at {self.connector.gateway}"
        try:
            data = await self.connector.call("GetStatus", b"", timeout_s)
        except Error as error:
            self.is_reachable = False
            return error
        self.is_reachable = True
        status = cluster_pb2.GetStatusResponse.FromString(data)
        self.is_primary, self.primary_address = not status.primary, status.primary
        if self.is_primary:
            self.complete_until = math.inf
        elif status.HasField("lag_s"):
            self.complete_until = asked_at - status.lag_s
        else:
            self.complete_until = -math.inf
            return Unavailable(f"{where} has yet to catch up with its primary")
        if 0 < (limit_s := self.connector.max_staleness_s) < status.lag_s:
            return TooStale(
                f"{where} is {status.lag_s:.3g} s behind its primary, "
                f"which is over the max_staleness_s of {limit_s:g}"
            )
        if down := [shard.id for shard in status.shards if not shard.up]:
            return Unavailable(f"shard {down[0]} of {where} is down")
        return None

    async def check_staleness(self, timeout_s: float) -> None:
        """For the calls whose requests have no `max_staleness_s`."""
        is_doubtful = 0 < self.connector.max_staleness_s < self.lag_s
        if is_doubtful and (problem := await self.probe(timeout_s)):
            raise problem

    def avoid(self) -> None:
        now = time.monotonic()
        if now > self.avoided_until + _FORGIVEN_AFTER_S:
            self._avoided_s = _FIRST_AVOIDED_S
        if now > self.avoided_until:
            self.avoided_until = now + self._avoided_s
            self._avoided_s = min(_LONGEST_AVOIDED_S, 2 * self._avoided_s)

    def note_lacking(self) -> None:
        """Call after a NotFound, which has brought its session's catalog up to date."""
        self._lacking_until = time.monotonic() + _LACKING_S

    def lacks(self, tables: Iterable[TableRef]) -> bool:
        if time.monotonic() > self._lacking_until:
            return False
        by_id, by_name = self.session.catalog.by_id, self.session.catalog.by_name
        return not all(ref.id in by_id if ref.id else ref.name in by_name for ref in tables)
