"""Changes the catalog, and keeps every shard up to date with it.

A change is prepared on all shards, and takes effect when shard 0 has stored it. The others roll
forward from there, at once or when they come back, so a crash at any point leaves all agreeing.
A change that shard 0 is known not to have stored is aborted on all shards, in the same way.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from embedserve.core import lineage
from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.deadline import Backoff, Deadline
from embedserve.core.definition import TableDefinition, TableRef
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
    """A change: the next catalog, any new matrices, and the snapshot to restore tables from."""

    catalog: Catalog
    matrices: Matrices | None = None
    snapshot: str | None = None


Propose: TypeAlias = Callable[[Catalog], Awaitable[Proposal]]


class Coordinator:
    """`saved_catalogs` reads those of all snapshots."""

    def __init__(
        self,
        shards: ShardRegistry,
        *,
        in_memory: bool,
        saved_catalogs: Callable[[], list[Catalog]] = list,
        max_tables: int = MAX_TABLES,
    ) -> None:
        self.shards, self._saved_catalogs = shards, saved_catalogs
        self._in_memory, self._max_tables = in_memory, max_tables
        self._catalog: Catalog | None = None
        self._matrices: Matrices = {}
        self._new_matrices: Matrices = {}  # all that a shard with the catalog before this one lacks
        self._in_doubt = False  # whether shard 0 may have stored a change that it did not confirm
        self._is_changing = False
        self._job_lock = asyncio.Lock()
        self._job: asyncio.Future[Any] | None = None  # the loop holds tasks only weakly

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            raise Unavailable("the server is starting")
        return self._catalog

    @property
    def known_tables(self) -> list[TableDefinition]:
        """For reports, which are also wanted while the server starts."""
        return self._catalog.visible if self._catalog else []

    @property
    def matrices(self) -> Matrices:
        return self._matrices

    def matrices_of(self, table: TableDefinition) -> dict[str, Array]:
        return {name: matrix for (id_, name), matrix in self._matrices.items() if id_ == table.id}

    def resolve(self, ref: TableRef) -> TableDefinition:
        return self.catalog.resolve(ref)

    async def admit(self, shard: ShardEntry) -> None:
        """Bring a shard that has just started up to date, and into service. Shard 0 comes first."""
        async with shard.lock:  # a long job on other shards must not keep it out
            await self._read_catalog(shard)
            shard.may_have_prepared = True  # it recovers a restore that it had prepared
            await self._catch_up(shard, lost=self._in_memory)
            await self.shards.mark_up(shard)

    async def change(self, propose: Propose) -> Catalog:
        """Returns once every shard has the change. Proposing the present catalog is a no-op."""
        catalog = await self.exclusively(lambda: self._commit(propose))

        def check_arrived() -> None:
            for shard in self.shards:
                if shard.catalog_version < catalog.version:
                    raise Unavailable(f"the change is made, but has yet to reach shard {shard.id}")

        await _until_passes(check_arrived)
        return catalog

    async def exclusively(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` with all shards up and current, and to its end even if the caller leaves."""
        await _until_passes(self.shards.check_all_up)
        await self._job_lock.acquire()

        async def run() -> T:
            for shard in self.shards:  # shard 0 first, since it may bring a later catalog
                await self._reconcile(shard)
            return await work()

        job = asyncio.create_task(run())
        self._job = job
        job.add_done_callback(self._end_job)
        return await asyncio.shield(job)

    async def reconcile(self) -> None:
        """Retry installs that failed on a shard which stayed up, as with a full disk."""

        async def keep(shard: ShardEntry) -> None:
            while True:
                await asyncio.sleep(_RECONCILE_PERIOD_S)
                await self._try_to_reconcile(shard)

        await asyncio.gather(*map(keep, self.shards))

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
        catalog = await self._with_lineages_trimmed(catalog)
        try:
            await self._decide(catalog, matrices or {}, snapshot)
        finally:
            owner, *others = self.shards
            await self._try_to_reconcile(owner)  # which settles any doubt
            await asyncio.gather(*map(self._try_to_reconcile, others))
        return catalog

    async def _with_lineages_trimmed(self, later: Catalog) -> Catalog:
        change = later.since(self.catalog)
        if not lineage.needs_trimming(change.changed):
            return later
        saved = await asyncio.to_thread(self._saved_catalogs)
        saved_ids = {id_ for catalog in saved for id_ in catalog.by_id}
        changed = tuple(lineage.trimmed(table, saved_ids) for table in change.changed)
        return self.catalog.after(change._replace(changed=changed))

    async def _decide(self, catalog: Catalog, matrices: Matrices, snapshot: str | None) -> None:
        """Prepare the change on all shards, and install it on shard 0."""
        change, owner = catalog.since(self.catalog), self.shards[0]
        new = {
            (table.id, projection.name): matrices[table.id, projection.name]
            for table in change.changed
            for projection in self.catalog.new_projections(table)
        }
        self._is_changing = True
        try:
            for shard in self.shards:
                shard.may_have_prepared = True
            await self.shards.each(lambda control: control.prepare(change, new, snapshot))
            async with owner.lock:
                # If shard 0 has restarted since `prepare`, it must be admitted again first.
                owner.check_up()
                self._in_doubt = True
                await owner.control.install(change, new)
                self._adopt(catalog, self._matrices | matrices)
                self._new_matrices = new
                owner.may_have_prepared = False
        finally:
            self._is_changing = False

    def _adopt(self, catalog: Catalog, matrices: Matrices) -> None:
        """Take up the catalog that shard 0 has stored."""
        self._catalog, self._in_doubt = catalog, False
        self.shards[0].catalog_version = catalog.version
        self._matrices = self._new_matrices = {
            (id_, name): matrix
            for (id_, name), matrix in matrices.items()
            if id_ in catalog.by_id and any(p.name == name for p in catalog.by_id[id_].projections)
        }

    async def _read_catalog(self, shard: ShardEntry) -> None:
        stored, matrices = await shard.control.catalog()
        if shard.id == 0:
            if self._catalog is None:
                # A random first id keeps table ids apart from another server's, or an earlier
                # run's.
                fresh = Catalog(last_id=secrets.randbits(32) << 20)
                self._adopt(stored if stored.version else fresh, matrices)
            elif stored.version > self._catalog.version:
                await shard.control.install(stored, {})  # returns once it is safely on disk
                self._adopt(stored, matrices)
            elif stored.version < self._catalog.version and not self._in_memory:
                raise DataLoss("shard 0 has come back with an earlier catalog than it had")
            self._in_doubt = False
        elif stored.version > self.catalog.version:
            raise DataLoss(f"shard {shard.id} has a later catalog than shard 0, which owns it")
        shard.catalog_version = stored.version

    async def _try_to_reconcile(self, shard: ShardEntry) -> None:
        try:
            if shard.up:
                await self._reconcile(shard)
        except Error as error:
            _log.warning("shard %d is behind the catalog: %s", shard.id, error)

    async def _reconcile(self, shard: ShardEntry) -> None:
        async with shard.lock:
            shard.check_up()
            if shard.id == 0 and self._in_doubt:
                await self._read_catalog(shard)
            await self._catch_up(shard)

    async def _catch_up(self, shard: ShardEntry, *, lost: bool = False) -> None:
        """Install what shard 0 has stored, and abort what it has not."""
        while shard.catalog_version < (catalog := self.catalog).version:
            later = catalog.made_from(shard.catalog_version) or catalog
            matrices = self._matrices if later is catalog else self._new_matrices
            await shard.control.install(later, matrices, lost=lost)
            shard.catalog_version, lost = catalog.version, False
            shard.may_have_prepared = self._is_changing
        if shard.may_have_prepared and not (self._is_changing or self._in_doubt):
            await shard.control.abort()
            shard.may_have_prepared = False

    def _end_job(self, job: "asyncio.Future[T]") -> None:
        if not job.cancelled():
            job.exception()  # marks it as seen, in case its caller has gone
        self._job_lock.release()


async def _until_passes(check: Callable[[], None]) -> None:
    deadline, backoff = Deadline(_WAIT_FOR_SHARD_S), Backoff()
    while True:
        try:
            return check()
        except Unavailable:
            if (pause_s := backoff.next_pause_s(deadline.left_s)) is None:
                raise
        await asyncio.sleep(pause_s)
