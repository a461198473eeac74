"""Single calls that push and read rows, for any number of tables."""

from collections.abc import Awaitable, Callable, Mapping
from weakref import WeakKeyDictionary

from embedserve.client.coalescer import Coalescer
from embedserve.client.delivery import Delivery
from embedserve.client.lookup import Lookup
from embedserve.client.session import Session
from embedserve.core.catalog import TableRef
from embedserve.core.errors import Error
from embedserve.core.reads import Result
from embedserve.core.updates import Update


class Rows:
    """Calls build their batches anew for each attempt, since a table may change under them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._coalescer = Coalescer(session)
        # A call has a writer identity to itself. One that fails keeps it, for its retry.
        self._idle: list[Delivery] = []
        self._pipelines: WeakKeyDictionary[Delivery, int] = WeakKeyDictionary()
        self._unreported: set[Delivery] = set()

    async def push(self, build: Callable[[], list[Update]], timeout_s: float | None) -> None:
        patience = self.session.patience(timeout_s)

        async def attempt() -> None:
            updates = build()
            if any(len(update.keys) for update in updates):
                delivery = self._take_idle()
                delivery.send(updates, deadline=patience.deadline)
                await delivery.wait(patience)
                self._idle.append(delivery)

        await self.session.with_tables(attempt, patience)

    async def read(
        self, lookups: Mapping[TableRef, Lookup], timeout_s: float | None
    ) -> list[Result]:
        session, patience = self.session, self.session.patience(timeout_s)

        def attempt() -> Awaitable[list[Result]]:
            reads = [lookup.read(session.current(ref)) for ref, lookup in lookups.items()]
            return self._coalescer.read(reads, patience.deadline)

        results = await session.with_tables(attempt, patience)
        return list(map(Lookup.finish, lookups.values(), results))

    def pipeline(self, table_id: int) -> Delivery:
        delivery = Delivery(self.session, pipelined=True, unreported=self._unreported)
        self._pipelines[delivery] = table_id
        return delivery

    async def settle(self, table_id: int) -> None:
        """Wait for what this client's writers have on its way to one table."""
        for delivery, its_table_id in list(self._pipelines.items()):
            if its_table_id == table_id and delivery.is_underway:
                await delivery.finish()

    async def flush(self) -> None:
        """Wait for the writers that were left with pushes on their way, or with a failure."""
        underway = [delivery for delivery in list(self._pipelines) if delivery.is_underway]
        failures: list[Error] = []
        for delivery in {*underway, *self._unreported}:
            try:
                await delivery.finish()
            except Error as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _take_idle(self) -> Delivery:
        try:
            return self._idle.pop()
        except IndexError:
            return Delivery(self.session, pipelined=False)
