"""The session and the rows of a client of several servers.

They are the primary's, for pushes and changes. Reads are handed to the session of some server.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from embedserve.client.connector import NetworkConnector
from embedserve.client.failover.reader import Reader
from embedserve.client.failover.replica import Replica
from embedserve.client.failover.selector import Selector
from embedserve.client.forks import forked_after_connecting
from embedserve.client.lookup import Lookup
from embedserve.client.rows import Rows
from embedserve.client.session import Session, Timeout
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableRef
from embedserve.core.dtypes import Array
from embedserve.core.reads import Missing, Result
from embedserve.wire.runtime.interface import Runtime

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_ABOUT_TABLES = frozenset({"Count", "DescribeTable", "Digest"})
_ABOUT_THE_SERVER = frozenset({"GetShardMap", "GetStatus"})


class _PrimaryConnector(NetworkConnector):
    """Finds the primary at its first call, and keeps to it: a writer's state is there alone."""

    def __init__(self, runtime: Runtime, selector: Selector, wants_direct: bool) -> None:
        super().__init__(runtime, selector.replicas[-1].connector.gateway, wants_direct)
        self.primary: Replica | None = None
        self._selector = selector

    async def call(self, method: str, request: bytes, timeout_s: float) -> bytes:
        if self.primary is None:
            deadline = Deadline(timeout_s)
            found = await self._selector.find_primary(timeout_s)
            with self.runtime.lock:
                self.primary = self.primary or found
                self.gateway = self.primary.connector.gateway
                self.runtime.credentials = self.primary.connector.runtime.credentials
            timeout_s = deadline.left_s
        return await super().call(method, request, timeout_s)


class FailoverSession(Session):
    """`fetch` and `require` always ask the primary; `call` does unless any server can answer."""

    def __init__(
        self,
        runtime: Runtime,
        replicas: Sequence[Replica],
        wants_direct: bool,
        timeout_s: float,
        wait_for_server: bool,
    ) -> None:
        self.selector = Selector(runtime, replicas)
        self.reader = Reader(self.selector, wait_for_server)
        self._to_primary = _PrimaryConnector(runtime, self.selector, wants_direct)
        super().__init__(self._to_primary, timeout_s, wait_for_server)

    @property
    def is_direct(self) -> bool:
        return self.selector.current.connector.is_direct

    async def call(
        self,
        method: str,
        request: Message | bytes,
        response: type[M],
        deadline: Deadline,
        *,
        repeatable: bool = True,
    ) -> M:
        async def ask(replica: Replica) -> M:
            if method in _ABOUT_TABLES:
                await replica.check_staleness(deadline.left_s)
            return await replica.session.call(method, request, response, deadline)

        if method in _ABOUT_THE_SERVER:
            return await self.reader.read(ask, deadline)
        if method in _ABOUT_TABLES:
            # Once it has made a change, it expects to find that in a table's count and definition.
            return await self.reader.read(ask, deadline, first=self._to_primary.primary)
        return await super().call(method, request, response, deadline, repeatable=repeatable)

    def on_any_server(
        self,
        work: Callable[[Session], Awaitable[T]],
        deadline: Deadline,
        first: Replica | None = None,
    ) -> Awaitable[T]:
        async def attempt(replica: Replica) -> T:
            await replica.check_staleness(deadline.left_s)
            return await work(replica.session)

        return self.reader.read(attempt, deadline, first=first)

    async def on_primary_if_up(
        self, work: Callable[[Session], Awaitable[T]], deadline: Deadline
    ) -> T:
        primary = self._to_primary.primary or await self.selector.likely_primary(deadline.left_s)
        return await self.on_any_server(work, deadline, primary)

    async def close(self) -> None:
        if not forked_after_connecting():
            await self.reader.close()
            await super().close()


class FailoverRows(Rows):
    def __init__(self, session: FailoverSession) -> None:
        super().__init__(session)
        self._selector, self._reader = session.selector, session.reader
        self._last_seen = session.catalog

    async def get(
        self, refs: Sequence[TableRef], batches: Sequence[Any], missing: Missing, timeout_s: Timeout
    ) -> list[Array]:
        deadline = self.session.deadline(timeout_s)
        return await self._with_any(
            lambda replica: replica.rows.get(refs, batches, missing, deadline), deadline, refs
        )

    def read(
        self, lookups: Mapping[TableRef, Lookup], timeout_s: Timeout
    ) -> Awaitable[list[Result]]:
        deadline = self.session.deadline(timeout_s)
        return self._with_any(
            lambda replica: replica.rows.read(lookups, deadline), deadline, lookups
        )

    async def _with_any(
        self,
        work: Callable[[Replica], Awaitable[T]],
        deadline: Deadline,
        tables: Collection[TableRef],
    ) -> T:
        result = await self._reader.read(work, deadline, tables)
        catalog = self._selector.current.session.catalog
        if catalog is not self._last_seen:  # so that handles show the definitions that are read
            self._last_seen = catalog
            self.session.learn_from(catalog)
        return result
