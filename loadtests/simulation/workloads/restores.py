"""Snapshots and restores of a table that others go on adding to."""

import asyncio
from contextlib import suppress
from functools import partial

from embedserve import AsyncClient
from loadtests.simulation.ledger import DIM, Bounds, Ledger
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.workloads import counting
from loadtests.simulation.workloads.calling import PASSING, attempt, connect, insist, settle
from loadtests.simulation.world import World

_NAME = "restored"


async def run(world: World) -> None:
    ledger = Ledger(world, _NAME)
    async with connect(world) as client:
        await insist(world, partial(client.create_table, _NAME, DIM, exist_ok=True))
        users = [world.run_on(f"restored-{n}", _use(world, ledger)) for n in range(2)]
        await asyncio.gather(_Admin(world, client, ledger).run(), *users)
        await counting.check_all(world, await insist(world, partial(client.table, _NAME)), ledger)


async def _use(world: World, ledger: Ledger) -> None:
    async with connect(world) as client:
        table = await insist(world, partial(client.table, _NAME))
        while world.is_stormy:
            await world.pause(0.3)
            await counting.any_call(world, table, ledger)


class _Admin:
    def __init__(self, world: World, client: AsyncClient, ledger: Ledger) -> None:
        self._world, self._client, self._ledger = world, client, ledger
        self._saved: dict[str, Bounds] = {}

    async def run(self) -> None:
        world = self._world
        while world.is_stormy:
            await world.pause(1)
            if self._saved and world.chance(0.6):
                await self._restore(world.rng.choice(list(self._saved)))
            elif len(self._saved) < 2:
                await self._save(f"at {world.now_s:.6f}")
            else:
                await self._drop(world.rng.choice(list(self._saved)))
        if missing := self._saved.keys() - await self._listed():
            raise Violation(f"snapshots {sorted(missing)} are gone")

    async def _save(self, name: str) -> None:
        reading = self._ledger.begin_read()
        try:
            await attempt(self._world, self._client.snapshot(name))
        except PASSING:
            await settle(self._world, self._client)
            if name not in await self._listed():
                return
        self._world.note(f"snapshot {name!r} is saved")
        self._saved[name] = self._ledger.bounds(reading)

    async def _restore(self, name: str) -> None:
        world, before = self._world, await self._restored_version()
        self._ledger.begin_restore()
        world.note(f"restores {name!r}")
        is_restored = True
        try:
            await attempt(world, self._client.restore(name, [_NAME]))
        except PASSING:
            await settle(world, self._client)
            is_restored = await self._restored_version() != before
        world.note(f"the restore is {'done' if is_restored else 'not done'}")
        world.checks["restores"] += is_restored
        self._ledger.end_restore(self._saved[name] if is_restored else None)

    async def _drop(self, name: str) -> None:
        del self._saved[name]
        with suppress(*PASSING):
            await attempt(self._world, self._client.drop_snapshot(name))

    async def _listed(self) -> set[str]:
        return {each.name for each in await insist(self._world, self._client.list_snapshots)}

    async def _restored_version(self) -> int:
        table = await insist(self._world, partial(self._client.table, _NAME))
        return table.definition.restored_version
