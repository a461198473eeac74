"""The gateway's view of the shards: which are up, where, and how to call them all."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from embedserve.core.errors import Error, Unavailable
from embedserve.core.reports import ShardAddress, ShardStatus
from embedserve.server.shard.control import ShardControl

T = TypeVar("T")

_REPORT_TIMEOUT_S = 2.0


@dataclass
class ShardEntry:
    """What is known of one shard, through all runs of it."""

    id: int
    control: ShardControl
    address: ShardAddress = field(default_factory=lambda: ShardAddress("", 0, "", up=False))
    last_status: ShardStatus | None = None
    catalog_version: int = 0
    may_have_prepared: bool = False  # a change that is neither installed nor aborted there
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
    """`connect` is awaited with a shard's id and address before that shard counts as up."""

    def __init__(
        self,
        controls: list[ShardControl],
        connect: Callable[[int, ShardAddress], Awaitable[None]] | None = None,
    ) -> None:
        self._shards = [ShardEntry(index, control) for index, control in enumerate(controls)]
        self._connect = connect

    def __len__(self) -> int:
        return len(self._shards)

    def __iter__(self) -> Iterator[ShardEntry]:
        return iter(self._shards)

    def __getitem__(self, shard: int) -> ShardEntry:
        return self._shards[shard]

    @property
    def all_up(self) -> bool:
        return all(shard.up for shard in self._shards)

    async def mark_up(self, shard: ShardEntry) -> None:
        shard.last_status, address = await shard.control.status(), await shard.control.address()
        if self._connect:
            await self._connect(shard.id, address)
        shard.address, shard.problem = address, ""

    def mark_down(self, shard: ShardEntry, problem: str) -> None:
        shard.address, shard.problem = replace(shard.address, up=False), problem

    def check_all_up(self) -> None:
        for shard in self._shards:
            shard.check_up()

    async def each(self, call: Callable[[ShardControl], Awaitable[T]]) -> list[T]:
        """Every shard's answer, or the first failure, but only once none is still at work."""
        self.check_all_up()
        calls = [asyncio.ensure_future(call(shard.control)) for shard in self._shards]
        await asyncio.gather(*calls, return_exceptions=True)
        return [finished.result() for finished in calls]

    async def those_answering(self, call: Callable[[ShardControl], Awaitable[T]]) -> list[T | None]:
        """Every shard's answer, or None if it gives none at once."""

        async def ask(shard: ShardEntry) -> T | None:
            try:
                return await asyncio.wait_for(call(shard.control), _REPORT_TIMEOUT_S)
            except (Error, TimeoutError):
                return None

        return await asyncio.gather(*(ask(s) if s.up else asyncio.sleep(0) for s in self._shards))

    async def statuses(self) -> list[ShardStatus]:
        answers = await self.those_answering(lambda control: control.status())
        return [answer or _silent(shard) for shard, answer in zip(self, answers, strict=True)]


def _silent(shard: ShardEntry) -> ShardStatus:
    last = shard.last_status or ShardStatus(shard.id, up=False)
    problem = shard.problem or "it does not answer"
    return ShardStatus(shard.id, False, last.pid, last.node, last.device, problem=problem)
