"""A pass over the indices that settles which rows a thread visits, in what order.

It leaves the loop that waits for memory with nothing to decide.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embedserve_kernels.cpu.indices import Indices, index_at
from embedserve_kernels.cpu.intrinsics import LINE_BYTES, opaque, prefetch
from embedserve_kernels.cpu.jit import inline, shared

Integers: TypeAlias = NDArray[np.int64]

END = -1

_GOLDEN_RATIO = np.uint64(0x9E37_79B9_7F4A_7C15)
_OWNED_BLOCK_BITS = 10  # narrow neighbours share an owner, so that threads do not share lines
_MOST_GROUPED = 2**31 - 1
_NEAR_LINES = 40
_FAR_FACTOR = 2
_PADDING = _FAR_FACTOR * _NEAR_LINES


class Plan(NamedTuple):
    """Step `i` visits the row at address `rows[i]`, for the update at `positions[i]`.

    Prefetching has two stages. The first line of `later[i]` goes far ahead, to get its address
    translated; the rest of `soon[i]` follows at the pace at which `rows[i]` is worked on.
    """

    positions: Integers
    rows: Integers
    soon: Integers
    later: Integers
    links: Integers  # if grouped: by position, the row's next update or END


def work_bytes(count: int, row_bytes: int) -> int:
    """Memory traffic of `count` random rows: even the narrowest moves a cache line."""
    return count * max(row_bytes, LINE_BYTES)


@inline
def rows_ahead(row_bytes: int) -> int:
    """The distance at which whole rows are prefetched: the narrower, the further."""
    return max(1, _NEAR_LINES * LINE_BYTES // max(row_bytes, LINE_BYTES))


@shared
def make_plan(
    table: int, row_bytes: int, indices: Indices, part: int, parts: int, grouped: bool
) -> Plan:
    """The updates, in batch order, of the rows that thread `part` of `parts` owns.

    If `grouped`, each row has one step, and its other updates hang on `links`.
    """
    total = indices[2]
    memory = np.empty((3 if grouped else 2) * total + _PADDING, np.int64)
    positions, rows = memory[:total], memory[total : 2 * total + _PADDING]
    links = memory[2 * total + _PADDING :]
    count = 0
    if parts == 1:
        for position in range(total):
            rows[position] = table + index_at(indices, position) * row_bytes
            positions[position] = position
        count = total
    else:
        for position in range(total):
            row = table + index_at(indices, position) * row_bytes
            rows[np.uint64(count)], positions[np.uint64(count)] = row, position
            count += int(np.int64(_hash(row >> _OWNED_BLOCK_BITS, 32)) * parts >> 32 == part)
    if grouped:
        count = _group(rows, positions[:count], links)
    near = rows_ahead(row_bytes)
    far = _FAR_FACTOR * near
    for step in range(far):
        rows[count + step] = table
        if table:  # at 0 these are not addresses, and each would cost a page walk
            prefetch(rows[step])
    return Plan(positions[:count], rows, rows[near:], rows[far:], links)


@inline
def _group(rows: Integers, positions: Integers, links: Integers) -> int:
    """Keep only each row's first step, chain the others to it, and count the rows."""
    count, bits = len(positions), 4
    if count > _MOST_GROUPED:
        raise ValueError("one call can group at most 2**31 - 1 updates")
    while 1 << bits < 4 * count:
        bits += 1
    slots, is_first = np.empty(1 << bits, np.int32), np.empty(count, np.bool_)
    for slot in range(len(slots)):
        slots[slot] = END
    # Backwards, so that a row's slot always holds the step of its next update.
    for back in range(count):
        step = np.uint64(count - 1 - back)
        row = rows[step]
        probe = _hash(row, bits)
        # Whether a row is new cannot be predicted, so no branch asks: an empty slot leads to the
        # step itself.
        while True:
            following = np.uint64(max(np.int64(slots[probe]), np.int64(step)))
            if rows[following] == row:
                break
            probe = (probe + np.uint64(1)) & np.uint64(len(slots) - 1)
        end_if_new = opaque(np.int64(slots[probe]) >> 63)
        slots[probe] = step
        links[np.uint64(positions[step])] = positions[following] | end_if_new
        is_first[following] = False
        is_first[step] = True
    kept = np.uint64(0)
    for given in range(count):
        rows[kept], positions[kept] = rows[given], positions[given]
        kept += np.uint64(is_first[given])
    return int(np.int64(kept))


@inline
def _hash(number: int, bits: int) -> np.uint64:
    mixed = np.uint64(number) * _GOLDEN_RATIO
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO
    return mixed >> np.uint64(64 - bits)
