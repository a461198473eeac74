"""Keeps a follower's tables equal to its primary's.

    fetch the catalog ▶ make stages ▶ copy until caught up ▶ switch the catalog ▶ wait for more

A *pass* ends when every table has all that the primary had when the pass began. Any failure starts
over from the catalog, with the cursors as they are. `replication/` decides each step.

Invariants:
- Rows are copied as they are now, one page at a time, so none goes back in time.
- A stage is safe on disk before it is switched in, and rows are before their cursor is saved.
- `current_at` is a time at which the primary had nothing that this server lacks now.
"""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.deadline import Backoff
from embedserve.core.errors import (
    Error,
    FailedPrecondition,
    NotFound,
    PermissionDenied,
    StaleTable,
    Unauthenticated,
    Unavailable,
)
from embedserve.replication import mirror
from embedserve.replication.primary import Primary, Reply, View
from embedserve.replication.progress import Copy, Progress, name_of
from embedserve.server.gateway.coordinator import Coordinator, Proposal
from embedserve.server.gateway.copier import Copier
from embedserve.server.gateway.follower_record import FollowerRecord

_SAVE_PERIOD_S, _LAST_SAVE_S = 1.0, 10.0
# How long a follower that has a copy waits for its primary, before it is ready without it.
_LONGEST_SILENCE_AT_START_S = 5.0
# At the start, these are a wrong setting and no passing fault.
_MISCONFIGURED = (Unauthenticated, PermissionDenied, FailedPrecondition)
_log = logging.getLogger(__name__)


