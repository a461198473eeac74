"""The proxy through which the gateway controls a shard, in whichever process it now runs."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from embedserve.cluster.actor import Event
from embedserve.cluster.devices import DeviceChoice
from embedserve.cluster.process import LONG_SILENCE_S, Process
from embedserve.cluster.spares import Spares
from embedserve.server.shard.control import ShardSettings


class RemoteShard:
    """Has the methods of `ShardControl`. Each raises `Unavailable` if the shard dies or freezes."""

    def __init__(
        self, settings: ShardSettings, device: DeviceChoice, spares: Spares, frozen_after_s: float
    ) -> None:
        self._settings, self._device, self._spares = settings, device, spares
        self._frozen_after_s = frozen_after_s
        self._adopt(Process(device))

    async def start(self) -> None:
        """Recover and listen, in another process if the last has ended."""
        if self._process.ending.done():
            self._adopt(self._spares.take(self._process.node or "") or Process(self._device))
        await self._process.ask("start", self._settings)
        self._process.silence_limit_s = self._frozen_after_s

    def keep_a_spare(self) -> None:
        if self._process.node:
            self._spares.keep_one_on(self._process.node)

    async def next_event(self) -> Event:
        event: Event = await self._process.ask("next_event")
        return event

    async def stop(self) -> None:
        self._allow_long_silence()
        await self._call("stop")

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, method)

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return await self._process.ask("call", method, *args, **kwargs)

    def _adopt(self, process: Process) -> None:
        self._process = process
        process.name = f"the process of shard {self._settings.engine.shard}"
        self._allow_long_silence()

    def _allow_long_silence(self) -> None:
        self._process.silence_limit_s = max(self._frozen_after_s, LONG_SILENCE_S)
