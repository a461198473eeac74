"""One request and its answer between two processes, as grpcio and Ray carry them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from loadtests.simulation.machine.loop import Loop
from loadtests.simulation.machine.sockets import Fate, Network

T = TypeVar("T")

_KEEPALIVE_S = 20.0


class Call(Generic[T]):
    """Runs `serve` in the callee's process. `answer` is its result, or None if that was lost.

    It is spared the fates in `but`.
    """

    def __init__(
        self,
        network: Network,
        callee: Loop,
        serve: Callable[[], Awaitable[T]],
        but: tuple[Fate, ...] = (),
    ) -> None:
        self.answer: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()
        self._network, self._scheduler = network, network.scheduler
        self._caller, self._callee = self._scheduler.current, callee
        self._serve, self._but = serve, but
        self._serving: asyncio.Task[None] | None = None
        self._outlives = False
        callee.process.on_death[self._lose] = None
        fate = network.next_fate(callee.process, but)
        if fate in ("cut", "outlive") or not callee.process.is_alive:
            self._lose()
        if fate == "drop":
            self._lose(_KEEPALIVE_S)
        elif fate == "outlive":
            self._outlives = True
            self._scheduler.after(network.delay_s(), self._begin, callee.process)
        elif fate != "cut":
            self._scheduler.after(self._travel_s(fate), self._begin, callee.process)

    def cancel(self) -> None:
        """Tell the callee that the caller has gone."""
        if self._serving and not self._serving.done():
            self._scheduler.after(self._travel_s(), self._serving.cancel, self._callee.process)

    def _begin(self) -> None:
        if self._outlives or not self.answer.cancelled():
            self._serving = self._callee.start(self._respond())

    async def _respond(self) -> None:
        try:
            result = await self._serve()
        finally:
            self._callee.process.on_death.pop(self._lose, None)
        fate = self._network.next_fate(self._caller, (*self._but, "outlive"))
        if fate in ("cut", "drop"):
            self._lose(_KEEPALIVE_S if fate == "drop" else 0)
        else:
            self._scheduler.after(self._travel_s(fate), lambda: self._end(result), self._caller)

    def _lose(self, delay_s: float = 0) -> None:
        self._callee.process.on_death.pop(self._lose, None)
        self._scheduler.after(delay_s + self._travel_s(), lambda: self._end(None), self._caller)

    def _end(self, result: T | None) -> None:
        if not self.answer.done():
            self.answer.set_result(result)

    def _travel_s(self, fate: Fate | None = None) -> float:
        delay_s = self._network.delay_s() if fate == "delay" else 0
        return delay_s + self._network.latency_s(self._caller, self._callee.process)
