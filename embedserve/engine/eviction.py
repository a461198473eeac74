"""Chooses the rows that `ttl_s` and `max_rows` evict.

An eviction is an update like any other, and is logged. So replay needs neither a clock nor the same
order of recency to arrive at the same rows.
"""

import math
from collections.abc import Iterable

import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.limits import COUNTED_KEYS_PER_ROW
from embedserve.core.updates import Operation, Update
from embedserve.engine.index.slots import Slots
from embedserve.engine.table.table import Table


def evictions(
    tables: Iterable[Table], shard: int, shard_count: int, now_ms: int, at_most: int
) -> list[Update]:
    """What is due now, up to `at_most` rows, and as many counted keys, of each table."""
    updates = []
    for table in tables:
        definition = table.definition
        if not definition.evicts:
            continue
        before_ms = now_ms - _ttl_ms(definition) if definition.ttl_s else 0
        keys = np.concatenate(
            [
                slots.overdue(capacity, before_ms, at_most)
                for slots, capacity in _capacities(table, shard, shard_count)
            ]
        )
        if len(keys):
            updates.append(Update(definition, Operation.EVICT, keys))
    return updates


def next_eviction_ms(table: Table, shard: int, shard_count: int) -> float:
    """When `evictions` will first find something in a table that is left alone. Maybe never."""
    capacities = _capacities(table, shard, shard_count)
    if any(most is not None and len(slots.index) > most for slots, most in capacities):
        return 0
    if table.definition.ttl_s is None:
        return math.inf
    return min(each.oldest_ms() for each in table.recencies) + _ttl_ms(table.definition)


def _ttl_ms(definition: TableDefinition) -> int:
    return math.ceil(1000 * (definition.ttl_s or 0))


def _capacities(table: Table, shard: int, shard_count: int) -> list[tuple[Slots, int | None]]:
    """The table's rows and its counted keys, each with how many this shard may have."""
    rows = counted = None
    if table.definition.max_rows is not None:
        rows = (table.definition.max_rows + shard) // shard_count  # the shares add up to max_rows
        counted = min(COUNTED_KEYS_PER_ROW * rows, 2**62)
    return [(table.slots, rows), *([(table.admission.slots, counted)] if table.admission else [])]
