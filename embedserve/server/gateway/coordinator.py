"""Changes the catalog, and keeps every shard level with it.

A change is prepared on all shards, and takes effect when shard 0 has stored it. The others roll
forward from there, at once or when they come back, so a crash at any point leaves all agreeing.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from embedserve.core.catalog import Catalog, Matrices, TableRef
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array
from embedserve.core.errors import DataLoss, Error, ResourceExhausted, Unavailable
from embedserve.core.limits import MAX_TABLES
from embedserve.server.gateway.registry import ShardEntry, ShardRegistry

T = TypeVar("T")

# How long a change waits for a shard that is restarting.
_WAIT_FOR_SHARD_S = 20.0
_RECONCILE_PERIOD_S = 1.0
_log = logging.getLogger(__name__)


class Proposal(NamedTuple):
    """The next catalog, its new matrices, and the snapshot that holds its restored tables."""

    catalog: Catalog
    matrices: Matrices | None = None
    snapshot: str | None = None


Propose: TypeAlias = Callable[[Catalog], Awaitable[Proposal]]


class Coordinator:
    def __init__(
        self, seats: ShardRegistry, *, in_memory: bool, max_tables: int = MAX_TABLES
    ) -> None:
        self.seats = seats
        self._in_memory, self._max_tables = in_memory, max_tables
        self._catalog: Catalog | None = None
        self._matrices: Matrices = {}
        self._in_doubt = False  # whether shard 0 may have stored a change that it did not confirm
        self._turn = asyncio.Lock()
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

    def matrices_of(self, table: TableDefinition) -> dict[str, Array]:
        return {name: matrix for (id_, name), matrix in self._matrices.items() if id_ == table.id}

    def resolve(self, ref: TableRef) -> TableDefinition:
        return self.catalog.resolve(ref)

    async def admit(self, seat: ShardEntry) -> None:
        """Bring a shard that has just started up to date, and into service. Shard 0 comes first."""
        async with seat.lock:  # not `_turn`: a long job on other shards must not keep it out
            await self._read_catalog(seat)
            await self._catch_up(seat, lost=self._in_memory)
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
        await self._turn.acquire()

        async def run() -> T:
            for seat in self.seats:  # shard 0 first, since it may bring a later catalog
                await self._reconcile(seat)
            return await work()

        job = asyncio.create_task(run())
        self._job = job
        job.add_done_callback(self._end_job)
        return await asyncio.shield(job)

    async def reconcile(self) -> None:
        """Retry installs that failed on a shard which stayed up, as with a full disk."""

        async def keep(seat: ShardEntry) -> None:
            while True:
                await asyncio.sleep(_RECONCILE_PERIOD_S)
                await self._try_to_reconcile(seat)

        await asyncio.gather(*map(keep, self.seats))

    async def _commit(self, propose: Propose) -> Catalog:
        catalog, matrices, snapshot = await propose(self.catalog)
        if catalog is self.catalog:
            return catalog
        if len(catalog.tables) > max(self._max_tables, len(self.catalog.tables)):
            raise ResourceExhausted(
                f"the server is at its max_tables of {self._max_tables}; drop a table first",
                limit="max_tables",
                retry_after_s=_WAIT_FOR_SHARD_S,
            )
        matrices, owner = matrices or {}, self.seats[0]
        await self.seats.each(lambda shard: shard.prepare(catalog, matrices, snapshot))
        async with owner.lock:
            owner.check_up()  # a new run of it must first learn what it has lost
            self._in_doubt = True
            await owner.control.install(catalog, matrices)
            self._adopt(catalog, self._matrices | matrices)
        await asyncio.gather(*map(self._try_to_reconcile, self.seats))
        return catalog

    def _adopt(self, catalog: Catalog, matrices: Matrices) -> None:
        """Take up the catalog that shard 0 has stored."""
        self._catalog, self._in_doubt = catalog, False
        self.seats[0].catalog_version = catalog.version
        self._matrices = {
            (table.id, p.name): matrices[table.id, p.name]
            for table in catalog.tables
            for p in table.projections
        }

    async def _read_catalog(self, seat: ShardEntry) -> None:
        stored, matrices = await seat.control.catalog()
        if seat.id == 0:
            if self._catalog is None:
                # Another server's ids, or an earlier in-memory run's, will not be these.
                fresh = Catalog(last_id=secrets.randbits(32) << 20)
                self._adopt(stored if stored.version else fresh, matrices)
            elif stored.version > self._catalog.version:
                await seat.control.install(stored, {})  # returns once it is safely on disk
                self._adopt(stored, matrices)
            elif stored.version < self._catalog.version and not self._in_memory:
                raise DataLoss("shard 0 has come back with an earlier catalog than it had")
            self._in_doubt = False
        elif stored.version > self.catalog.version:
            raise DataLoss(f"shard {seat.id} has a later catalog than shard 0, which owns it")
        seat.catalog_version = stored.version

    async def _try_to_reconcile(self, seat: ShardEntry) -> None:
        try:
            if seat.up:
                await self._reconcile(seat)
        except Error as error:
            _log.warning("shard %d is not level with the catalog: %s", seat.id, error)

    async def _reconcile(self, seat: ShardEntry) -> None:
        async with seat.lock:
            seat.check_up()
            if seat.id == 0 and self._in_doubt:
                await self._read_catalog(seat)
            await self._catch_up(seat)

    async def _catch_up(self, seat: ShardEntry, *, lost: bool = False) -> None:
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
        self._turn.release()


async def _until_passes(check: Callable[[], None]) -> None:
    patience = Deadline(_WAIT_FOR_SHARD_S)
    while True:
        try:
            return check()
        except Unavailable:
            if (pause_s := patience.next_pause_s()) is None:
                raise
        await asyncio.sleep(pause_s)
