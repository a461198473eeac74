"""SnapshotService."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

from embedserve.core.catalog import Catalog
from embedserve.core.definition import TableRef
from embedserve.core.errors import Error, FailedPrecondition, NotFound
from embedserve.core.reports import Snapshot
from embedserve.core.scalars import as_name
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.server.gateway.coordinator import Coordinator, Proposal
from embedserve.server.rpc.method import Handler
from embedserve.v1 import snapshots_pb2 as pb

_TIDY_PERIOD_S = 5.0
_log = logging.getLogger(__name__)


class SnapshotService:
    """Taking, restoring and dropping snapshots take turns with changes of the catalog."""

    def __init__(self, coordinator: Coordinator, directory: DataDirectory | None) -> None:
        self._coordinator, self._maybe_directory = coordinator, directory

    def handlers(self) -> dict[str, Handler]:
        return {
            "CreateSnapshot": self._create,
            "ListSnapshots": self._list,
            "RestoreSnapshot": self._restore,
            "DropSnapshot": self._drop,
        }

    async def keep_tidying(self) -> None:
        """Remove the folders that a failing disk has left of snapshots."""
        while directory := self._maybe_directory:
            await asyncio.sleep(_TIDY_PERIOD_S)
            if directory.may_have_leftovers:
                with suppress(Error):
                    tidy = partial(asyncio.to_thread, directory.remove_leftovers)
                    await self._coordinator.exclusively(tidy)

    @property
    def _directory(self) -> DataDirectory:
        if self._maybe_directory is None:
            raise FailedPrecondition(
                "an in-memory server has no snapshots; give it a --data-dir, or open() a folder"
            )
        return self._maybe_directory

    async def _create(
        self, request: pb.CreateSnapshotRequest, _: memoryview
    ) -> pb.CreateSnapshotResponse:
        directory, name = self._directory, as_name(request.name, "a snapshot's name")
        names = [as_name(table, "a table's name") for table in request.tables]

        async def save() -> Snapshot:
            catalog, shards = self._coordinator.catalog, self._coordinator.shards
            chosen = [catalog.resolve(TableRef(table)) for table in dict.fromkeys(names)]
            catalog = replace(catalog, tables=tuple(chosen or catalog.visible))
            ids = frozenset(table.id for table in catalog.tables)
            folder = await asyncio.to_thread(directory.begin_snapshot, name)
            try:
                await shards.each(
                    lambda control: control.save_snapshot(folder, catalog.version, ids)
                )
                return await asyncio.to_thread(directory.finish_snapshot, folder, name, catalog)
            except Exception:
                await asyncio.to_thread(directory.abandon_snapshot, folder)
                raise

        snapshot = await self._coordinator.exclusively(save)
        _log.info("saved snapshot %r in %s", name, snapshot.path)
        return pb.CreateSnapshotResponse(snapshot=vars(snapshot))

    async def _list(
        self, _request: pb.ListSnapshotsRequest, _: memoryview
    ) -> pb.ListSnapshotsResponse:
        snapshots = await asyncio.to_thread(self._directory.snapshots)
        return pb.ListSnapshotsResponse(snapshots=map(vars, snapshots))

    async def _restore(
        self, request: pb.RestoreSnapshotRequest, _: memoryview
    ) -> pb.RestoreSnapshotResponse:
        directory = self._directory

        async def propose(catalog: Catalog) -> Proposal:
            folder, saved, matrices = await asyncio.to_thread(directory.find_snapshot, request.name)
            names = list(dict.fromkeys(request.tables or saved.by_name))
            if unknown := [name for name in names if name not in saved.by_name]:
                raise NotFound(f"snapshot {request.name!r} has no table {unknown[0]!r}")
            tables = [saved.by_name[name] for name in names]
            restored = catalog.restore(tables)
            renumbered = {
                (restored.by_name[table.name].id, p.name): matrices[table.id, p.name]
                for table in tables
                for p in table.projections
            }
            return Proposal(restored, renumbered, folder)

        await self._coordinator.change(propose)
        _log.info("restored %s from snapshot %r", list(request.tables) or "all", request.name)
        return pb.RestoreSnapshotResponse()

    async def _drop(
        self, request: pb.DropSnapshotRequest, _: memoryview
    ) -> pb.DropSnapshotResponse:
        drop = self._directory.drop_snapshot
        await self._coordinator.exclusively(lambda: asyncio.to_thread(drop, request.name))
        return pb.DropSnapshotResponse()
