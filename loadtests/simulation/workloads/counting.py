"""Pushes and reads of a table that has a `Ledger`, with their outcomes entered in it."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import aclosing, suppress
from typing import Any

import numpy as np

from embedserve import AsyncTable
from embedserve.core.errors import Error, FailedPrecondition, Incomplete, NotFound, OutcomeUnknown
from loadtests.simulation.ledger import ALL_KEYS, DIM, KEYS, Entry, Ledger
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.workloads.calling import (
    PASSING,
    Cancelled,
    attempt,
    check_outcome_may_be_unknown,
    insist,
    timeout_s,
)
from loadtests.simulation.world import World


async def push(
    world: World, entries: Sequence[tuple[Ledger, Entry]], call: Coroutine[Any, Any, None]
) -> None:
    """Make a call that pushes these entries, and perhaps finish it if it is `Incomplete`."""
    outcome, is_retry = Ledger.acknowledge, False
    was_news = any(ledger.is_news() for ledger, _ in entries)
    while True:
        try:
            await attempt(world, call)
        except (*PASSING, OutcomeUnknown, NotFound) as error:
            world.note(f"a push ends in {error!r}")
            if isinstance(error, Incomplete) and world.chance(0.7):
                call, is_retry = error.retry(), True
                continue
            began_s = entries[0][1].began_s
            is_replaced = was_news or any(ledger.replaced_s > began_s for ledger, _ in entries)
            if isinstance(error, OutcomeUnknown) and not is_replaced:
                check_outcome_may_be_unknown(world, error, began_s)
            # It went to the table that had the name before, and cannot be taken back from there.
            is_misdirected = is_replaced and (is_retry or getattr(error, "maybe_applied", False))
            if isinstance(error, NotFound) and not is_misdirected:
                raise
            is_refused = isinstance(error, Error) and not error.maybe_applied
            outcome = Ledger.refuse if is_refused else Ledger.give_up
        break
    for ledger, entry in entries:
        outcome(ledger, entry)


async def add(world: World, table: AsyncTable, ledger: Ledger) -> None:
    if not ledger.is_full:
        entry = ledger.begin()
        call = table.add(entry.keys, entry.values, timeout_s=timeout_s(world))
        await push(world, [(ledger, entry)], call)


async def add_pipelined(world: World, table: AsyncTable, ledger: Ledger) -> None:
    """A few pushes by a writer, which goes on after every failure that allows it."""
    began_s, taken, in_doubt = world.now_s, [], []
    try:
        async with table.writer(window=world.rng.choice([1, 2, 8])) as writer:
            for _ in range(world.rng.randint(1, 6)):
                if ledger.is_full:
                    break
                in_doubt.append(entry := ledger.begin())
                try:
                    limit_s = timeout_s(world)
                    await attempt(world, writer.add(entry.keys, entry.values, timeout_s=limit_s))
                    taken.append(in_doubt.pop())
                except Incomplete:
                    taken.append(in_doubt.pop())
                except Cancelled:
                    pass
                except PASSING:
                    ledger.refuse(in_doubt.pop())
            await insist(world, lambda: attempt(world, writer.flush(timeout_s=timeout_s(world))))
            while taken:
                ledger.acknowledge(taken.pop())
    except OutcomeUnknown as error:
        if ledger.replaced_s < began_s:
            check_outcome_may_be_unknown(world, error, began_s)
    except PASSING as error:
        world.note(f"a writer ends in {error!r}")
    for entry in taken + in_doubt:
        ledger.give_up(entry)


async def get(world: World, table: AsyncTable, ledger: Ledger) -> None:
    keys, reading = world.rng.sample(range(KEYS), world.rng.randint(1, KEYS)), ledger.begin_read()
    with suppress(*PASSING):
        rows = await attempt(world, table.get(keys, timeout_s=timeout_s(world)))
        ledger.check(reading, keys, rows)


async def get_at_once(world: World, table: AsyncTable, ledger: Ledger) -> None:
    """So many that they share messages."""
    await asyncio.gather(*(get(world, table, ledger) for _ in range(12)))


async def scan(world: World, table: AsyncTable, ledger: Ledger) -> None:
    async def read() -> None:
        reading, rows, seen = ledger.begin_read(), np.zeros((KEYS, DIM)), []
        async with aclosing(table.scan(timeout_s=timeout_s(world))) as pages:
            async for keys, page in pages:
                rows[keys[keys < KEYS]] = page[keys < KEYS]
                seen += keys.tolist()
        if len(seen) != len(set(seen)):
            raise Violation(f"a scan of {table} gave a key twice: {seen}")
        ledger.check(reading, ALL_KEYS, rows)

    with suppress(*PASSING, FailedPrecondition):  # its shard restarted, or a restore came
        await attempt(world, read())


async def any_call(world: World, table: AsyncTable, ledger: Ledger) -> None:
    weights = {add: 10, add_pipelined: 2, get: 6, get_at_once: 0.5, scan: 2}
    await world.rng.choices(list(weights), list(weights.values()))[0](world, table, ledger)


async def check_all(world: World, table: AsyncTable, ledger: Ledger) -> None:
    reading = ledger.begin_read()
    ledger.check(reading, ALL_KEYS, await insist(world, lambda: table.get(ALL_KEYS)))
