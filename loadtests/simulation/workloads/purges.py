"""Erasure: once a row is purged, no file holds its bytes, and no restore brings it back."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from embedserve import AsyncClient, AsyncTable
from embedserve.core.errors import NotFound, OutcomeUnknown
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.server import ROOT
from loadtests.simulation.workloads.calling import PASSING, attempt, connect, insist, settle
from loadtests.simulation.world import World

_NAME, _DIM = "people", 8
_BYSTANDER = 0  # the key of a row that is never purged
_RESUMED_WITHIN_S = 15.0


async def run(world: World) -> None:
    async with connect(world) as client:
        table = await insist(world, partial(client.create_table, _NAME, _DIM, exist_ok=True))
        await _Admin(world, client, table).run()


class _Admin:
    def __init__(self, world: World, client: AsyncClient, table: AsyncTable) -> None:
        self._world, self._client, self._table = world, client, table
        self._rows: list[Any] = []  # by key
        self._purged: list[int] = []
        self._interrupted: list[int] = []  # the keys whose purges failed
        self._snapshots: list[str] = []
        self._may_have_lost_rows = False
        world.on_power_cut.append(self._lose_power)

    async def run(self) -> None:
        world = self._world
        await self._add_person()
        while world.is_stormy:
            await self._add_person()
            for _ in range(world.rng.randrange(3)):
                await world.pause(0.2)
                await self._save_or_restore()
            await self._purge(len(self._rows) - 1)
            await self._check()
        await settle(world, self._client)
        await asyncio.sleep(_RESUMED_WITHIN_S * bool(self._interrupted))
        if not self._may_have_lost_rows:  # a purge that has begun is finished by the server
            found = await insist(world, partial(self._table.contains, range(len(self._rows))))
            self._purged += [key for key in self._interrupted if not found[key]]
        await self._check()

    async def _add_person(self) -> None:
        row = np.array([self._world.rng.random() for _ in range(_DIM)], np.float32)
        while True:
            with suppress(OutcomeUnknown):
                await insist(self._world, partial(self._table.set, [len(self._rows)], row[None]))
                return self._rows.append(row)

    async def _save_or_restore(self) -> None:
        world, client = self._world, self._client
        try:
            if self._snapshots and world.chance(0.4):
                self._interrupted.clear()  # their rows may now be gone without a purge
                await attempt(world, client.restore(world.rng.choice(self._snapshots), [_NAME]))
            elif len(self._snapshots) < 4:
                self._snapshots.append(f"people at {world.now_s:.6f}")
                await attempt(world, client.snapshot(self._snapshots[-1]))
        except (*PASSING, NotFound):
            await settle(world, client)

    async def _purge(self, key: int) -> None:
        world = self._world
        was_there = await insist(world, partial(self._table.contains, [key]))
        world.note(f"purges key {key}")
        try:
            await attempt(world, self._client.purge(_NAME, [key]))
        except PASSING as error:
            world.note(f"the purge ends in {error!r}")
            self._interrupted += [key] if was_there[0] else []
        else:
            world.checks["purges"] += 1
            self._purged.append(key)

    async def _check(self) -> None:
        for path, content in self._world.volume.files(ROOT).items():
            for key in self._purged:
                if self._rows[key].tobytes() in content:
                    raise Violation(f"key {key} was purged, and its row is in {path}")
        rows = await insist(self._world, partial(self._table.get, [_BYSTANDER, *self._purged]))
        self._world.checks["rows read"] += len(rows)
        if rows[1:].any():
            raise Violation(f"one of the purged keys {self._purged} has a row: {rows[1:, 0]}")
        if (rows[0] != self._rows[_BYSTANDER]).any() and not self._may_have_lost_rows:
            raise Violation("a row that was not purged is gone")

    def _lose_power(self, lost_from_s: float) -> None:
        self._may_have_lost_rows |= lost_from_s < self._world.now_s
