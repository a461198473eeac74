"""Purges: rows go from the tables, and from every file that has ever held them.

    record the purge ▶ rewrite snapshots ▶ on each shard, delete and checkpoint ▶ remove the record

Every step may be repeated, so a purge that is interrupted starts over from its record. Snapshots
come first, so that a restore between two tries brings back nothing that a later step would miss.
"""

import asyncio
import logging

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

_RETRY_PERIOD_S = 5.0
_log = logging.getLogger(__name__)


class Erasure:
    """Purges take turns with changes of the catalog, and with snapshots."""

    def __init__(self, coordinator: Coordinator, directory: DataDirectory | None) -> None:
        self._coordinator, self._directory = coordinator, directory
        self._purges = directory.read_purges() if directory else Purges()

    def handlers(self) -> dict[str, Handler]:
        return {"Purge": self._purge}

    async def resume(self) -> None:
        """Try once to finish what was interrupted. Call it before the server is ready."""
        if self._purges.unfinished:
            try:
                await self._coordinator.exclusively(self._finish)
            except Error as error:
                _log.warning("an interrupted purge cannot be finished yet: %s", error)

    async def keep_resuming(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_PERIOD_S)
            await self.resume()

    async def _purge(self, request: pb.PurgeRequest, payload: memoryview) -> pb.PurgeResponse:
        ref, keys = decode_ref(request.table), decode_purged_keys(request, payload)

        async def purge() -> None:
            wanted = await self._define(ref, keys)
            await self._record(Purges((*self._purges.unfinished, wanted)))
            await self._finish()

        await self._coordinator.exclusively(purge)
        return pb.PurgeResponse()

    async def _define(self, ref: TableRef, keys: Keys) -> Purge:
        """A table that has been dropped can still be purged from its snapshots."""
        saved = await asyncio.to_thread(self._directory.saved_catalogs) if self._directory else []
        try:
            table = self._coordinator.resolve(ref)
        except NotFound:
            if ref.id or not any(ref.name in catalog.by_name for catalog in saved):
                raise
            return Purge(ref.name, (), keys)
        return Purge(table.name, (table.id,), keys).widened([self._coordinator.catalog, *saved])

    async def _finish(self) -> None:
        purges, faults = self._purges, []
        if not purges.unfinished:
            return
        if self._directory:
            faults = await asyncio.to_thread(self._directory.erase_from_snapshots, purges)
        doomed = purges.keys_by_table(self._coordinator.catalog)
        keys = [purge.keys for purge in purges.unfinished]
        await self._coordinator.shards.each(lambda control: control.purge(doomed, keys))
        await self._record(Purges())
        for purge in purges.unfinished:
            _log.info("purged %d key(s) of table %r", len(purge.keys), purge.name)
        if faults:
            raise DataLoss(
                f"the rows are purged, but {len(faults)} snapshot folder(s) may still hold them; "
                f"remove or mend those, and purge again: {'; '.join(faults[:3])}"
            )

    async def _record(self, purges: Purges) -> None:
        if self._directory:
            await asyncio.to_thread(self._directory.write_purges, purges)
        self._purges = purges
