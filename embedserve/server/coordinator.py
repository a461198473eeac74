"""Changes the catalog, and keeps every shard level with it.

A change is prepared on all shards, and takes effect when shard 0 has stored it. The others roll
forward from there, at once or when they come back, so a crash at any point leaves all agreeing.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from embedserve.client.patience import Patience
from embedserve.core.catalog import Catalog, Matrices, TableRef
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import DataLoss, Error, Unavailable
from embedserve.server.seats import Seat, Seats

T = TypeVar("T")

# How long a change waits for a shard that is restarting.
_PATIENCE_S = 20.0
_LEVELLING_PERIOD_S = 1.0
_log = logging.getLogger(__name__)


class Proposal(NamedTuple):
    """The next catalog, its new matrices, and the snapshot that holds its restored tables."""

    catalog: Catalog
    matrices: Matrices | None = None
    snapshot: str | None = None


Propose: TypeAlias = Callable[[Catalog], Awaitable[Proposal]]


class Coordinator:
    def __init__(self, seats: Seats, *, in_memory: bool) -> None:
        self.seats = seats
        self._in_memory = in_memory
        self._catalog: Catalog | None = None
        self._matrices: Matrices = {}
        self._lock = asyncio.Lock()
        self._job: asyncio.Future[Any] | None = None  # the loop holds tasks only weakly

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            raise Unavailable("the server is starting")
        return self._catalog

    @property
    def known_tables(self) -> tuple[TableDefinition, ...]:
        """For reports, which are also wanted while the server starts."""
        return self._catalog.tables if self._catalog else ()

    def resolve(self, ref: TableRef) -> TableDefinition:
        return self.catalog.resolve(ref)

    async def admit(self, seat: Seat) -> None:
        """Bring a shard that has just started up to date, and into service. Shard 0 comes first."""
        async with self._lock:
            stored, matrices = await seat.control.catalog()
            if self._catalog is None and seat.id == 0 and not stored.version:
                # Another server's ids, or an earlier in-memory run's, will not be these.
                self._catalog = Catalog(last_id=secrets.randbits(32) << 20)
            elif seat.id == 0 and (self._catalog is None or stored.version > self._catalog.version):
                self._catalog, self._matrices = stored, matrices
            if stored.version > self.catalog.version:
                raise DataLoss(f"shard {seat.id} has a later catalog than shard 0, which owns it")
            if not self._in_memory and seat.id == 0 and stored.version < self.catalog.version:
                raise DataLoss("shard 0 has come back with an earlier catalog than it had")
            seat.catalog_version = stored.version
            await self._level(seat, lost=self._in_memory)
            await self.seats.mark_up(seat)

    async def change(self, propose: Propose) -> Catalog:
        """Returns once every shard has the change. The present catalog is no change."""
        catalog = await self.exclusively(lambda: self._commit(propose))

        def check_arrived() -> None:
            for seat in self.seats:
                if seat.catalog_version < catalog.version:
                    raise Unavailable(f"the change is made, but has yet to reach shard {seat.id}")

        await _until_passes(check_arrived)
        return catalog

    async def exclusively(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` with all shards up and level, and to its end even if the caller goes away."""
        await _until_passes(self.seats.check_all_up)
        await self._lock.acquire()

        async def run() -> T:
            self.seats.check_all_up()
            await asyncio.gather(*map(self._level, self.seats))
            return await work()

        job = asyncio.create_task(run())
        self._job = job
        job.add_done_callback(self._end_job)
        return await asyncio.shield(job)

    async def keep_level(self) -> None:
        """Retry installs that failed on a shard which stayed up, as with a full disk."""
        while True:
            await asyncio.sleep(_LEVELLING_PERIOD_S)
            async with self._lock:
                await self._try_to_level()

    async def _commit(self, propose: Propose) -> Catalog:
        catalog, matrices, snapshot = await propose(self.catalog)
        if catalog is self.catalog:
            return catalog
        matrices = matrices or {}
        await self.seats.each(lambda shard: shard.prepare(catalog, matrices, snapshot))
        await self.seats[0].control.install(catalog, matrices)
        self.seats[0].catalog_version = catalog.version
        known = self._matrices | matrices
        self._catalog = catalog
        self._matrices = {
            (table.id, p.name): known[table.id, p.name]
            for table in catalog.tables
            for p in table.projections
        }
        await self._try_to_level()
        return catalog

    async def _try_to_level(self) -> None:
        async def level(seat: Seat) -> None:
            try:
                await self._level(seat)
            except Error as error:
                _log.warning("shard %d is behind the catalog: %s", seat.id, error)

        await asyncio.gather(*(level(seat) for seat in self.seats if seat.up))

    async def _level(self, seat: Seat, *, lost: bool = False) -> None:
        catalog = self.catalog
        if seat.catalog_version < catalog.version:
            matrices = {
                (table.id, p.name): self._matrices[table.id, p.name]
                for table in catalog.tables
                for p in table.projections
                if p.version > seat.catalog_version
            }
            await seat.control.install(catalog, matrices, lost=lost)
            seat.catalog_version = catalog.version

    def _end_job(self, job: "asyncio.Future[T]") -> None:
        if not job.cancelled():
            job.exception()  # seen, in case its caller has gone
        self._lock.release()


async def _until_passes(check: Callable[[], None]) -> None:
    patience = Patience(_PATIENCE_S)
    while True:
        try:
            return check()
        except Unavailable:
            if (pause_s := patience.next_pause_s()) is None:
                raise
        await asyncio.sleep(pause_s)
