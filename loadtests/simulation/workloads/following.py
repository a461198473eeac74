"""Readers of a follower, which also copies the tables of all other workloads."""

import asyncio
from contextlib import suppress
from functools import partial

import numpy as np

from embedserve import AsyncClient, AsyncTable
from embedserve.core.errors import NotFound, OutcomeUnknown
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.server import FOLLOWER_ROOT
from loadtests.simulation.workloads.calling import PASSING, attempt, connect, insist, timeout_s
from loadtests.simulation.workloads.rising import DIM, KEYS, Rising
from loadtests.simulation.world import FOLLOWER, World

_NAME = "followed"
_MAX_STALENESS_S = 0.4
_CATCHES_UP_WITHIN_S = 90
_SECRET = np.array([[3.14159, 2.71828] * (DIM // 2)], np.float32)


async def run(world: World) -> None:
    rising = Rising(world)
    async with connect(world) as client:
        table = await insist(world, partial(client.create_table, _NAME, DIM, exist_ok=True))
        readers = [
            world.run_on(f"ranker-{number}", _read(world, rising, most_s))
            for number, most_s in enumerate((None, _MAX_STALENESS_S))
        ]
        await asyncio.gather(rising.write(table), _purge(world, client, table), *readers)
    for _ in range(_CATCHES_UP_WITHIN_S):
        files = world.volume.files(FOLLOWER_ROOT)
        if not (holders := [path for path, data in files.items() if _SECRET.tobytes() in data]):
            return
        await asyncio.sleep(1)
    raise Violation(f"a purged row is still in {holders}")


async def check_equal(world: World) -> None:
    """The follower comes to have the primary's tables and rows."""

    async def described(client: AsyncClient) -> list[object]:
        tables = [await client.table(table.name) for table in await client.list_tables()]
        return [(t.definition.ref, t.definition.projections, await t.digest()) for t in tables]

    async with connect(world) as primary, connect(world, FOLLOWER) as follower:
        found: object = "no answer"
        for _ in range(_CATCHES_UP_WITHIN_S):
            with suppress(*PASSING, NotFound):
                found = original, copy = await described(primary), await described(follower)
                if original == copy:
                    world.checks["tables equal on the follower"] += len(copy)
                    return
            await asyncio.sleep(1)
    raise Violation(f"the follower never equals its primary: {found}")


async def _read(world: World, rising: Rising, max_staleness_s: float | None) -> None:
    earlier = None
    follower = connect(world, FOLLOWER, max_staleness_s=max_staleness_s)
    async with follower as client, connect(world) as primary:
        while world.is_stormy:
            await world.pause(0.2)
            as_of_s = -1 if max_staleness_s is None else world.now_s - max_staleness_s
            try:
                read = client.get_many({_NAME: KEYS}, timeout_s=timeout_s(world))
                rows = (await attempt(world, read))[_NAME]
            except PASSING:
                continue
            except NotFound:
                if earlier is None:
                    continue
                raise
            rising.check("the follower", rows, as_of_s, earlier)
            world.checks["reads of the follower"] += 1
            earlier = rows
            if max_staleness_s and world.chance(0.5):
                with suppress(*PASSING):
                    later = (await primary.get_many({_NAME: KEYS}, timeout_s=0.5))[_NAME]
                    rising.check_not_ahead("the follower", rows, as_of_s, later)


async def _purge(world: World, client: AsyncClient, table: AsyncTable) -> None:
    with suppress(*PASSING, OutcomeUnknown):
        await table.set([-1], _SECRET)
    await world.pause(5)
    with suppress(OutcomeUnknown):  # it is a fence too, so that the row cannot land later
        await insist(world, partial(table.delete, [-1]))
    await insist(world, partial(client.purge, table, [-1]))
