"""What a follower's data directory holds beside its shards, and how that becomes a primary's."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from embedserve.core.catalog import Catalog
from embedserve.core.errors import FailedPrecondition
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.engine.storage.layout import Following
from embedserve.replication.mirror import stage_ids
from embedserve.server.gateway.coordinator import Coordinator, Proposal

_log = logging.getLogger(__name__)


class FollowerRecord:
    """Without a `directory` it stays empty. Hold `lock` from choosing what to `save` to its end."""

    def __init__(self, directory: DataDirectory | None, primary: str) -> None:
        self._directory, self.is_stored = directory, directory is not None
        self._found = directory.read_following() if directory else None
        self._saved = replace(self._found, primary=primary) if self._found else Following(primary)
        self.lock = asyncio.Lock()

    @property
    def cursors(self) -> dict[str, str]:
        return dict(self._saved.cursors)

    @property
    def purge_id(self) -> int:
        """The primary's, as of the last purge that this directory has been cleaned of."""
        return self._saved.purge_id

    async def claim(self, catalog: Catalog) -> None:
        """Mark the directory as a follower's, unless following would destroy its tables."""
        if self._directory and not self._found:
            snapshots = await asyncio.to_thread(self._directory.snapshots)
            if catalog.tables or snapshots:
                raise FailedPrecondition(
                    f"{self._directory.root} holds a primary's data, which following would "
                    "replace; give the follower an empty --data-dir"
                )
            await self.save()

    async def forget(self, names: Sequence[str]) -> None:
        """Before those tables are reset, since their cursors then say nothing of their rows."""
        if names and self.is_stored:
            async with self.lock:
                if self.cursors.keys() & names:
                    await self.save(
                        cursors={n: c for n, c in self.cursors.items() if n not in names}
                    )

    async def save(self, cursors: dict[str, str] | None = None, **fields: Any) -> None:
        assert self._directory
        pairs = self._saved.cursors if cursors is None else tuple(cursors.items())
        saved = replace(self._saved, cursors=pairs, **fields)
        try:
            await asyncio.to_thread(self._directory.write_following, saved)
        except BaseException:
            # Either may be on disk now. Cursors that none can continue from make `forget` write.
            names = dict(self._saved.cursors) | dict(pairs)
            self._saved = replace(self._saved, cursors=tuple((name, "") for name in names))
            raise
        self._saved = saved


def promote(directory: DataDirectory) -> None:
    """If it is a follower's, make it a primary's. Call it before its shards open."""
    if following := directory.read_following():
        directory.write_following(None)
        _log.warning(
            "%s followed %s, and is now a primary's, with the rows that it had copied; optimizer "
            "state and retry state start anew",
            directory.root,
            following.primary,
        )


async def drop_stages(coordinator: Coordinator) -> None:
    """Those that a promoted follower had not finished."""

    async def propose(catalog: Catalog) -> Proposal:
        return Proposal(catalog.with_tables([], stage_ids(catalog)))

    if stage_ids(coordinator.catalog):
        await coordinator.change(propose)
