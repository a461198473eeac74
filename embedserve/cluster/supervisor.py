"""Brings shards into service: at the start, and each time that one has died or frozen."""

import asyncio
import logging
from collections.abc import Sequence

from embedserve.cluster.remote_shard import RemoteShard
from embedserve.core.errors import Error, Unavailable
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.registry import ShardEntry

_AFTER_DEATH_S = 0.1
_AFTER_REFUSAL_S = 2.0
_log = logging.getLogger(__name__)


async def start_shards(shards: Sequence[RemoteShard], coordinator: Coordinator) -> None:
    """Raises the first reason why a shard cannot start."""
    await asyncio.gather(*(shard.start() for shard in shards))
    for entry in coordinator.shards:
        await coordinator.admit(entry)


async def supervise(shard: RemoteShard, entry: ShardEntry, coordinator: Coordinator) -> None:
    """Pass on a running shard's log, and bring it back whenever it dies. Never returns."""
    while True:
        shard.keep_a_spare()  # only now, since warming one up would slow the shard's own start
        try:
            event = await shard.next_event()
            _log.log(event.level, "shard %d: %s", entry.id, event.text)
        except Error as error:
            await _bring_back(shard, entry, coordinator, error)


async def _bring_back(
    shard: RemoteShard, entry: ShardEntry, coordinator: Coordinator, error: Error
) -> None:
    while True:
        if entry.problem != str(error):
            _log.warning("shard %d is down: %s", entry.id, error)
        coordinator.shards.mark_down(entry, str(error))
        await asyncio.sleep(_AFTER_DEATH_S if isinstance(error, Unavailable) else _AFTER_REFUSAL_S)
        try:
            await shard.start()
            await coordinator.admit(entry)
        except Error as again:
            error = again
        else:
            _log.info("shard %d is back", entry.id)
            return
