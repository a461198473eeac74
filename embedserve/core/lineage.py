"""A table's `former_ids`: under which ids older snapshots may have its rows, for a purge to find.

Every publish adds one. So that they do not grow for ever, the old ones that no snapshot has are
forgotten. Recent ones always stay, since a backup may be copied back in.
"""

from collections.abc import Container, Iterable
from dataclasses import replace

from embedserve.core.definition import TableDefinition

_RECENT = 64


def descended(table: TableDefinition, *forebears: TableDefinition) -> TableDefinition:
    """`table`, which has taken the rows or the name of each of the `forebears`."""
    ids = (id_ for each in forebears for id_ in (*each.former_ids, each.adopted_id, each.id))
    return replace(table, former_ids=tuple(dict.fromkeys(i for i in ids if i not in (0, table.id))))


def needs_trimming(tables: Iterable[TableDefinition]) -> bool:
    return any(len(table.former_ids) > 2 * _RECENT for table in tables)


def trimmed(table: TableDefinition, saved_ids: Container[int]) -> TableDefinition:
    old, recent = table.former_ids[:-_RECENT], table.former_ids[-_RECENT:]
    return replace(table, former_ids=(*(id_ for id_ in old if id_ in saved_ids), *recent))
