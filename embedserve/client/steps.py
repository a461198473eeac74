"""Pipelined steps on many tables at once, for a trainer that holds their handles."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from embedserve.client.blocking import Client, Table, client_of
from embedserve.client.connector import NetworkConnector
from embedserve.client.writer import AsyncWriter
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array, Keys
from embedserve.core.limits import DEFAULT_WINDOW
from embedserve.core.tickets import Membership
from embedserve.core.updates import Operation, Update
from embedserve.wire.runtime.threads import run


class Place(NamedTuple):
    """A member's place in a writer group."""

    group: str
    rank: int
    world_size: int


class Step(NamedTuple):
    """Checked keys, (n,), and their finite float32 gradients, (n, dim). They must never change."""

    keys: Keys
    gradients: Array
    lr: float | None


class StepWriter(AsyncWriter):
    """A writer whose pushes go to several tables of one client. It begins with its first."""

    def __init__(self, tables: Mapping[str, Table], place: Place | None, start_step: int) -> None:
        self.names = sorted(tables, key=lambda name: tables[name].definition.id)
        first, *others = (tables[name]._inner for name in self.names)
        member = place and Membership(first.definition, *place, "join", start_step, start_step)
        refs = [other._ref for other in others]
        super().__init__(first._rows, first._ref, DEFAULT_WINDOW, member, refs)
        self._sender.must_copy = False

    async def take_step(self, steps: Mapping[str, Step]) -> None:
        """Push those of `steps` that are for its tables, in one message for each shard."""

        def build(tables: list[TableDefinition]) -> list[Update]:
            return [
                Update(table, Operation.GRADIENTS, step.keys, step.gradients, lr=step.lr)
                for name, table in zip(self.names, tables, strict=True)
                if (step := steps.get(name))
            ]

        await self._push_step(build, None)
        if self._member is None and not isinstance(self._session.connector, NetworkConnector):
            # The engine's thread needs Python's lock too. Taking turns at it is slower than this.
            await self.flush()


def step_writers(
    tables: Mapping[str, Table], place: Place | None, start_step: int
) -> list[StepWriter]:
    """As few as will do. All ranks get them in one order, since a large push waits for theirs."""
    writers = []
    for names in _by_client(tables.items()):
        shares = [names]
        if place and "more_tables" in client_for(tables[names[0]]).capabilities():
            modes = {name: tables[name].describe().mode for name in names}
            shares = [[n for n in names if modes[n] == mode] for mode in set(modes.values())]
        elif place:
            shares = [[name] for name in names]
        writers += [StepWriter({n: tables[n] for n in own}, place, start_step) for own in shares]
    return sorted(writers, key=lambda writer: writer.names)


def client_for(table: Table) -> Client:
    """A client on the table's own connections. Do not close it."""
    return client_of(table._inner._session)


def have_one_client(tables: Iterable[Table]) -> bool:
    return len(_by_client((table.name, table) for table in tables)) <= 1


def require(table: Table, capability: str) -> None:
    session = table._inner._session
    run(session.require(capability, session.deadline(None)))


def _by_client(tables: Iterable[tuple[str, Table]]) -> list[list[str]]:
    names: dict[object, list[str]] = {}
    for name, table in tables:
        names.setdefault(table._inner._session, []).append(name)
    return list(names.values())
