"""A client in another language, which skips sequence numbers, goes back to them, and repeats."""

import time
from dataclasses import dataclass
from functools import partial

from embedserve.core.errors import Error, FailedPrecondition, OutcomeUnknown
from embedserve.v1 import rows_pb2
from embedserve.wire.addresses import PATHS
from loadtests.simulation.ledger import DIM, Entry, Ledger
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.transports import Channel
from loadtests.simulation.workloads import counting
from loadtests.simulation.workloads.calling import PASSING, connect, insist
from loadtests.simulation.world import GATEWAY, World

_NAME = "raw"


@dataclass
class _Push:
    entry: Entry
    request: rows_pb2.PushRequest
    is_acknowledged: bool = False


async def run(world: World) -> None:
    ledger = Ledger(world, _NAME)
    async with connect(world) as client:
        table = await insist(world, partial(client.create_table, _NAME, DIM, exist_ok=True))
        while world.is_stormy:
            await _write(world, ledger)
            await counting.get(world, table, ledger)
            await world.pause(0.2)
        await counting.check_all(world, table, ledger)


async def _write(world: World, ledger: Ledger) -> None:
    """One writer's life."""
    rng, sent = world.rng, []
    writer, sequences = rng.randbytes(16), [1, 2, 3, 4, 1_000, 1_001]
    if world.chance(0.7):
        rng.shuffle(sequences)
    for sequence in sequences:
        if ledger.is_full:
            return
        entry = ledger.begin()
        ticket = rows_pb2.Ticket(
            writer=writer, sequence=sequence, last_part=True, first_sent_ms=int(1_000 * time.time())
        )
        update = rows_pb2.Update(
            table={"name": _NAME},
            operation=rows_pb2.OPERATION_ADD,
            keys=entry.keys.tolist(),
            values=entry.values.ravel().tolist(),
        )
        sent.append(_Push(entry, rows_pb2.PushRequest(updates=[update], ticket=ticket)))
        await _send(world, ledger, sent[-1])
        await world.pause(0.2)
        if world.chance(0.3) and (again := rng.choice(sent)).request.ticket.retry:
            world.count_fault("duplicate")
            await _send(world, ledger, again)


async def _send(world: World, ledger: Ledger, push: _Push) -> None:
    """One try. `retry` is left set on a push that may have been applied."""
    ticket, channel = push.request.ticket, Channel(world.network, world.ports, GATEWAY)
    try:
        await channel.call(PATHS["Push"], push.request.SerializeToString(), timeout_s=2)
    except (*PASSING, FailedPrecondition) as error:
        assert isinstance(error, Error)
        world.note(f"sequence {ticket.sequence} ends in {error!r}")
        if push.is_acknowledged:
            if not (
                isinstance(error, (*PASSING, OutcomeUnknown)) or world.plan.fsync == "interval"
            ):
                raise Violation(f"the repeat of an acknowledged push ends in {error!r}") from None
        elif ticket.retry or error.maybe_applied:
            ticket.retry = True
            ledger.give_up(push.entry)
        else:
            ledger.refuse(push.entry)
    else:
        ticket.retry = push.is_acknowledged = True
        ledger.acknowledge(push.entry)
