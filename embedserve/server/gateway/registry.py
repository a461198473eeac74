"""The gateway's view of the shards: which are up, where, and how to call them all."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from embedserve.core.errors import Error, Unavailable
from embedserve.core.reports import ShardAddress, ShardStatus
from embedserve.routing.route import Route, reroute
from embedserve.server.shard.control import ShardControl
from embedserve.wire.runtime.interface import Runtime

T = TypeVar("T")

_REPORT_TIMEOUT_S = 2.0


@dataclass
class ShardEntry:
    """A shard's place, which outlasts any one run of it."""

    id: int
    control: ShardControl
    address: ShardAddress = field(default_factory=lambda: ShardAddress("", 0, "", up=False))
    last_status: ShardStatus | None = None
    catalog_version: int = 0
    problem: str = "starting"
    # Held while its catalog is read or changed.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def up(self) -> bool:
        return self.address.up

    def check_up(self) -> None:
        if not self.up:
            raise Unavailable(f"shard {self.id} is down: {self.problem}")


class ShardRegistry:
    def __init__(self, controls: list[ShardControl], runtime: Runtime, local_host: str) -> None:
        self._seats = [ShardEntry(index, control) for index, control in enumerate(controls)]
        self._runtime, self._local_host = runtime, local_host
        self._route: Route = ()

    def __iter__(self) -> Iterator[ShardEntry]:
        return iter(self._seats)

    def __getitem__(self, shard: int) -> ShardEntry:
        return self._seats[shard]

    @property
    def all_up(self) -> bool:
        return all(seat.up for seat in self._seats)

    @property
    def route(self) -> Route:
        if not self._route:
            raise Unavailable("the server is starting")
        return self._route

    async def mark_up(self, seat: ShardEntry) -> None:
        seat.last_status = await seat.control.status()
        seat.address, seat.problem = await seat.control.address(), ""
        if all(other.address.instance for other in self._seats):
            addresses = [other.address for other in self._seats]
            self._route, unused = reroute(self._runtime, self._route, addresses, self._local_host)
            for endpoint in unused:
                await endpoint.channel.close()

    def mark_down(self, seat: ShardEntry, problem: str) -> None:
        seat.address, seat.problem = replace(seat.address, up=False), problem

    def check_all_up(self) -> None:
        for seat in self._seats:
            seat.check_up()

    async def each(self, call: Callable[[ShardControl], Awaitable[T]]) -> list[T]:
        """Every shard's answer, or the first failure, but only once none is still at work."""
        self.check_all_up()
        calls = [asyncio.ensure_future(call(seat.control)) for seat in self._seats]
        await asyncio.gather(*calls, return_exceptions=True)
        return [finished.result() for finished in calls]

    async def those_answering(self, call: Callable[[ShardControl], Awaitable[T]]) -> list[T | None]:
        """Every shard's answer, or None if it gives none at once."""

        async def ask(seat: ShardEntry) -> T | None:
            try:
                return await asyncio.wait_for(call(seat.control), _REPORT_TIMEOUT_S)
            except (Error, TimeoutError):
                return None

        return await asyncio.gather(*(ask(s) if s.up else asyncio.sleep(0) for s in self._seats))

    async def statuses(self) -> list[ShardStatus]:
        answers = await self.those_answering(lambda shard: shard.status())
        return [answer or _silent(seat) for seat, answer in zip(self, answers, strict=True)]

    async def close(self) -> None:
        for endpoint in self._route:
            await endpoint.channel.close()


def _silent(seat: ShardEntry) -> ShardStatus:
    last = seat.last_status or ShardStatus(seat.id, up=False)
    problem = seat.problem or "it does not answer"
    return ShardStatus(seat.id, False, last.pid, last.node, last.device, problem=problem)
