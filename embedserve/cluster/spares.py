"""Processes that have loaded torch and the kernels, and wait for a shard to die."""

import asyncio
import logging
from contextlib import suppress

from embedserve.cluster.devices import DeviceChoice
from embedserve.cluster.process import Process
from embedserve.core.errors import Error

# The pause before a lost spare is replaced. The cause, such as low memory, may still hold.
_AFTER_LOSS_S = 30.0
_log = logging.getLogger(__name__)


class Spares:
    """One for each node, so that a shard which takes one stays where its memory is counted."""

    def __init__(self, device: DeviceChoice, *, wanted: bool) -> None:
        self._device, self._wanted = device, wanted
        self._processes: dict[str, Process] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}

    def keep_one_on(self, node: str) -> None:
        if self._wanted and node not in self._keepers:
            self._keepers[node] = asyncio.create_task(self._keep(node))

    def take(self, node: str) -> Process | None:
        """It may still be warming up. Its node gets no other until `keep_one_on`."""
        if keeper := self._keepers.pop(node, None):
            keeper.cancel()
        spare = self._processes.pop(node, None)
        if spare and not spare.node:  # the node may never have room for it
            spare.end("was too late")
            return None
        return spare

    async def _keep(self, node: str) -> None:
        while True:
            spare = self._processes[node] = Process(self._device, node)
            with suppress(Error):
                await spare.ask("warm_up")
                _log.info("a spare process is ready")
            how = await asyncio.shield(spare.ending)
            _log.info("%s %s", spare.name, how)  # as it does when its node is drained
            del self._processes[node]
            await asyncio.sleep(_AFTER_LOSS_S)
