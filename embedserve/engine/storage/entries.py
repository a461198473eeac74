"""What the log holds for each change. Tables go by id, and a catalog by what is new in it."""

from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array
from embedserve.core.tickets import Membership, Ticket
from embedserve.core.updates import Operation, Update
from embedserve.engine.changes import Change, Commit, DropGroup, Install
from embedserve.engine.ordering.groups import GroupKey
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
    """A ticket is kept as (writer in hex, sequence, part, last_part, first_sent_ms)."""

    time_ms: int
    updates: list[Fields]
    tickets: list[tuple[str, int, int, bool, int]]
    members: list[Fields]


@stored("Installed")
@dataclass(slots=True)
class Installed:
    version: int
    last_id: int
    changed: list[TableDefinition]
    dropped: list[int]
    matrices: list[Matrix]


@stored("GroupDropped")
@dataclass(slots=True)
class GroupDropped:
    table: int
    name: str


@stored("RestorePrepared")
@dataclass(frozen=True)
class RestorePrepared:
    """The file with the rows that catalog `version` restores, should it be installed."""

    version: int
    file: FileRef


Entry: TypeAlias = Committed | Installed | GroupDropped


def entry_of(change: Change, catalog: Catalog) -> Entry:
    """`catalog` is the store's, before the change."""
    match change:
        case Commit():
            return Committed(
                change.time_ms,
                [_fields_of(update) for update in change.updates],
                [
                    (t.writer.hex(), t.sequence, t.part, t.last_part, t.first_sent_ms)
                    for t in change.tickets
                ],
                [_fields_of(member) for member in change.members],
            )
        case Install(catalog=later):
            changed = [table for table in later.tables if table.version > catalog.version]
            matrices = [
                Matrix(table.id, projection.name, change.matrices[table.id, projection.name])
                for table in changed
                for projection in table.projections
                if projection.version > catalog.version
            ]
            dropped = sorted(catalog.by_id.keys() - later.by_id.keys())
            return Installed(later.version, later.last_id, changed, dropped, matrices)
        case DropGroup():
            return GroupDropped(*change.key)


def change_of(entry: Entry, catalog: Catalog) -> Change:
    """The inverse of `entry_of`."""
    match entry:
        case Committed():
            updates = [Update(**_with_table(update, catalog)) for update in entry.updates]
            for update in updates:
                update.operation = Operation(update.operation)
            tickets = [
                Ticket(bytes.fromhex(writer), sequence, part, last_part, first_sent_ms=sent_ms)
                for writer, sequence, part, last_part, sent_ms in entry.tickets
            ]
            members = [Membership(**_with_table(member, catalog)) for member in entry.members]
            return Commit(entry.time_ms, updates, tickets, members)
        case Installed():
            tables = catalog.by_id | {table.id: table for table in entry.changed}
            for id_ in entry.dropped:
                del tables[id_]
            later = Catalog(entry.version, tuple(tables.values()), entry.last_id)
            return Install(later, by_projection(entry.matrices))
        case GroupDropped():
            return DropGroup(GroupKey(entry.table, entry.name))


def by_projection(matrices: list[Matrix]) -> Matrices:
    return {(matrix.table, matrix.projection): matrix.values for matrix in matrices}


def _fields_of(item: Update | Membership) -> Fields:
    kept: Fields = {"table": item.table.id}
    for name in _OWN_FIELDS[type(item)]:
        if (value := getattr(item, name)) is not None:
            kept[name] = value
    return kept


def _with_table(kept: Fields, catalog: Catalog) -> Fields:
    return kept | {"table": catalog.by_id[kept["table"]]}
