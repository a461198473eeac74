"""Brings shards into service: at the start, and each time Ray has restarted one."""

import asyncio
import logging
from collections.abc import Sequence

from embedserve.cluster.actor import RemoteShard
from embedserve.core.errors import Error, Unavailable
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.registry import ShardEntry

_AFTER_DEATH_S = 0.1
_AFTER_REFUSAL_S = 2.0
_log = logging.getLogger(__name__)


async def start_shards(shards: Sequence[RemoteShard], coordinator: Coordinator) -> None:
    """Raises the first reason why a shard cannot start."""
    await asyncio.gather(*(shard.start() for shard in shards))
    for seat in coordinator.seats:
        await coordinator.admit(seat)


async def supervise(shard: RemoteShard, seat: ShardEntry, coordinator: Coordinator) -> None:
    """Pass on a running shard's log, and bring it back whenever it dies. Never returns."""
    while True:
        try:
            event = await shard.next_event()
            _log.log(event.level, "shard %d: %s", seat.id, event.text)
        except Error as error:
            await _bring_back(shard, seat, coordinator, error)


async def _bring_back(
    shard: RemoteShard, seat: ShardEntry, coordinator: Coordinator, error: Error
) -> None:
    while True:
        if seat.problem != str(error):
            _log.warning("shard %d is down: %s", seat.id, error)
        coordinator.seats.mark_down(seat, str(error))
        await asyncio.sleep(_AFTER_DEATH_S if isinstance(error, Unavailable) else _AFTER_REFUSAL_S)
        try:
            await shard.start()
            await coordinator.admit(seat)
        except Error as again:
            error = again
        else:
            _log.info("shard %d is back", seat.id)
            return
