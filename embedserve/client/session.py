"""What a client knows of the server's tables, and how it retries a call."""

import itertools
import secrets
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from google.protobuf.message import Message

from embedserve.client.connector import Connector
from embedserve.client.forks import check_not_forked, forked_after_connecting
from embedserve.client.retries import Retries
from embedserve.core.catalog import Catalog, CatalogChange
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.errors import RETRYABLE, Error, FailedPrecondition, InvalidArgument
from embedserve.core.scalars import as_number
from embedserve.routing.shard_map import ShardMap
from embedserve.v1 import cluster_pb2, tables_pb2
from embedserve.wire.messages.definitions import decode_table
from embedserve.wire.messages.payload import parse

M = TypeVar("M", bound=Message)
T = TypeVar("T")
Timeout: TypeAlias = float | Deadline | None

_LONGEST_TIMEOUT_S = 365 * 86_400


class Session:
    """Connects at its first call, and disconnects when closed or freed. Threads may share it."""

    def __init__(
        self,
        connector: Connector,
        timeout_s: float,
        wait_for_server: bool,
        retried: tuple[type[Error], ...] = RETRYABLE,
    ) -> None:
        self.connector, self.runtime, self.retried = connector, connector.runtime, retried
        self.timeout_s = as_timeout(timeout_s)
        self.catalog = Catalog()
        self.is_ready = self.closed = False  # it is ready once it knows tables and a route
        # The fence of its pushes: see `Ticket` in rows.proto.
        self.client_id = self.epoch = 0
        self.warned_of: set[object] = set()
        self._capabilities: frozenset[str] = frozenset()  # as last seen
        # Orders news of the catalog by when it was asked for, so that none replaces later news.
        self._clock = itertools.count(1).__next__
        self._catalog_as_of = self._listed_as_of = 0
        self.waits_for_server = wait_for_server
        self._lock = threading.Lock()
        weakref.finalize(self, _let_go, connector).atexit = False

    @property
    def shard_map(self) -> ShardMap:
        """There is one once it `is_ready`."""
        assert self.connector.shard_map
        return self.connector.shard_map

    @property
    def is_direct(self) -> bool:
        return self.connector.is_direct

    def deadline(self, timeout_s: Timeout) -> Deadline:
        """Begin a user's call, or go on with one that has its deadline."""
        self.check_usable()
        if self.connector.is_detoured:
            self.connector.seek_better_route()
        if timeout_s is None:
            return Deadline(self.timeout_s)
        return timeout_s if type(timeout_s) is Deadline else Deadline(as_timeout(timeout_s))

    def check_open(self) -> None:
        if self.closed:
            raise FailedPrecondition("the client is closed")

    def check_usable(self) -> None:
        if self.closed:
            self.check_open()
        check_not_forked()
        self.runtime.check_caller()

    async def call(
        self,
        method: str,
        request: Message | bytes,
        response: type[M],
        deadline: Deadline,
        *,
        repeatable: bool = True,
    ) -> M:
        """Call the gateway. A call that must not run twice is sent once, when the server is up."""
        if repeatable:
            reply = (await self.fetch(method, request, response, deadline))[0]
        else:
            await self.fetch("GetShardMap", b"", cluster_pb2.GetShardMapResponse, deadline)
            reply = parse(response, await self._send(method, request, deadline))[0]
        if isinstance(table := getattr(reply, "table", None), tables_pb2.Table):
            known = self.catalog.by_id.get(table.id)
            if table.restored_version != (known.restored_version if known else 0):
                # To learn of one table of a publish without the others would let a read mix them.
                await self.retry(lambda: self.fetch_catalog(deadline), deadline)
        return reply

    call_primary = call  # where a subclass's `call` may ask a follower

    async def fetch(
        self, method: str, request: Message | bytes, response: type[M], deadline: Deadline
    ) -> tuple[M, memoryview]:
        """A repeatable call, whose response has a payload."""
        data = await self.retry(lambda: self._send(method, request, deadline), deadline)
        return parse(response, data)

    def on_any_server(
        self, work: Callable[["Session"], Awaitable[T]], deadline: Deadline
    ) -> Awaitable[T]:
        """Do `work`, which reads rows and changes nothing, with a server that can answer it.

        A client of several addresses may do it more than once, each time with another session.
        """
        return work(self)

    def on_primary_if_up(
        self, work: Callable[["Session"], Awaitable[T]], deadline: Deadline
    ) -> Awaitable[T]:
        """The same, for a list of which a follower may have only a part."""
        return work(self)

    async def require(self, capability: str, deadline: Deadline) -> None:
        """Refuse a call that this server is too old for. Mostly this costs no round trip."""
        if capability in self._capabilities:
            return
        listed, _ = await self.fetch("GetShardMap", b"", cluster_pb2.GetShardMapResponse, deadline)
        self._capabilities = frozenset(listed.capabilities)
        if capability not in listed.capabilities:
            status, _ = await self.fetch("GetStatus", b"", cluster_pb2.GetStatusResponse, deadline)
            raise FailedPrecondition(
                f"the server, of version {status.version}, has no {capability}; upgrade it"
            )

    async def retry(self, attempt: Callable[[], Awaitable[T]], deadline: Deadline) -> T:
        """Repeat `attempt` for as long as its failures may pass, and there is time."""
        retries = Retries(self, deadline)
        while True:
            try:
                return await attempt()
            except Error as error:
                await retries.after(error)

    async def get_ready(self, deadline: Deadline) -> None:
        """`refresh`, with retries."""
        await self.retry(lambda: self.refresh(deadline), deadline)

    def current(self, ref: TableRef) -> TableDefinition:
        return self.catalog.resolve(ref)

    def learn(self, message: tables_pb2.Table) -> TableDefinition:
        table = decode_table(message)
        with self._lock:
            known = self.catalog.by_id.get(table.id)
            if known is None or known.version < table.version:
                namesake = self.catalog.by_name.get(table.name, table)
                self._change((table,), () if namesake.id == table.id else (namesake.id,))
        return table

    def learn_from(self, other: Catalog) -> None:
        """Take another server's later definitions of the tables that it knows."""
        with self._lock:
            known = self.catalog.by_id
            later = tuple(
                table
                for table in other.tables
                if (own := known.get(table.id))
                and own.version < table.version
                and own.name == table.name
            )
            if later:
                self._change(later, ())

    def forget(self, name: str) -> None:
        with self._lock:
            table = self.catalog.by_name.get(name)
            self._change((), (table.id,) if table else ())

    async def refresh(self, deadline: Deadline) -> None:
        """Fetch the tables and choose the route again, in one attempt."""
        self._capabilities = frozenset()  # another version may have taken the server's place
        await self.fetch_catalog(deadline)
        # Not sooner, since a client that has made no call may yet be copied by a fork.
        self.client_id = self.client_id or secrets.randbits(64)
        await self.connector.refresh(deadline)
        self.is_ready = True

    async def close(self) -> None:
        if not forked_after_connecting():  # the connections are then the parent's
            self.closed = True
            await self.connector.close()

    def _change(self, changed: tuple[TableDefinition, ...], dropped: tuple[int, ...]) -> None:
        self.catalog = self.catalog.after(CatalogChange(0, 0, 0, changed, dropped))
        self._catalog_as_of = self._clock()

    async def _send(self, method: str, request: Message | bytes, deadline: Deadline) -> bytes:
        self.check_usable()
        data = request if isinstance(request, bytes) else request.SerializeToString()
        reply = await self.connector.call(method, data, deadline.left_s)
        self.waits_for_server = True
        return reply

    async def fetch_catalog(self, deadline: Deadline) -> None:
        """Afterwards the catalog is no older than this call."""
        begun = self._clock()
        while self._listed_as_of < begun:
            asked, known = self._clock(), self.catalog.by_id
            listed = tables_pb2.ListTablesResponse.FromString(
                await self._send("ListTables", b"", deadline)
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


def _let_go(connector: Connector) -> None:
    if not forked_after_connecting():
        connector.close_soon()


def as_timeout(timeout_s: object) -> float:
    seconds = as_number(timeout_s, "timeout_s")
    if seconds <= 0:
        raise InvalidArgument(f"timeout_s must be above 0; got {seconds}")
    return min(seconds, _LONGEST_TIMEOUT_S)
