"""Checks what comes from a file against its table, since a checksum says nothing of that.

Kernels take shapes and indices on trust.
"""

import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array, DType
from embedserve.core.gradients import checked_gradients
from embedserve.core.updates import REMOVALS, Operation, Update, checked_update
from embedserve.engine.index.snapshot_cursor import Chunk

_INT64 = np.dtype(np.int64)


def rechecked(update: Update) -> Update:
    """A logged update, through the checks that it passed when it was pushed."""
    table, bags = update.table, update.bags
    if update.operation in REMOVALS:
        return checked_update(table, Operation.DELETE, update.keys)
    rows = update.values
    if update.operation is Operation.SET and rows is not None and rows.dtype == table.numpy_dtype:
        return checked_copy(table, update.keys, rows)
    if bags is not None or update.lr is not None:
        pooling = () if bags is None else (bags.offsets, bags.weights)
        return checked_gradients(table, update.keys, update.values, *pooling, lr=update.lr)
    values = update.values if update.matrix is None else update.matrix
    return checked_update(
        table, update.operation, update.keys, values, columns=update.columns, alpha=update.alpha
    )


def checked_copy(table: TableDefinition, keys: Array, rows: Array) -> Update:
    """A follower's copy of rows. Unlike a push, it may hold what has overflowed."""
    check_array(table, "keys", keys, (len(keys),), _INT64)
    check_array(table, "rows", rows, (len(keys), table.dim), table.numpy_dtype)
    return Update(table, Operation.SET, keys, rows)


def check_chunk(table: TableDefinition, chunk: Chunk) -> None:
    columns = {"written": (1, _INT64)} if table.evicts else {}
    if table.min_count and "sightings" in chunk.arrays:
        columns["sightings"] = 1, _INT64
    else:
        columns["rows"] = table.dim, table.numpy_dtype
        columns |= {"state": (table.state_dim, FLOAT32)} if table.state_dim else {}
    columns |= {"positions": (1, _INT64)} if "positions" in chunk.arrays else {}
    check_array(table, "keys", chunk.keys, (len(chunk.keys),), _INT64)
    if table.padding_key is not None and table.padding_key in chunk.keys:
        raise ValueError(f"{table} has a row for its padding key")
    for name, (width, dtype) in columns.items():
        check_array(table, name, chunk.arrays[name], (len(chunk.keys), width), dtype)


def check_array(
    table: TableDefinition, name: str, array: Array, shape: tuple[int, ...], dtype: DType
) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(f"{table} has {name} of {array.shape} {array.dtype}, not {shape} {dtype}")
