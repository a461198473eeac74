"""Order: one caller sets rows to ever higher numbers, so no row may ever go back.

It sets some rows a few times over and then moves on, so that a push which lands late stays to see.
"""

import asyncio
import itertools
from contextlib import suppress
from functools import partial

import numpy as np

from embedserve import AsyncTable
from embedserve.core.errors import OutcomeUnknown
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.machine.sockets import LONGEST_DELAY_S
from loadtests.simulation.workloads.calling import (
    PASSING,
    attempt,
    check_outcome_may_be_unknown,
    connect,
    insist,
    timeout_s,
)
from loadtests.simulation.world import World

_KEYS, _DIM = range(128), 4


async def run(world: World) -> None:
    async with connect(world) as client:
        table = await insist(world, partial(client.create_table, "latest", _DIM, exist_ok=True))
        caller, keys = _Caller(world, table), itertools.cycle(_KEYS)
        while world.is_stormy:
            some = list(itertools.islice(keys, world.rng.randint(1, 4)))
            while not await caller.overwrite(some) or world.chance(0.5):
                pass
            await world.pause(0.15)
            if world.chance(0.3):
                with suppress(*PASSING):
                    await caller.read()
        await asyncio.sleep(LONGEST_DELAY_S)
        await insist(world, caller.read)


class _Caller:
    def __init__(self, world: World, table: AsyncTable) -> None:
        self._world, self._table = world, table
        self._number = 0
        self._acknowledged: list[tuple[float, list[int], int]] = []  # when, which keys, what
        self._lost_s = -1.0  # when acknowledged pushes were last lost
        world.on_power_cut.append(self._lose_power)

    async def overwrite(self, keys: list[int]) -> bool:
        """Whether it was acknowledged."""
        world, began_s = self._world, self._world.now_s
        call = self._set_pipelined(keys) if world.chance(0.15) else self._set(keys)
        try:
            await attempt(world, call)
        except (*PASSING, OutcomeUnknown) as error:
            world.note(f"set {self._number} of keys {keys} ends in {error!r}")
            if isinstance(error, OutcomeUnknown):
                check_outcome_may_be_unknown(world, error, began_s)
            await world.pause(0.05)
            return False
        world.note(f"set {self._number} of keys {keys} is acknowledged")
        world.checks["pushes acknowledged"] += 1
        if began_s > self._lost_s:
            self._acknowledged.append((world.now_s, keys, self._number))
        return True

    async def read(self) -> None:
        rows = await self._table.get(list(_KEYS), timeout_s=timeout_s(self._world))
        self._world.checks["rows read"] += len(rows)
        least = {key: number for _, keys, number in self._acknowledged for key in keys}
        for key, row in zip(_KEYS, rows.tolist(), strict=True):
            if len(set(row)) > 1 or not least.get(key, 0) <= row[0] <= self._number:
                raise Violation(f"key {key} went back to {row} from {least.get(key)}")

    async def _set(self, keys: list[int]) -> None:
        await self._table.set(keys, self._next_rows(keys), timeout_s=timeout_s(self._world))

    async def _set_pipelined(self, keys: list[int]) -> None:
        async with self._table.writer() as writer:
            for _ in range(4):
                await writer.set(keys, self._next_rows(keys))

    def _next_rows(self, keys: list[int]) -> object:
        self._number += 1
        return np.full((len(keys), _DIM), self._number, np.float32)

    def _lose_power(self, lost_from_s: float) -> None:
        self._acknowledged = [each for each in self._acknowledged if each[0] < lost_from_s]
        if lost_from_s < self._world.now_s:
            self._lost_s = self._world.now_s
