"""A client's connections, and what it knows of the server: its tables and its shards."""

import itertools
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import Message

from embedserve.client.forks import check_not_forked, forked_after_connecting, note_connection
from embedserve.core.catalog import Catalog, TableRef
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Overloaded,
    Unavailable,
)
from embedserve.core.reports import ShardAddress
from embedserve.core.scalars import as_number
from embedserve.routing.route import RETRYABLE, Endpoint, Route, reroute
from embedserve.v1 import cluster_pb2, tables_pb2
from embedserve.wire.addresses import PATHS, Address
from embedserve.wire.messages.definitions import decode_table
from embedserve.wire.messages.payload import parse
from embedserve.wire.messages.reports import decode_report
from embedserve.wire.runtime.interface import Runtime

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_PROBE_TIMEOUT_S = 2.0
_LONGEST_TIMEOUT_S = 365 * 86_400


class Session:
    """Connects at its first call. Safe to share between threads."""

    def __init__(
        self, runtime: Runtime, address: str, timeout_s: float, direct: bool, wait_for_server: bool
    ) -> None:
        self.runtime = runtime
        self.address = Address.parse(address)
        self.timeout_s = _as_timeout(timeout_s)
        self.catalog = Catalog()
        # Orders news of the catalog by when it was asked for, so that none replaces later news.
        self._clock = itertools.count(1).__next__
        self._catalog_as_of = self._listed_as_of = 0
        self.route: Route = ()
        self.is_direct = False
        self.closed = False
        self._wants_direct = direct
        self._is_patient = wait_for_server
        self._probed: Sequence[ShardAddress] = ()
        self._gateway: Endpoint | None = None
        self._lock = threading.Lock()

    def patience(self, timeout_s: float | None) -> Deadline:
        """Begin a user's call."""
        self.check_usable()
        return Deadline(self.timeout_s if timeout_s is None else _as_timeout(timeout_s))

    def check_usable(self) -> None:
        if self.closed:
            raise FailedPrecondition("the client is closed")
        check_not_forked()
        self.runtime.check_caller()

    async def call(
        self,
        method: str,
        request: Message | bytes,
        response: type[M],
        patience: Deadline,
        *,
        repeatable: bool = True,
    ) -> M:
        """Call the gateway. A call that must not run twice is sent once, when the server is up."""
        if not repeatable:
            await self.persist(lambda: self._fetch_shards(patience), patience, refresh=False)
            return await self._call_once(method, request, response, patience)
        return (await self.fetch(method, request, response, patience))[0]

    async def fetch(
        self, method: str, request: Message | bytes, response: type[M], patience: Deadline
    ) -> tuple[M, memoryview]:
        """A repeatable call, whose response has a payload."""
        data = await self.persist(
            lambda: self._send(method, request, patience), patience, refresh=False
        )
        return parse(response, data)

    async def persist(
        self, attempt: Callable[[], Awaitable[T]], patience: Deadline, *, refresh: bool
    ) -> T:
        """Repeat `attempt` for as long as its failures may pass, and there is time."""
        failure: Error | None = None
        while True:
            try:
                if refresh and (failure or not self.route):
                    await self.refresh(patience)
                return await attempt()
            except DeadlineExceeded:
                if failure and isinstance(failure, Unavailable | Overloaded):
                    raise failure from None  # it says more
                raise
            except RETRYABLE as error:
                failure, pause_s = error, patience.next_pause_s(error.retry_after_s)
                if pause_s is None or not self._is_patient:
                    raise
            await self.runtime.sleep(pause_s)

    async def with_tables(self, work: Callable[[], Awaitable[T]], patience: Deadline) -> T:
        """Run `work`, and once more on a fresh catalog if the cached one may be why it failed."""
        if not self.route:
            return await self.persist(work, patience, refresh=True)
        known = self.catalog
        try:
            return await self.persist(work, patience, refresh=True)
        except (NotFound, InvalidArgument) as error:
            with suppress(Unavailable, DeadlineExceeded):
                await self._fetch_catalog(Deadline(min(patience.left_s, _PROBE_TIMEOUT_S)))
            if error.maybe_applied or self.catalog.by_id == known.by_id:
                raise
        return await self.persist(work, patience, refresh=True)

    def current(self, ref: TableRef) -> TableDefinition:
        return self.catalog.resolve(ref)

    def learn(self, message: tables_pb2.Table) -> TableDefinition:
        table = decode_table(message)
        with self._lock:
            known = self.catalog.by_id.get(table.id)
            if known is None or known.version < table.version:
                others = (t for t in self.catalog.tables if t.name != table.name and t is not known)
                self.catalog, self._catalog_as_of = Catalog(tables=(*others, table)), self._clock()
        return table

    def forget(self, name: str) -> None:
        with self._lock:
            self._catalog_as_of = self._clock()
            self.catalog = Catalog(tables=tuple(t for t in self.catalog.tables if t.name != name))

    async def refresh(self, patience: Deadline) -> None:
        """Fetch the tables and the shard map again, in one attempt."""
        await self._fetch_catalog(patience)
        shards = await self._fetch_shards(patience) if self._wants_direct else []
        if self.is_direct:
            await self._follow(shards)
        elif shards and all(shard.up for shard in shards) and shards != self._probed:
            await self._try_direct(shards, patience)
        with self._lock:
            self.route = self.route or [self._connect()]

    async def close(self) -> None:
        if forked_after_connecting():
            return  # the connections are the parent's, and the lock may have been held
        with self._lock:
            endpoints = {*self.route, self._gateway}
            self.closed = True
        await _close([endpoint for endpoint in endpoints if endpoint])

    def _connect(self) -> Endpoint:
        self.check_usable()
        note_connection()
        self._gateway = self._gateway or Endpoint(self.runtime, self.address)
        return self._gateway

    async def _call_once(
        self, method: str, request: Message | bytes, response: type[M], patience: Deadline
    ) -> M:
        return parse(response, await self._send(method, request, patience))[0]

    async def _send(self, method: str, request: Message | bytes, patience: Deadline) -> bytes:
        with self._lock:
            gateway = self._connect()
        data = request if isinstance(request, bytes) else request.SerializeToString()
        reply = await gateway.channel.call(PATHS[method], data, patience.left_s)
        self._is_patient = True
        return reply

    async def _fetch_catalog(self, patience: Deadline) -> None:
        """Afterwards the catalog is no older than this call."""
        begun = self._clock()
        while self._listed_as_of < begun:
            asked, known = self._clock(), self.catalog.by_id
            listed = await self._call_once(
                "ListTables", b"", tables_pb2.ListTablesResponse, patience
            )
            tables = [
                known[m.id]
                if m.id in known and known[m.id].version == m.version
                else decode_table(m)
                for m in listed.tables
            ]
            with self._lock:
                if asked > self._catalog_as_of:
                    self.catalog = Catalog(tables=tuple(tables))
                    self._catalog_as_of = self._listed_as_of = asked

    async def _fetch_shards(self, patience: Deadline) -> list[ShardAddress]:
        reply = await self._call_once("GetShardMap", b"", cluster_pb2.GetShardMapResponse, patience)
        return [decode_report(ShardAddress, shard) for shard in reply.shards]

    async def _follow(self, shards: Sequence[ShardAddress]) -> None:
        with self._lock:
            self.check_usable()
            self.route, unused = reroute(self.runtime, self.route, shards, self.address.host)
        await _close(unused)

    async def _try_direct(self, shards: Sequence[ShardAddress], patience: Deadline) -> None:
        """Leave the gateway if every shard can be reached from here."""
        self._probed = shards
        # A shard on the server's loopback is not at that address here, whatever else may be.
        if not self.address.is_loopback and any(Address(s.host, 0).is_loopback for s in shards):
            return
        route, _ = reroute(self.runtime, (), shards, self.address.host)
        try:
            for endpoint in route:
                timeout_s = min(_PROBE_TIMEOUT_S, patience.left_s / 2)
                await endpoint.channel.call(PATHS["Lookup"], b"", timeout_s)
            with self._lock:
                if not (self.is_direct or self.closed):
                    self.route, self.is_direct, route = route, True, ()
        except Error:
            pass  # stay on the gateway
        finally:
            await _close(route)


async def _close(endpoints: Route) -> None:
    for endpoint in endpoints:
        await endpoint.channel.close()


def _as_timeout(timeout_s: object) -> float:
    seconds = as_number(timeout_s, "timeout_s")
    if seconds <= 0:
        raise InvalidArgument(f"timeout_s must be above 0; got {seconds}")
    return min(seconds, _LONGEST_TIMEOUT_S)
