"""Batches of gradients: checking one, and making one of several."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from embedserve.core.bags import Bags, as_bags
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array
from embedserve.core.errors import InvalidArgument
from embedserve.core.inputs import as_keys, as_values
from embedserve.core.updates import Operation, Update, checked_update


def checked_gradients(
    table: TableDefinition,
    keys: Any,
    gradients: Any,
    offsets: Any = None,
    weights: Any = None,
    *,
    mode: str | None = None,
    include_last_offset: bool = True,
) -> Update:
    """One gradient a key; or, with `offsets` or a `mode`, one a bag."""
    if offsets is None and mode is None:
        if weights is not None:
            raise InvalidArgument(f"{table}: weights need bags: give offsets, or a mode")
        return checked_update(table, Operation.GRADIENTS, keys, gradients)
    table.check_has_optimizer()
    keys = as_keys(table, keys)
    bags = as_bags(
        table,
        keys.shape,
        offsets,
        weights,
        mode=mode or "sum",
        include_last_offset=include_last_offset,
    )
    values = as_values(table, gradients, (len(bags), table.dim), stored=False, what="gradients")
    bags = bags.for_mean() if mode == "mean" else bags
    return Update(table, Operation.GRADIENTS, keys.reshape(-1), values, bags=bags)


def with_gradients_merged(step: Sequence[Update]) -> list[Update]:
    """A group's step, in which all gradients are one batch.

    That batch goes last. The place of its first part would depend on who has keys on this shard.
    """
    parts = [update for update in step if update.operation is Operation.GRADIENTS]
    others = [update for update in step if update.operation is not Operation.GRADIENTS]
    if len(parts) < 2:
        return others + parts
    keys = np.concatenate([part.keys for part in parts])
    values = np.concatenate([cast(Array, part.values) for part in parts], dtype=FLOAT32)
    bags = None if all(part.bags is None for part in parts) else _joined_bags(parts)
    return [*others, Update(parts[0].table, Operation.GRADIENTS, keys, values, bags=bags)]


def _joined_bags(parts: Sequence[Update]) -> Bags:
    sizes, weights = [np.zeros(1, np.int64)], []
    for part in parts:
        count, bags = len(part.keys), part.bags
        sizes.append(np.ones(count, np.int64) if bags is None else bags.sizes)
        unweighted = bags is None or bags.weights is None
        weights.append(np.ones(count, FLOAT32) if unweighted else cast(Bags, bags).weights)
    return Bags(np.concatenate(sizes).cumsum(), np.concatenate(cast(list[Array], weights)))