class Follower:
    def __init__(
        self, primary: Primary, coordinator: Coordinator, copier: Copier, record: FollowerRecord
    ) -> None:
        self.primary, self._coordinator = primary, coordinator
        self._copier, self._record = copier, record
        self._progress = Progress({})
        self.current_at: float | None = None
        self.reset_count = 0
        # The primary's `purge_id`: as last heard, and the latest whose deletions are all here.
        self._heard_purge_id = self.applied_purge_id = 0
        self._saved_current_at: float | None = None
        self._checked_instance = ""  # the run of the primary whose matrices it is known to have
        self._has_lost_rows = self._has_just_failed = False
        self._problem: type[Exception] | None = None
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def lag_s(self) -> float | None:
        return None if self.current_at is None else max(0.0, time.monotonic() - self.current_at)

    @property
    def has_copy(self) -> bool:
        """Whether there is anything to serve, however old."""
        has_tables = bool(self._coordinator.known_tables) and not self._has_lost_rows
        return has_tables or self.current_at is not None

    async def start(self) -> None:
        """Call it once all shards are up. Returns when the server is ready."""
        await self._record.claim(self._coordinator.catalog)
        self._progress = Progress(self._record.cursors)
        _log.info("following %s", self.primary.address)
        self._tasks = [asyncio.create_task(job) for job in (self._run(), self._keep_saving())]
        while not self._ready.done():
            ended, _ = await asyncio.wait(
                [self._ready, *self._tasks], timeout=1, return_when=asyncio.FIRST_COMPLETED
            )
            for each in ended:
                each.result()
            is_silent = self.primary.silent_s > _LONGEST_SILENCE_AT_START_S
            if is_silent and self._record.is_stored and self.has_copy and not self._ready.done():
                _log.warning("serving the stored copy, whose age is unknown")
                self._ready.set_result(None)

    async def stop(self) -> None:
        if self._tasks:  # a purge's checkpoint may still be due
            with suppress(Error, TimeoutError):
                await asyncio.wait_for(self._save(), _LAST_SAVE_S)
        for task in self._tasks:
            task.cancel()
        await self.primary.close()

    async def _run(self) -> None:
        backoff, last_current_at = Backoff(), self.current_at
        while True:
            try:
                await self._follow()
                continue
            except (StaleTable, NotFound):
                pass  # the primary's tables have changed
            except Exception as error:
                self._note_failure(error)
            if self.current_at != last_current_at:
                backoff, last_current_at = Backoff(), self.current_at
            await asyncio.sleep(backoff.next_pause_s(float("inf")) or 0)

    async def _follow(self) -> None:
        """Returns when the primary's catalog has changed."""
        await self._mend_lost_shard()
        purge_id, coordinator = self._heard_purge_id, self._coordinator
        local, matrices = coordinator.catalog, coordinator.matrices
        instance = coordinator.shards[0].address.instance
        view = await self.primary.view(local, matrices, instance, self._checked_instance)
        if view.instance != self._checked_instance:
            sound = mirror.without_forked_projections(local, matrices, view.tables, view.matrices)
            await self._install(sound, {})
            self._checked_instance = view.instance
        staged, targets = mirror.stage(coordinator.catalog, view.tables)
        await self._install(staged, {})
        switched = mirror.switch(staged, view.tables, targets)
        if switched is not staged:
            await self._catch_up(view, targets, wait=False, is_live=False)
            await self._copier.sync()
            await self._install(switched, view.matrices)
            targets = {table.id: switched.by_id[table.id] for table in view.tables}
            self._note_switch(staged, switched)
        wait = False
        while True:
            first, last = await self._catch_up(view, targets, wait=wait, is_live=True)
            is_whole = first.catalog_version == view.version
            self.applied_purge_id = first.purge_id if is_whole else purge_id
            self._note_success()
            if last.catalog_version != view.version:
                return
            wait = True

    async def _catch_up(
        self, view: View, targets: mirror.Targets, *, wait: bool, is_live: bool
    ) -> tuple[Reply, Reply]:
        """One pass, of which it returns the first reply and the last.

        Only if the targets are what readers see, `is_live`, does it make the follower more current.
        """
        progress, first = self._progress, None
        while True:
            requests = [progress.request(table, targets[table.id]) for table in view.tables]
            resume = first is not None
            reply = await self.primary.changes(requests, wait=wait and not resume, resume=resume)
            first = first or reply
            self._heard_purge_id = reply.purge_id
            if reply.catalog_version == view.version:
                view.current_at = reply.read_at
            caught_up, current_at = all(page.caught_up for page in reply.pages), self.current_at
            if caught_up and is_live and (as_of := min(first.read_at, view.current_at)) > -math.inf:
                current_at = as_of
            await self._write(progress.begin(targets.values(), reply.pages), current_at)
            if caught_up:
                return first, reply

    async def _write(self, copies: Sequence[Copy], current_at: float | None) -> None:
        resets = [name_of(copy.target) for copy in copies if copy.change and copy.change.reset]
        self.reset_count += len(resets)
        await self._record.forget(resets)
        await self._copier.write(copies, current_at)
        self._progress.finish(copies)
        self.current_at = current_at

    async def _install(self, later: Catalog, matrices: Matrices) -> None:
        planned_on = self._coordinator.catalog

        async def propose(present: Catalog) -> Proposal:
            if present is not planned_on:  # an earlier change, whose answer was lost, was made
                raise StaleTable("the follower's tables have changed")
            return Proposal(later, matrices)

        await self._coordinator.change(propose)
        self._progress.keep_only(later.tables)

    async def _mend_lost_shard(self) -> None:
        """A shard that has restarted is sure to have only what was saved."""
        if self._copier.has_lost_a_shard:
            self._progress = Progress(self._record.cursors)
            self._has_lost_rows |= not self._record.is_stored
            self.current_at, self.applied_purge_id = self._saved_current_at, 0
        self._copier.connect()
        await self._coordinator.exclusively(lambda: asyncio.sleep(0))  # settles a change in doubt
        if self._has_lost_rows:
            await self._install(mirror.switch(self._coordinator.catalog, [], {}), {})
            self._has_lost_rows = False
        self._progress.keep_only(self._coordinator.catalog.tables)

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_PERIOD_S)
            with suppress(Error):  # the shards report a failing disk, and the next try may work
                await self._save()

    async def _save(self) -> None:
        if not self._record.is_stored:
            return
        async with self._record.lock:
            progress, current_at = self._progress, self.current_at
            cursors = progress.to_save()
            if cursors != self._record.cursors:
                await self._copier.sync()
                if progress is not self._progress:
                    return
                await self._record.save(cursors=cursors)
            self._saved_current_at = current_at
        if (purge_id := self.applied_purge_id) not in (0, self._record.purge_id):
            await self._coordinator.shards.each(lambda control: control.checkpoint())
            async with self._record.lock:
                await self._record.save(purge_id=purge_id)

    def _note_switch(self, earlier: Catalog, later: Catalog) -> None:
        before = {table.name: table.published_version for table in earlier.visible}
        for table in later.since(earlier).changed:
            if table.published_version != before.get(table.name, 0):
                _log.info("%s is at version %d", table, table.published_version)

    def _note_success(self) -> None:
        if self.current_at is None and not self._record.is_stored:
            return  # its shards serve nothing until they know how current they are
        if self._problem or not self._ready.done():
            _log.info("caught up with %s", self.primary.address)
            if self.primary.patterns and not self._coordinator.known_tables:
                _log.warning("the primary has no table that --follow-tables matches")
        self._problem, self._has_just_failed = None, False
        if not self._ready.done():
            self._ready.set_result(None)

    def _note_failure(self, error: Exception) -> None:
        problem = f"cannot follow {self.primary.address}: {error}"
        if not self._ready.done() and isinstance(error, _MISCONFIGURED):
            raise type(error)(problem) from None
        if isinstance(error, Unavailable) and not self._has_just_failed:
            self._has_just_failed = True  # any change of the primary's tables may cause one
            return
        if type(error) is not self._problem:  # once, however long it lasts
            _log.warning("%s", problem, exc_info=not isinstance(error, Error))
        self._problem = type(error)
