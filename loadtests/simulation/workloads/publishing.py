"""A model of two tables is published and rolled back, while rankers read both in one call.

Every element of a version's rows is one number, its mark.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from embedserve import AsyncClient
from embedserve.core.errors import NotFound, OutcomeUnknown
from embedserve.wire.addresses import Address
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.workloads.calling import (
    PASSING,
    attempt,
    connect,
    insist,
    settle,
    timeout_s,
)
from loadtests.simulation.world import FOLLOWER, GATEWAY, World

_MODEL, _LIVE, _DIM, _KEEP = "towers", ("users", "items"), 2, 2
# Few keys, so that a call often finds the two tables' rows on different shards.
_KEYS = np.arange(6)


async def run(world: World) -> None:
    async with connect(world) as client:
        admin = _Admin(world, client)
        addresses = [GATEWAY, FOLLOWER if world.plan.has_follower else GATEWAY]
        rankers = [
            world.run_on(f"model-ranker-{n}", _rank(world, address))
            for n, address in enumerate(addresses)
        ]
        await asyncio.gather(admin.run(), *rankers)


class _Admin:
    def __init__(self, world: World, client: AsyncClient) -> None:
        self._world, self._client = world, client
        self._marks: list[int] = []  # of the kept versions, and then of the live one
        self._last_mark = 0

    async def run(self) -> None:
        world = self._world
        while world.is_stormy or not self._marks:
            await world.pause(0.3)
            if len(self._marks) > 1 and world.chance(0.3):
                await self._change(self._marks[:-1], partial(self._client.rollback, _MODEL))
            elif staged := await self._stage():
                after = [*self._marks[-_KEEP:], self._last_mark]
                await self._change(after, partial(self._client.publish, _MODEL, staged, keep=_KEEP))

    async def _stage(self) -> dict[str, str] | None:
        world, client, self._last_mark = self._world, self._client, self._last_mark + 1
        staged, began_s = {name: f"next {name}" for name in _LIVE}, world.now_s
        rows = np.full((len(_KEYS), _DIM), self._last_mark, np.float32)
        try:
            for name in staged.values():
                table = await client.create_table(name, _DIM, exist_ok=True)
                await table.set(_KEYS, rows)
            # A change of the catalog syncs the log, so that no power cut can take those rows.
            await table.set_projection("sum", np.ones((_DIM, 1)))
        except (*PASSING, OutcomeUnknown):
            await settle(world, client)
            return None
        return staged if world.power_cut_s < began_s else None

    async def _change(self, after: list[int], call: Callable[[], Coroutine[Any, Any, int]]) -> None:
        """If its call fails, the model must be as before it or as after it."""
        world, allowed = self._world, [after]
        world.note(f"changes the model from {self._marks} to {after}")
        try:
            await attempt(world, call())
        except PASSING:
            allowed.append(self._marks)
            await settle(world, self._client)
        models = await insist(world, self._client.list_models)
        found = []
        if models:
            mark = await insist(world, partial(_read, world, self._client))
            items = await insist(world, partial(self._client.table, "items"))
            sums = await insist(world, partial(items.get, _KEYS, projection="sum"))
            if (sums != _DIM * mark).any():
                raise Violation(f"version {mark} has the projected rows {sums.tolist()}")
            found = [len(models[0].earlier_versions) + 1, mark]
        for marks in allowed:
            if found == ([len(marks), marks[-1]] if marks else []):
                self._marks = marks
                world.checks["publishes and rollbacks"] += marks is after
                return
        raise Violation(f"the model should be one of {allowed}; its count and mark are {found}")


async def _rank(world: World, address: Address) -> None:
    has_read = False
    async with connect(world, address) as client:
        while world.is_stormy:
            await world.pause(0.06)
            try:
                with suppress(*PASSING):
                    await attempt(world, _read(world, client))
                    has_read = True
            except NotFound:
                if has_read:
                    raise


async def _read(world: World, client: AsyncClient) -> int:
    """The mark of the version that it finds."""
    keys = {name: world.rng.sample(_KEYS.tolist(), world.rng.randint(1, 3)) for name in _LIVE}
    rows, versions = await client.get_many(keys, return_version=True, timeout_s=timeout_s(world))
    marks = {int(mark) for each in rows.values() for mark in each.ravel()}
    if len(marks) > 1 or len(set(versions.values())) > 1 or not min(marks):
        raise Violation(f"a reply mixes versions {versions}, with the marks {marks}")
    world.checks["rows read"] += sum(map(len, keys.values()))
    return marks.pop()
