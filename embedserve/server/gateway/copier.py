"""Sends what a follower has had from its primary to its own shards."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embedserve.core.errors import Unavailable
from embedserve.core.feed import Change
from embedserve.core.hashing import shard_of
from embedserve.replication.progress import Copy
from embedserve.server.gateway.registry import ShardRegistry
from embedserve.server.gateway.routes import Routes
from embedserve.v1 import changes_pb2 as pb
from embedserve.wire.addresses import PATHS
from embedserve.wire.messages.changes import place_rows
from embedserve.wire.messages.payload import PayloadLayout
from embedserve.wire.runtime.interface import Channel

_TIMEOUT_S = 600.0  # the end of a reset goes through a whole table


class Copier:
    """It writes to the runs of the shards that `connect` found, and fails once one has ended."""

    def __init__(self, shards: ShardRegistry, routes: Routes, key: str) -> None:
        self._shards, self._routes, self._key = shards, routes, key
        self._channels: list[Channel] = []
        # By shard: its clock is at least this far ahead of this process's.
        self._offsets_s: dict[int, float] = {}
        self._sequence = 0

    @property
    def has_lost_a_shard(self) -> bool:
        return bool(self._channels) and self._channels != self._present_channels()

    def connect(self) -> None:
        self._shards.check_all_up()
        if self._channels != (channels := self._present_channels()):
            self._channels, self._offsets_s = channels, {}

    async def write(self, copies: Sequence[Copy], current_at: float | None) -> None:
        """With these, the follower has all that the primary had at `current_at`, on this clock."""
        if len(self._offsets_s) < len(self._channels):
            await self._write([], None)  # to read their clocks
        await self._write(copies, current_at)

    async def sync(self) -> None:
        """Returns once all that was written is safe on disk."""
        channels = self._channels
        await self._shards.each(lambda control: control.flush())
        self._shards.check_all_up()
        if channels != self._present_channels():
            raise Unavailable("a shard has restarted, and may have lost rows")

    async def _write(self, copies: Sequence[Copy], current_at: float | None) -> None:
        self._sequence += 1
        shard_count = len(self._channels)
        shares = [_split(copy.change, shard_count) for copy in copies]

        async def send(shard: int) -> None:
            request = pb.CopyRequest(key=self._key, sequence=self._sequence)
            if current_at is not None:
                request.current_at_s = current_at + self._offsets_s[shard]
            layout, arrays = PayloadLayout(), []
            for copy, changes in zip(copies, shares, strict=True):
                fields = request.tables.add(table_id=copy.target.id, ends_reset=copy.ends_reset)
                if changes:
                    fields.begins_reset = changes[shard].reset
                    arrays += place_rows(changes[shard], fields, layout)
            data = b"".join(layout.finish(request).pack(arrays))
            reply = await self._channels[shard].call(PATHS["Copy"], data, _TIMEOUT_S)
            self._offsets_s[shard] = pb.CopyResponse.FromString(reply).now_s - time.monotonic()

        sends = [asyncio.ensure_future(send(shard)) for shard in range(shard_count)]
        await asyncio.gather(*sends, return_exceptions=True)  # so that none is still on its way
        for ended in sends:
            ended.result()

    def _present_channels(self) -> list[Channel]:
        return [self._routes.channel(shard.id) for shard in self._shards]


def _split(change: Change | None, shard_count: int) -> list[Change]:
    """By shard."""
    if change is None or shard_count == 1:
        return [change] if change else []
    owners, deleters = shard_of(change.keys, shard_count), shard_of(change.deleted, shard_count)
    shares = []
    for shard in range(shard_count):
        own = np.flatnonzero(owners == shard)
        keys, rows = change.keys.take(own), change.rows.take(own, axis=0)
        deleted = change.deleted[deleters == shard]
        shares.append(replace(change, keys=keys, rows=rows, deleted=deleted))
    return shares
