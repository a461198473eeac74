"""Single calls that push and read rows, for any number of tables."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from embedserve.client.coalescer import Coalescer
from embedserve.client.delivery import SENDING
from embedserve.client.lookup import Lookup
from embedserve.client.prepared import PreparedLookups
from embedserve.client.retries import Retries
from embedserve.client.sender import Sender, unsettled_of
from embedserve.client.session import Session, Timeout
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableRef
from embedserve.core.dtypes import Array
from embedserve.core.errors import Error
from embedserve.core.reads import Missing, Result
from embedserve.core.updates import Update
from embedserve.routing.reads import read_failure


class Rows:
    """Calls build their batches anew for each attempt, since a table may change under them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._coalescer, self._prepared = Coalescer(session), PreparedLookups(session)
        # A call has a writer identity to itself. One that fails keeps it, for its retry.
        self._idle: list[Sender] = []

    async def push(
        self, build: Callable[[], list[Update]], timeout_s: float | None, *, by_name: bool = False
    ) -> None:
        session, deadline, retries = self.session, self.session.deadline(timeout_s), None
        if not session.is_ready:
            await session.get_ready(deadline)
        catalog = session.catalog
        while True:
            sender = self._take_idle()
            sender.delivery.follows_names = by_name
            try:
                if sender.send(build(), None, deadline.at):
                    await sender.wait(deadline)
            except Error as error:
                if not sender.delivery.window and sender.delivery.state is SENDING:
                    self._idle.append(sender)  # the call was wrong before anything was sent
                retries = retries or Retries(session, deadline, catalog)
                await retries.after(error)
            except BaseException:  # the caller has been cancelled or interrupted
                sender.abandon()
                raise
            else:
                self._idle.append(sender)
                return

    async def get(
        self,
        refs: Sequence[TableRef],
        batches: Sequence[Any],
        missing: Missing,
        timeout_s: Timeout,
    ) -> list[Array]:
        """The rows for each table's batch of keys: a `read` without options, and often quicker."""
        session, coalescer, retries = self.session, self._coalescer, None
        deadline, catalog = session.deadline(timeout_s), session.catalog
        prepared = self._prepared.find(refs, batches, missing, deadline.timeout_s)
        if prepared and not coalescer.is_busy:
            outcome = await coalescer.read_prepared(prepared, batches, deadline.at)
            if type(outcome) is list:
                return outcome
            retries = Retries(session, deadline, catalog)
            await retries.after(read_failure(outcome, f"table {refs[0].name!r}"))
        lookups = {ref: Lookup(keys, missing) for ref, keys in zip(refs, batches, strict=True)}
        return [result.rows for result in await self._read(lookups, deadline, retries)]

    def read(
        self, lookups: Mapping[TableRef, Lookup], timeout_s: Timeout
    ) -> Awaitable[list[Result]]:
        return self._read(lookups, self.session.deadline(timeout_s))

    async def settle(self, table_id: int) -> None:
        """Wait for what this client's writers have on its way to one table."""
        for sender in unsettled_of(self.session):
            if table_id in sender.table_ids and sender.is_underway:
                await sender.finish()

    async def flush(self) -> None:
        """Wait for the writers that were left with pushes on their way, or with a failure."""
        failures: list[Error] = []
        for sender in unsettled_of(self.session):
            try:
                await sender.finish()
            except Error as error:
                failures.append(error)
        if failures:
            raise failures[0]

    async def _read(
        self, lookups: Mapping[TableRef, Lookup], deadline: Deadline, retries: Retries | None = None
    ) -> list[Result]:
        session = self.session
        if not session.is_ready:
            await session.get_ready(deadline)
        catalog = session.catalog
        while True:
            try:
                reads, resolve = [], session.catalog.resolve
                for ref, lookup in lookups.items():
                    reads.append(lookup.read(resolve(ref)))
                results = await self._coalescer.read(reads, deadline.at)
                return list(map(Lookup.finish, lookups.values(), results))
            except Error as error:
                retries = retries or Retries(session, deadline, catalog)
                await retries.after(error)

    def _take_idle(self) -> Sender:
        try:
            return self._idle.pop()
        except IndexError:
            return Sender(self.session)
