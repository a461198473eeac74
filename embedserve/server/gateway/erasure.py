"""Purges: rows go from the tables, and from every file that has ever held them.

    record the purge ▶ rewrite snapshots ▶ on each shard, delete and checkpoint ▶ remove the record

Every step may be repeated, so a purge that is interrupted starts over from its record. Snapshots
come first, so that a restore between two tries brings back nothing that a later step would miss.
"""

import asyncio
import logging
import secrets

from embedserve.core.definition import TableRef
from embedserve.core.dtypes import Keys
from embedserve.core.errors import DataLoss, Error, NotFound
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.engine.storage.purges import Purge, Purges
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.rpc.method import Handler
from embedserve.v1 import tables_pb2 as pb
from embedserve.wire.messages.definitions import decode_ref
from embedserve.wire.messages.purges import decode_purged_keys

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 300.0
_log = logging.getLogger(__name__)


class Erasure:
    """Purges take turns with changes of the catalog, and with snapshots."""

    def __init__(self, coordinator: Coordinator, directory: DataDirectory | None) -> None:
        self._coordinator, self._directory = coordinator, directory
        self._purges = directory.read_purges() if directory else Purges()
        # Tells followers of a purge. A start gives a new one too, so it need not be stored.
        self.purge_id = secrets.randbits(63)

    def handlers(self) -> dict[str, Handler]:
        return {"Purge": self._purge}

    async def resume(self) -> None:
        """Try once to finish what was interrupted. Call it before the server is ready."""
        if self._purges.unfinished:
            try:
                failures = await self._coordinator.exclusively(self._work)
            except Error as error:
                failures = [(error, None)]
            for failure, _ in failures:
                _log.warning("an interrupted purge is not finished: %s", failure)

    async def keep_resuming(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            await asyncio.sleep(pause_s)
            await self.resume()
            pause_s = (
                min(2 * pause_s, _LONGEST_PAUSE_S) if self._purges.unfinished else _FIRST_PAUSE_S
            )

    async def _purge(self, request: pb.PurgeRequest, payload: memoryview) -> pb.PurgeResponse:
        ref, keys = decode_ref(request.table), decode_purged_keys(request, payload)

        async def purge() -> None:
            wanted = await self._define(ref, keys)
            others = [each for each in self._purges.unfinished if not each.is_like(wanted)]
            await self._record(Purges((*others, wanted)))
            for error, unfinished in await self._work():
                if unfinished is wanted:
                    raise error
                if unfinished is None:
                    raise DataLoss(
                        "the rows are purged, but a snapshot may still hold them; remove or mend "
                        f"it, and purge again: {error}"
                    )

        await self._coordinator.exclusively(purge)
        return pb.PurgeResponse()

    async def _define(self, ref: TableRef, keys: Keys) -> Purge:
        """A table that has been dropped can still be purged from its snapshots."""
        live = self._coordinator.catalog
        saved = await asyncio.to_thread(self._directory.saved_catalogs) if self._directory else []
        try:
            table = live.resolve(ref)
        except NotFound:
            if ref.id:  # its name may be another table's by now
                heirs = (t.id for t in live.visible if ref.id in (t.adopted_id, *t.former_ids))
                return Purge("", (ref.id, *heirs), keys).with_earlier_ids(live, saved)
            if any(ref.name in catalog.by_name for catalog in saved):
                return Purge(ref.name, (), keys).with_earlier_ids(live, saved)
            # If it has just been dropped, this takes it out of the logs.
            await self._erase({})
            raise
        return Purge(table.name, (table.id,), keys).with_earlier_ids(live, saved)

    async def _work(self) -> list[tuple[Error, Purge | None]]:
        """Take every step of all recorded purges. Returns what has failed in snapshots."""
        purges, failures = self._purges, []
        if self._directory and purges.unfinished:
            failures = await asyncio.to_thread(self._directory.erase_from_snapshots, purges)
        doomed = purges.keys_by_table(self._coordinator.catalog)
        await self._erase(doomed)
        failed = {id(purge) for _, purge in failures}
        await self._record(Purges(tuple(each for each in purges.unfinished if id(each) in failed)))
        for purge in purges.unfinished:
            if id(purge) not in failed:
                _log.info("purged %d key(s) of table %r", len(purge.keys), purge.name or purge.ids)
        return failures

    async def _erase(self, doomed: dict[int, Keys]) -> None:
        await self._coordinator.shards.each(lambda control: control.purge(doomed))
        self.purge_id = secrets.randbits(63)

    async def _record(self, purges: Purges) -> None:
        if self._directory:
            await asyncio.to_thread(self._directory.write_purges, purges)
        self._purges = purges
