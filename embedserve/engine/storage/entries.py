"""The log's record for each change. It names tables by id, and has only a catalog's changes."""

from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from embedserve.core.catalog import Catalog, CatalogChange, Matrices
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array
from embedserve.core.tickets import Membership, Ticket
from embedserve.core.updates import Operation, Update
from embedserve.engine.changes import (
    BeginEpoch,
    Change,
    Commit,
    DropGroup,
    Install,
    SetClock,
    TakeRank,
)
from embedserve.engine.ordering.groups import GroupKey, Holder
from embedserve.engine.storage.encoding import stored
from embedserve.engine.storage.records import FileRef

Fields: TypeAlias = dict[str, Any]

_OWN_FIELDS = {
    kind: [field.name for field in fields(kind) if field.name != "table"]
    for kind in (Update, Membership)
}


@stored("Matrix")
@dataclass(slots=True)
class Matrix:
    table: int
    projection: str
    values: Array


@stored("Committed")
@dataclass(slots=True)
class Committed:
    """A ticket is kept as (writer in hex, sequence, part, last_part, first_sent_ms).

    Its client and its epoch follow, unless the epoch is 0.
    """

    time_ms: int
    updates: list[Fields]
    tickets: list[tuple[Any, ...]]
    members: list[Fields]


@stored("Installed")
@dataclass(slots=True)
class Installed:
    version: int
    last_id: int
    changed: tuple[TableDefinition, ...]
    dropped: tuple[int, ...]
    matrices: list[Matrix]


@stored("GroupDropped")
@dataclass(slots=True)
class GroupDropped:
    table: int
    name: str


@stored("RankTaken")
@dataclass(slots=True)
class RankTaken:
    """`writers` are in hex."""

    table: int
    name: str
    rank: int
    epoch: int
    writers: list[str]

    @classmethod
    def of(cls, key: GroupKey, rank: int, holder: Holder) -> "RankTaken":
        return cls(*key, rank, holder.epoch, [writer.hex() for writer in holder.writers])

    @property
    def holder(self) -> Holder:
        return Holder(self.epoch, tuple(map(bytes.fromhex, self.writers)))


stored("ClockSet")(SetClock)
stored("EpochBegun")(BeginEpoch)


@stored("RestorePrepared")
@dataclass(frozen=True)
class RestorePrepared:
    """The file with the rows that catalog `version` restores, should it be installed."""

    version: int
    file: FileRef


Entry: TypeAlias = Committed | Installed | GroupDropped | RankTaken | SetClock | BeginEpoch


def entry_of(change: Change, catalog: Catalog) -> Entry:
    """`catalog` is the store's, before the change."""
    match change:
        case Commit():
            return Committed(
                change.time_ms,
                [_fields_of(update) for update in change.updates],
                list(map(_kept_of, change.tickets)),
                [_fields_of(member) for member in change.members],
            )
        case Install(catalog=later):
            *_, changed, dropped = later.since(catalog)
            matrices = [
                Matrix(table.id, projection.name, change.matrices[table.id, projection.name])
                for table in changed
                for projection in catalog.new_projections(table)
            ]
            return Installed(later.version, later.last_id, changed, dropped, matrices)
        case DropGroup():
            return GroupDropped(*change.key)
        case TakeRank():
            return RankTaken.of(change.key, change.rank, change.holder)
        case SetClock() | BeginEpoch():
            return change


def change_of(entry: Entry, catalog: Catalog) -> Change:
    """The inverse of `entry_of`."""
    match entry:
        case Committed():
            updates = [Update(**_with_table(update, catalog)) for update in entry.updates]
            for update in updates:
                update.operation = Operation(update.operation)
            tickets = [_ticket_of(*kept) for kept in entry.tickets]
            members = [Membership(**_with_table(member, catalog)) for member in entry.members]
            return Commit(entry.time_ms, updates, tickets, members)
        case Installed():
            versions = catalog.version, entry.version
            step = CatalogChange(*versions, entry.last_id, entry.changed, entry.dropped)
            return Install(catalog.after(step), by_projection(entry.matrices))
        case GroupDropped():
            return DropGroup(GroupKey(entry.table, entry.name))
        case RankTaken():
            return TakeRank(GroupKey(entry.table, entry.name), entry.rank, entry.holder)
        case SetClock() | BeginEpoch():
            return entry


def by_projection(matrices: list[Matrix]) -> Matrices:
    return {(matrix.table, matrix.projection): matrix.values for matrix in matrices}


def _kept_of(ticket: Ticket) -> tuple[Any, ...]:
    kept = ticket.writer.hex(), ticket.sequence, ticket.part, ticket.last_part, ticket.first_sent_ms
    return (*kept, ticket.client, ticket.epoch) if ticket.epoch else kept


def _ticket_of(
    writer: str, sequence: int, part: int, last_part: bool, sent_ms: int, *fence: int
) -> Ticket:
    ticket = Ticket(bytes.fromhex(writer), sequence, part, last_part, first_sent_ms=sent_ms)
    ticket.client, ticket.epoch = fence or (0, 0)
    return ticket


def _fields_of(item: Update | Membership) -> Fields:
    kept: Fields = {"table": item.table.id}
    for name in _OWN_FIELDS[type(item)]:
        if (value := getattr(item, name)) is not None:
            kept[name] = value
    return kept


def _with_table(kept: Fields, catalog: Catalog) -> Fields:
    return kept | {"table": catalog.by_id[kept["table"]]}
