"""Exactly once: clients add to two tables and read them, while an admin changes the tables."""

import asyncio
from contextlib import suppress
from functools import partial

import numpy as np

from embedserve import AsyncClient
from embedserve.core.errors import NotFound, OutcomeUnknown
from loadtests.simulation.ledger import ALL_KEYS, DIM, Ledger
from loadtests.simulation.workloads import counting
from loadtests.simulation.workloads.calling import PASSING, attempt, connect, insist, timeout_s
from loadtests.simulation.world import World

_CLIENTS = 2
_OTHER_KEYS = np.arange(1_000, 1_400)
_TTLS_S = {"tally": None, "tally with ttl": 86_400}


async def run(world: World) -> None:
    ledgers = {name: Ledger(world, name, expires=bool(ttl_s)) for name, ttl_s in _TTLS_S.items()}
    async with connect(world) as admin:
        for name, ttl_s in _TTLS_S.items():
            await insist(world, partial(admin.create_table, name, DIM, ttl_s=ttl_s, exist_ok=True))
        users = [world.run_on(f"tally-{n}", _use(world, ledgers)) for n in range(_CLIENTS)]
        others = _change(world, admin, ledgers["tally"]), _visit(world, ledgers)
        await asyncio.gather(*users, *others)
        for name, ledger in ledgers.items():
            await counting.check_all(world, await insist(world, partial(admin.table, name)), ledger)


async def _use(world: World, ledgers: dict[str, Ledger]) -> None:
    async def call_again_and_again() -> None:
        while world.is_stormy:
            await world.pause(0.4)
            name = world.rng.choice(list(ledgers))
            if world.chance(0.1):
                await _add_to_both(world, client, ledgers)
            else:
                await counting.any_call(world, tables[name], ledgers[name])

    async with connect(world) as client:
        tables = {name: await insist(world, partial(client.table, name)) for name in ledgers}
        await asyncio.gather(call_again_and_again(), call_again_and_again())


async def _visit(world: World, ledgers: dict[str, Ledger]) -> None:
    """Clients that are killed in the middle of their calls."""
    while world.is_stormy and "kill_client" in world.plan.faults:
        await world.pause(2)
        try:
            await asyncio.wait_for(
                world.run_on("visitor", _use(world, ledgers)), world.rng.random()
            )
        except TimeoutError:
            world.count_fault("kill_client")


async def _add_to_both(world: World, client: AsyncClient, ledgers: dict[str, Ledger]) -> None:
    if not any(ledger.is_full for ledger in ledgers.values()):
        entries = {name: (ledger, ledger.begin()) for name, ledger in ledgers.items()}
        batches = {name: (entry.keys, entry.values) for name, (_, entry) in entries.items()}
        call = client.push_many(batches, timeout_s=timeout_s(world))
        await counting.push(world, list(entries.values()), call)


async def _change(world: World, admin: AsyncClient, ledger: Ledger) -> None:
    """Each change gives the table a new version, of which the other clients know nothing."""
    table = await insist(world, partial(admin.table, "tally"))
    while world.is_stormy:
        await world.pause(1.5)
        with suppress(*PASSING, NotFound, OutcomeUnknown):
            if world.chance(0.3):  # so many that a shard copies the rest, to give their room back
                await table.add_elements(_OTHER_KEYS, 0 * _OTHER_KEYS, np.ones(len(_OTHER_KEYS)))
                await table.delete(_OTHER_KEYS)
            elif world.chance(0.6):
                await attempt(world, table.alter(deterministic=world.chance(0.5)))
            elif world.chance(0.3):
                await attempt(world, table.drop_projection("same"))
            else:
                await attempt(world, table.set_projection("same", np.eye(DIM)))
        with suppress(*PASSING, NotFound):
            reading = ledger.begin_read()
            ledger.check(reading, ALL_KEYS, await table.get(ALL_KEYS, projection="same"))
