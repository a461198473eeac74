"""Finds the repeats among a read's slots. Real keys are skewed, so this spares half of a reply."""

import numpy as np

from embedserve.core.dtypes import Array, Positions
from embedserve.core.hashing import GAMMA
from embedserve_kernels.cpu.jit import kernel

# With fewer keys, or narrower rows, the search and the places cost more than they save.
FEWEST_SLOTS, _NARROWEST_ROW_BYTES = 512, 32
# If fewer than a tenth of the first so many are repeats, the search ends.
_TRIAL = 1_024


def without_repeats(slots: Positions, row_bytes: int) -> tuple[Positions, Array | None]:
    """The distinct slots, and each given one's place among them; or `slots` and None."""
    if len(slots) < FEWEST_SLOTS or row_bytes < _NARROWEST_ROW_BYTES:
        return slots, None
    distinct, places = np.empty_like(slots), np.empty(len(slots), np.int32)
    count = _number(slots, (2 * len(slots)).bit_length(), distinct, places)
    return (distinct[:count], places) if 4 * count <= 3 * len(slots) else (slots, None)


@kernel
def _number(slots: Positions, bits: int, distinct: Positions, places: Array) -> int:
    """Returns how many are distinct, or that all are if it gives up."""
    seen = np.zeros(1 << bits, np.int32)  # a place, plus one
    count = 0
    for i in range(len(slots)):
        if i == _TRIAL and 10 * count > 9 * i:
            return len(slots)
        at = np.int64((np.uint64(slots[i]) * GAMMA) >> np.uint64(64 - bits))
        while seen[at] and distinct[seen[at] - 1] != slots[i]:
            at = (at + 1) & (len(seen) - 1)
        if not seen[at]:
            distinct[count] = slots[i]
            count += 1
            seen[at] = count
        places[i] = seen[at] - 1
    return count
