"""Chooses the rows that `ttl_s` and `max_rows` put out.

An eviction is an update like any other, and is logged. So replay needs neither a clock nor the
same order of recency to arrive at the same rows.
"""

import math
from collections.abc import Iterable

import numpy as np

from embedserve.core.limits import COUNTED_KEYS_PER_ROW
from embedserve.core.updates import Operation, Update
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
        before_ms = 0 if definition.ttl_s is None else now_ms - math.ceil(1000 * definition.ttl_s)
        rows = counted = None
        if definition.max_rows is not None:
            rows = (definition.max_rows + shard) // shard_count  # the shares add up to max_rows
            counted = min(COUNTED_KEYS_PER_ROW * rows, 2**62)
        keys = table.slots.overdue(rows, before_ms, at_most)
        if table.admission:
            keys = np.concatenate(
                [keys, table.admission.slots.overdue(counted, before_ms, at_most)]
            )
        if len(keys):
            updates.append(Update(definition, Operation.EVICT, keys))
    return updates
