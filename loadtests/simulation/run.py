"""One run: start a server, use it through a storm, and see that it all comes to rest."""

import asyncio
import gc
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from random import Random
from traceback import format_exception
from typing import Any

from embedserve import AsyncClient
from embedserve.core.errors import NotFound
from embedserve.core.limits import MAX_REMEMBERED_WRITERS
from loadtests.simulation.faults import OF_CALLERS, WEIGHTS, Storm
from loadtests.simulation.leftovers import Census
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.machine.threads import Thread
from loadtests.simulation.server import Server
from loadtests.simulation.substitution import substituted
from loadtests.simulation.workloads import WORKLOADS, following
from loadtests.simulation.workloads.calling import insist
from loadtests.simulation.world import GATEWAY, Plan, World

_CALLS_END_WITHIN_S = 120.0
_RESTS_WITHIN_S = 60


@dataclass(frozen=True)
class Report:
    """`digest` covers the trace, and every byte on a stream or on the disk."""

    seed: int
    failure: str | None
    faults: Counter[str]
    checks: Counter[str]
    virtual_s: float
    trace: list[str]
    digest: str
    overrides: dict[str, Any]

    def __str__(self) -> str:
        if self.failure is None:
            return f"seed {self.seed} passed {self.faults.total()} faults"
        replay = f"python -m loadtests.simulation --seed {self.seed} --trace"
        if self.overrides:
            replay = f"simulate({self.seed}, **{self.overrides})"
        return f"{self.failure}\nseed {self.seed} failed. To replay it: {replay}"


def plan_for(seed: int) -> Plan:
    """Each run leaves some faults and workloads out, so that the others meet more often."""
    rng = Random(f"plan {seed}")
    constants: dict[str, float] = {
        "PART_BYTES": rng.choice([400, 4_000, 2**22]),
        "MIN_UPDATES": rng.choice([20, 200]),
        "SCAN_IDLE_S": 30,
        "_LOOK_EVERY_S": 0.08,
        "_WAIT_MS": 240,
        "REMOVED_TABLE_KEPT_S": 5,
    }
    forgets_writers = rng.random() < 0.2
    if Random(f"sizes {seed}").random() < 0.3:  # small requests then take the large ones' ways
        constants |= {"HEAVY_BYTES": 34_000, "LARGE_REQUEST_BYTES": 4_200}
    if Random(f"pages {seed}").random() < 0.5:  # the feed then comes in pages, and by walks
        constants |= {"FEED_PAGE_BYTES": 1_200, "_LEAST_JOURNAL": 16}
    return Plan(
        workloads=tuple(rng.sample(list(WORKLOADS), rng.randint(1, 3))),
        faults=tuple(k for k in (*WEIGHTS, *OF_CALLERS) if k == "delay" or rng.random() < 0.7),
        shards=rng.randint(1, 3),
        fsync=rng.choice(["interval", "always"]),
        max_writers=16 if forgets_writers else MAX_REMEMBERED_WRITERS,
        constants=constants | ({"_KEPT_MS": 5_000} if forgets_writers else {}),
        faults_per_s=rng.choice([3, 6, 12]),
        duration_s=15,
    )


def simulate(seed: int, **overrides: Any) -> Report:
    """`overrides` replace fields of the seed's `Plan`."""
    _freeze_imports()
    gc.disable()  # a collection's moment is not the seed's, and would hide what cycles keep
    try:
        # Dead processes leave coroutines that never ran, and rejoining members are warned.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            report = _run(seed, overrides)
            gc.collect()
    finally:
        gc.enable()
    return report


@cache
def _freeze_imports() -> None:
    """Or each collection would walk all of torch and Numba."""
    gc.freeze()


def _run(seed: int, overrides: dict[str, Any]) -> Report:
    world, failure = World(seed, replace(plan_for(seed), **overrides)), None
    with substituted(world):
        world.note(str(world.plan))
        try:
            directing = world.new_process("director").start(_direct(world))
            world.scheduler.run_until(directing.done)
            directing.result()
        except Exception as fault:
            failure = "".join(format_exception(fault))
        digest, trace = world.scheduler.trace.copy(), list(world.scheduler.lines)
        digest.update(b"".join(data for _, data in sorted(world.volume.files().items())))
        report = Report(
            seed,
            failure,
            +world.faults,
            +world.checks,
            world.now_s,
            trace,
            digest.hexdigest(),
            overrides,
        )
        _tear_down(world)
    return report


async def _direct(world: World) -> None:
    server = Server(world)
    await _until_up(server)
    census = Census(world, server)
    followers = [Server(world, follows=True)] if world.plan.has_follower else []
    for follower in followers:
        await _until_up(follower)
    world.is_stormy = True
    users = {
        name: asyncio.create_task(world.run_on(name, WORKLOADS[name](world)))
        for name in world.plan.workloads
    }
    await Storm(world, [server, *followers]).rage()
    await asyncio.wait(users.values(), timeout=_CALLS_END_WITHIN_S)
    if stuck := [name for name, task in users.items() if not task.done()]:
        raise Violation(f"{stuck} have not ended, {_CALLS_END_WITHIN_S} s after the last fault")
    async with asyncio.timeout(_CALLS_END_WITHIN_S):
        await _until_up(server)
    await _check_followers(world, followers)
    async with asyncio.timeout(_CALLS_END_WITHIN_S):
        await world.run_on("cleaner", _drop_all(world))
    await _check_followers(world, followers)
    for follower in followers:
        if any(actor.server.engine.store.tables for actor in follower.actors):
            raise Violation("the follower has left a stage behind")
        follower.retire()
    for _ in range(_RESTS_WITHIN_S):
        await asyncio.sleep(1)
        if not (leftovers := list(census.leftovers()) if server.is_up else ["it is down"]):
            return
    raise Violation(f"left behind: {'; '.join(leftovers)}")


async def _until_up(server: Server) -> None:
    while not server.is_up:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


async def _check_followers(world: World, followers: list[Server]) -> None:
    for follower in followers:
        await world.run_on("comparer", following.check_equal(world))
        await _until_up(follower)


async def _drop_all(world: World) -> None:
    async with AsyncClient(str(GATEWAY)) as client:
        for table in await insist(world, client.list_tables):
            await insist(world, partial(client.drop_table, table.name, missing_ok=True))
        for snapshot in await insist(world, client.list_snapshots):
            with suppress(NotFound):
                await insist(world, partial(client.drop_snapshot, snapshot.name))


def _tear_down(world: World) -> None:
    """Unwind all code that is still waiting, while it can reach nothing but the simulation."""
    scheduler = world.scheduler
    scheduler.current.is_alive = False
    for loop in world.loops:
        loop.process.is_alive = False
    for thread in list(Thread.unfinished):
        thread.resume()
    for loop in world.loops:
        loop.abandon()
