"""The key index and a read in one kernel, which spares a small read the calls between them.

`rows` is a table's (slots, bytes of a row) and `out` is flat, both uint8. Each returns how many
keys have no row. Those count as zeros.
"""

import numpy as np

from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.engine.index import probing
from embedserve_kernels.cpu.arrays import pool_float32
from embedserve_kernels.cpu.copying import copy_row
from embedserve_kernels.cpu.intrinsics import prefetch
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.plan import rows_ahead


@kernel
def find_and_gather(
    entries: Array, shift: int, salt: int, rows: Array, keys: Keys, out: Array
) -> int:
    """A row is prefetched as soon as the probe has found its slot, and copied some keys later."""
    count, row_bytes = len(keys), rows.shape[1]
    table, target = int(np.int64(rows.ctypes.data)), int(np.int64(out.ctypes.data))
    hashes, addresses = probing.hashes_of(entries, shift, keys, salt), np.empty(count, np.int64)
    near, missed = rows_ahead(row_bytes), 0
    for i in range(count + 2 * near):
        if i < count:
            slot = probing.slot_of(entries, shift, keys, hashes, i)
            missed += slot == 0
            addresses[i] = table + slot * row_bytes
            prefetch(addresses[i])
        if i >= 2 * near:
            row, soon = (
                addresses[np.uint64(i - 2 * near)],
                addresses[np.uint64(min(i - near, count - 1))],
            )
            copy_row(target, row, row_bytes, soon, target)
            target += row_bytes
    return missed


@kernel
def find_and_pool(
    entries: Array,
    shift: int,
    salt: int,
    rows: Array,
    keys: Keys,
    needs_all: bool,
    offsets: Positions,
    weights: Array,
    out: Array,
) -> int:
    """For rows of float32. Empty `weights` are all 1.

    If it `needs_all` keys to have rows and one has none, it leaves `out` unfilled.
    """
    slots = np.empty(len(keys), np.int64)
    missed = probing.find(entries, shift, 0, probing.LAST_HASH, keys, salt, slots)
    if needs_all and missed:
        return missed
    sums = out.view(np.float32).reshape(len(offsets) - 1, rows.shape[1] // 4)
    pool_float32(rows.view(np.float32), slots, offsets, weights, sums)
    return missed
