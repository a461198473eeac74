"""A consumer keeps a copy of a table from its changes, and often stops halfway."""

import asyncio
from contextlib import aclosing, suppress
from functools import partial

import numpy as np

from embedserve import AsyncTable
from embedserve.core.dtypes import Array
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.machine.sockets import LONGEST_DELAY_S
from loadtests.simulation.workloads.calling import PASSING, attempt, connect, insist, timeout_s
from loadtests.simulation.workloads.rising import DIM, KEYS, Rising
from loadtests.simulation.world import World


async def run(world: World) -> None:
    async with connect(world) as client:
        table = await insist(world, partial(client.create_table, "fed", DIM, exist_ok=True))
        rising, consumer = Rising(world), _Consumer(world, table)

        async def consume() -> None:
            while world.is_stormy:
                await world.pause(0.1)
                # It often stays away while the server comes back, and takes new writes.
                if world.power_cut_s > world.now_s - 0.3 or world.chance(0.05):
                    await asyncio.sleep(world.rng.uniform(0, 3))
                began_s = world.now_s
                with suppress(*PASSING):
                    await attempt(world, consumer.catch_up())
                    rows = consumer.rows_of_keys()
                    rising.check("the consumer", rows, began_s)
                    rising.check_not_ahead("the consumer", rows, began_s, await table.get(KEYS))

        await asyncio.gather(rising.write(table), consume())
        await asyncio.sleep(LONGEST_DELAY_S)
        await insist(world, consumer.catch_up)
        if consumer.rows != (rows := await insist(world, partial(_scanned, table))):
            raise Violation(f"the consumer ends with {consumer.rows}, but the table is {rows}")
        world.checks["rows read"] += len(rows)


class _Consumer:
    def __init__(self, world: World, table: AsyncTable) -> None:
        self._world, self._table = world, table
        self.rows: dict[int, list[float]] = {}
        self._cursor: str | None = None
        self._asked_s = -1.0  # before the request that gave the cursor

    async def catch_up(self) -> None:
        world, asked_s = self._world, self._world.now_s
        changes = self._table.changes(self._cursor, timeout_s=timeout_s(world))
        async with aclosing(changes):
            async for change in changes:
                if change.reset:
                    if max(world.power_cut_s, world.repartitioned_s) < self._asked_s:
                        raise Violation(
                            f"a cursor from {self._asked_s:.3f} s has no reason to reset"
                        )
                    self.rows.clear()
                for key in change.deleted.tolist():
                    self.rows.pop(key, None)
                self.rows.update(zip(change.keys.tolist(), change.rows.tolist(), strict=True))
                self._cursor, self._asked_s, asked_s = change.cursor, asked_s, world.now_s
                world.checks["pages of changes"] += 1

    def rows_of_keys(self) -> Array:
        return np.array([self.rows.get(key, [0] * DIM) for key in KEYS.tolist()])


async def _scanned(table: AsyncTable) -> dict[int, list[float]]:
    return {
        key: row
        async for keys, rows in table.scan()
        for key, row in zip(keys.tolist(), rows.tolist(), strict=True)
    }
