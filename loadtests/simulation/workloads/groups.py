"""Writer groups whose members die and rejoin, while their earlier writers wake up.

The rows must be the bytes that NumPy gives for the steps in rank order. A writer that has lost its
rank sends other values than its successor, so that it shows if any shard takes one of its steps.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from embedserve import AsyncClient, AsyncTable, AsyncWriter
from embedserve.core.errors import Error, FailedPrecondition, OutcomeUnknown
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.workloads.calling import PASSING, attempt, connect, insist, timeout_s
from loadtests.simulation.world import World

_KEYS, _DIM, _STEPS = np.arange(8), 16, 8
_GROUP = "job"


class _Torn(Exception):
    """A repartition has ended the group in the middle of a step."""


async def run(world: World) -> None:
    if world.plan.fsync == "interval" and "power_cut" in world.plan.faults:
        return  # a group outlasts that only with `--fsync always`
    async with connect(world) as client:
        for number in itertools.count():
            if not world.is_stormy:
                return
            await _Job(world, f"job-{number}").run(client)


class _Job:
    """One group, on a table of its own."""

    def __init__(self, world: World, name: str) -> None:
        self._world, self._name, self._began_s = world, name, world.now_s
        self._is_deterministic, self._world_size = world.chance(0.7), world.rng.randint(1, 3)
        numbers = np.random.default_rng(world.rng.getrandbits(64))
        values = 100 * numbers.normal(size=(_STEPS, self._world_size, len(_KEYS), _DIM))
        # Whole numbers add up to the same in any order.
        self._values = (values if self._is_deterministic else values.round()).astype(np.float32)
        self._sent = [0] * self._world_size  # how many steps each rank's earlier writers sent
        self._modes: set[str] = set()
        self._is_torn = False

    async def run(self, client: AsyncClient) -> None:
        world, table = self._world, await self._create(client, self._name)
        world.note(f"{self._name} has {self._world_size} ranks; {table.definition.mode}")
        await asyncio.gather(self._switch(table), *map(self._be_rank, range(self._world_size)))
        if not self._is_torn:
            self._check(await insist(world, partial(table.get, _KEYS)), _STEPS)
            await self._compare_digests(client, table)
        await insist(world, partial(client.drop_table, self._name, missing_ok=True))

    async def _switch(self, table: AsyncTable) -> None:
        """Try to make a fast table deterministic, just as its group opens."""
        if not self._is_deterministic:
            await self._world.pause(0.05)
            with suppress(*PASSING, FailedPrecondition):
                await table.alter(deterministic=True)

    async def _check_mode(self, table: AsyncTable) -> None:
        """Call it only while the group is open."""
        self._modes.add((await insist(self._world, table.describe)).mode)
        if len(self._modes) > 1:
            raise Violation(f"{self._name} switched its mode while a group was open on it")

    async def _be_rank(self, rank: int) -> None:
        """Writer after writer, each from the step after the last that was flushed."""
        world, step = self._world, 0
        async with AsyncExitStack() as clients:
            sleeper: AsyncWriter | None = None
            waking: list[asyncio.Task[None]] = []
            try:
                while True:
                    client = connect(world)
                    clients.push_async_callback(_close, client)
                    table = await insist(world, partial(client.table, self._name))
                    writer = table.writer(
                        group=_GROUP, rank=rank, world_size=self._world_size, start_step=step
                    )
                    await self._join(writer)
                    world.note(f"rank {rank} has joined at step {step}")
                    await self._check_mode(table)
                    if sleeper:
                        waking.append(asyncio.create_task(self._wake(sleeper)))
                    step, sleeper = await self._work(table, writer, rank, step), writer
                    if step == _STEPS:
                        break
                await asyncio.gather(*waking)
                await self._check_mode(table)
                await self._persist(writer.close)
            except OutcomeUnknown as error:
                if world.repartitioned_s < self._began_s:
                    raise
                world.note(f"rank {rank} gives up after {error!r}")
                self._is_torn = True
            except _Torn:
                pass
            await asyncio.gather(*waking)

    async def _join(self, writer: AsyncWriter) -> None:
        await self._persist(writer.__aenter__)
        await self._persist(writer.flush)

    async def _work(self, table: AsyncTable, writer: AsyncWriter, rank: int, flushed: int) -> int:
        """Send steps until the last, or until this writer stalls. Gives the first unflushed."""
        world = self._world
        while (step := writer.step) is not None and step < _STEPS:
            if world.is_stormy and world.chance(0.12):
                world.count_fault(f"replace_writer: rank {rank} at step {step}, from {flushed}")
                self._sent[rank] = max(step, self._sent[rank])
                return flushed
            await self._pause()
            with suppress(*PASSING):  # `step` says whether the batch was taken
                values, limit_s = self._values[step, rank], timeout_s(world)
                await attempt(world, writer.add(_KEYS, values, timeout_s=limit_s))
            if world.chance(0.4):
                await self._persist(writer.flush)
                flushed = writer.step or 0
                await self._read(table, rank, flushed)
        await self._persist(writer.flush)
        return _STEPS

    async def _read(self, table: AsyncTable, rank: int, flushed: int) -> None:
        """No later step can have been applied, unless an earlier writer of this rank sent it."""
        if self._is_deterministic and flushed >= self._sent[rank]:
            with suppress(*PASSING):
                self._check(await table.get(_KEYS), flushed)

    async def _wake(self, writer: AsyncWriter) -> None:
        await self._world.pause(0.5)
        self._world.count_fault("wake_writer")
        with suppress(*PASSING, FailedPrecondition):
            await writer.add(_KEYS, np.full((len(_KEYS), _DIM), 1e6), timeout_s=2)
            await writer.flush(timeout_s=2)
        await writer.__aexit__(_Torn, _Torn(), None)

    async def _persist(self, call: Callable[[], Awaitable[object]]) -> None:
        async def once() -> None:
            await self._pause()
            await call()

        await insist(self._world, once)

    async def _pause(self) -> None:
        if self._is_torn:
            raise _Torn
        await self._world.pause(0.05)

    async def _create(self, client: AsyncClient, name: str) -> AsyncTable:
        mode = self._is_deterministic
        create = partial(client.create_table, name, _DIM, deterministic=mode, exist_ok=True)
        return await insist(self._world, create)

    async def _compare_digests(self, client: AsyncClient, table: AsyncTable) -> None:
        """With a table whose rows were set, and perhaps on another number of shards."""
        world, twin = self._world, await self._create(client, f"twin of {self._name}")
        digest = await insist(world, table.digest)
        with suppress(OutcomeUnknown):
            await insist(world, partial(twin.set, _KEYS, self._expected(_STEPS)))
            if digest != await insist(world, twin.digest):
                raise Violation(f"{self._name} and its twin have the same rows, but not digests")
            world.checks["digests compared"] += 1
        await insist(world, partial(client.drop_table, twin.name, missing_ok=True))

    def _expected(self, steps: int) -> Any:
        rows = np.zeros((len(_KEYS), _DIM), np.float32)
        for batch in self._values[:steps].reshape(-1, *rows.shape):
            rows = rows + batch
        return rows

    def _check(self, rows: Any, steps: int) -> None:
        self._world.checks["rows read"] += len(rows)
        if (wrong := (rows != self._expected(steps)).any(axis=1)).any():
            cause = (
                "a step of a writer that had lost its rank" if rows.max() > 1e5 else "other bytes"
            )
            raise Violation(f"{self._name} after {steps} steps: keys {_KEYS[wrong]} have {cause}")


async def _close(client: AsyncClient) -> None:
    with suppress(Error):  # its writer was given up
        await client.close()
