"""Batches of gradients: checking one, and making one of several."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from embedserve.core.bags import Bags, as_bags
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array
from embedserve.core.errors import InvalidArgument
from embedserve.core.inputs import as_keys, as_values
from embedserve.core.scalars import as_number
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
    lr: Any = None,
) -> Update:
    """One gradient a key; or, with `offsets` or a `mode`, one a bag."""
    lr = None if lr is None else as_rate(table, lr)
    if offsets is None and mode is None:
        if weights is not None:
            raise InvalidArgument(f"{table}: weights need bags: give offsets, or a mode")
        update = checked_update(table, Operation.GRADIENTS, keys, gradients)
        update.lr = lr
        return update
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
    bags = bags.for_mean(keys, table.padding_key) if mode == "mean" else bags
    return Update(table, Operation.GRADIENTS, keys.reshape(-1), values, bags=bags, lr=lr)


def as_rate(table: TableDefinition, given: Any) -> float:
    rate = given if type(given) is float and 0 <= given <= 1 else as_number(given, f"{table}: lr")
    if rate < 0:
        raise InvalidArgument(f"{table}: lr must be at least 0; got {rate}")
    return abs(rate)  # -0.0 is 0


def with_gradients_merged(step: Sequence[Update]) -> list[Update]:
    """A group's step, with all gradients of one table and one rate merged into one batch.

    The merged batches go last, in a fixed order. The position of their first part would not do,
    since it depends on which ranks have keys on this shard.
    """
    others: list[Update] = []
    alike: dict[tuple[int, float], list[Update]] = {}
    for update in step:
        if update.operation is not Operation.GRADIENTS:
            others.append(update)
        elif len(update.keys):
            rate = -1 if update.lr is None else update.lr
            alike.setdefault((update.table.id, rate), []).append(update)
    return others + [_merged(alike[kind]) for kind in sorted(alike)]


def _merged(parts: Sequence[Update]) -> Update:
    if len(parts) == 1:
        return parts[0]
    keys = np.concatenate([part.keys for part in parts])
    values = np.concatenate([cast(Array, part.values) for part in parts], dtype=FLOAT32)
    bags = None if all(part.bags is None for part in parts) else _joined_bags(parts)
    return Update(parts[0].table, Operation.GRADIENTS, keys, values, bags=bags, lr=parts[0].lr)


def _joined_bags(parts: Sequence[Update]) -> Bags:
    sizes, weights = [np.zeros(1, np.int64)], []
    for part in parts:
        count, bags = len(part.keys), part.bags
        sizes.append(np.ones(count, np.int64) if bags is None else bags.sizes)
        unweighted = bags is None or bags.weights is None
        weights.append(np.ones(count, FLOAT32) if unweighted else cast(Bags, bags).weights)
    return Bags(np.concatenate(sizes).cumsum(), np.concatenate(cast(list[Array], weights)))
