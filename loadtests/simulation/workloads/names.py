"""Tables are created, renamed, replaced and dropped, and another client goes by their names."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from embedserve import AsyncClient
from loadtests.simulation.ledger import ALL_KEYS, DIM, Ledger
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.workloads import counting
from loadtests.simulation.workloads.calling import (
    PASSING,
    attempt,
    connect,
    insist,
    settle,
    timeout_s,
)
from loadtests.simulation.world import World

_NAMES = ("live", "staged", "old")


async def run(world: World) -> None:
    ledgers: dict[str, Ledger] = {}
    async with connect(world) as admin, connect(world) as user:
        while world.is_stormy:
            for _ in range(world.rng.randint(1, 3)):
                ledgers = await _change(world, admin, ledgers)
            for name, ledger in ledgers.items():
                await world.pause(0.2)
                await _use(world, user, name, ledger)
        for name, ledger in ledgers.items():
            await counting.check_all(world, await insist(world, partial(admin.table, name)), ledger)


async def _change(world: World, admin: AsyncClient, before: dict[str, Ledger]) -> dict[str, Ledger]:
    """One change. If its call fails, the list of tables must be as before it or as after it."""
    name, other = world.rng.sample(_NAMES, 2)
    after = {each: ledger for each, ledger in before.items() if each != name}
    call: Callable[[], Coroutine[Any, Any, object]]
    if name not in before:
        after[name] = Ledger(world, f"the table made at {world.now_s:.3f}")
        what, call = "create", partial(admin.create_table, name, DIM)
    elif world.chance(0.2):
        what, call = "drop", partial(admin.drop_table, name)
    else:
        after[other], table = before[name], await insist(world, partial(admin.table, name))
        what, call = f"rename to {other}", partial(table.rename, other, replace=True)
    world.note(f"{name}: {what}")
    allowed = [after]
    try:
        await attempt(world, call())
    except PASSING as error:
        world.note(f"the change ends in {error!r}")
        allowed.append(before)
        await settle(world, admin)
    listed = {each.name for each in await insist(world, admin.list_tables)} & {*_NAMES}
    world.checks["changes of the catalog"] += 1
    for ledgers in allowed:
        if listed == ledgers.keys():
            for each, ledger in ledgers.items():
                if ledger is not before.get(each):
                    ledger.replaced_s = world.now_s
            return ledgers
    raise Violation(f"after {name}: {what}, tables {sorted(before)} have become {sorted(listed)}")


async def _use(world: World, user: AsyncClient, name: str, ledger: Ledger) -> None:
    if world.chance(0.7) and not ledger.is_full:
        entry = ledger.begin()
        call = user.push_many({name: (entry.keys, entry.values)}, timeout_s=timeout_s(world))
        await counting.push(world, [(ledger, entry)], call)
    reading = ledger.begin_read()
    with suppress(*PASSING):
        ledger.check(reading, ALL_KEYS, (await user.get_many({name: ALL_KEYS}))[name])
