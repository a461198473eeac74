"""The key index and the gather in one kernel, for small reads, whose time goes to the calls."""

import numpy as np

from embedserve.core.dtypes import Array, Keys
from embedserve.engine.index import probing
from embedserve_kernels.cpu.arrays import gather_bytes
from embedserve_kernels.cpu.jit import kernel


@kernel
def find_and_gather(
    entries: Array, shift: int, salt: int, rows: Array, keys: Keys, out: Array
) -> bool:
    """Fill the flat `out` with the keys' `rows`, both uint8. Returns whether all keys have rows."""
    slots = np.empty(len(keys), np.int64)
    probing.find(entries, shift, 0, probing.LAST_HASH, keys, salt, slots)
    gather_bytes(rows, slots, out.reshape(len(keys), rows.shape[1]))
    return bool(slots.all())
