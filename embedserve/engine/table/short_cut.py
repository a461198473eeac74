"""The key index and a read in one kernel, for small reads, whose time goes to the calls.

`rows` is a table's (slots, bytes of a row) and `out` is flat, both uint8. Each returns how many
keys have no row. If there are any, and it `needs_all` to have rows, it leaves `out` unfilled.
"""

import numpy as np

from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.engine.index import probing
from embedserve_kernels.cpu.arrays import gather_bytes, pool_float32
from embedserve_kernels.cpu.jit import kernel


@kernel
def find_and_gather(
    entries: Array, shift: int, salt: int, rows: Array, keys: Keys, needs_all: bool, out: Array
) -> int:
    slots = np.empty(len(keys), np.int64)
    missed = probing.find(entries, shift, 0, probing.LAST_HASH, keys, salt, slots)
    if needs_all and missed:
        return missed
    gather_bytes(rows, slots, out.reshape(len(keys), rows.shape[1]))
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
    """For rows of float32. Empty `weights` are all 1."""
    slots = np.empty(len(keys), np.int64)
    missed = probing.find(entries, shift, 0, probing.LAST_HASH, keys, salt, slots)
    if needs_all and missed:
        return missed
    sums = out.view(np.float32).reshape(len(offsets) - 1, rows.shape[1] // 4)
    pool_float32(rows.view(np.float32), slots, offsets, weights, sums)
    return missed
