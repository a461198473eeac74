"""A pass over the indices that settles which rows a thread visits, in what order.

It leaves the loop that waits for memory with nothing to decide.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embedserve_kernels.cpu.indices import Indices, index_at
from embedserve_kernels.cpu.intrinsics import LINE_BYTES, prefetch
from embedserve_kernels.cpu.jit import inline, shared

Integers: TypeAlias = NDArray[np.int64]

END = -1

_GOLDEN_RATIO = np.uint64(0x9E37_79B9_7F4A_7C15)
_OWNED_BLOCK_BITS = 10  # narrow neighbours share an owner, so that threads do not share lines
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
    near = max(1, _NEAR_LINES * LINE_BYTES // max(row_bytes, LINE_BYTES))
    far = _FAR_FACTOR * near
    for step in range(far):
        rows[count + step] = table
        if table:  # at 0 these are not addresses, and each would cost a page walk
            prefetch(rows[step])
    return Plan(positions[:count], rows, rows[near:], rows[far:], links)


@inline
def _group(rows: Integers, positions: Integers, links: Integers) -> int:
    """Keep only each row's first step, chain the others to it, and count the rows."""
    bits = 4
    while 1 << bits < 4 * len(positions):
        bits += 1
    memory = np.empty((1 << bits) + len(positions), np.int64)
    slots, lasts = memory[: 1 << bits], memory[1 << bits :]
    for slot in range(len(slots)):
        slots[slot] = END
    count = np.uint64(0)
    for step in range(len(positions)):
        row, position = rows[step], positions[step]
        # Whether a row is new cannot be predicted, so no branch asks. It is entered as new, and an
        # empty slot, the greatest unsigned number, leads to that entry.
        rows[count], positions[count], lasts[count] = row, position, position
        probe = _hash(row, bits)
        while True:
            group = min(np.uint64(slots[probe]), count)
            if rows[group] == row:
                break
            probe = (probe + np.uint64(1)) & np.uint64(len(slots) - 1)
        count += np.uint64(slots[probe] == END)
        slots[probe] = group
        links[np.uint64(lasts[group])] = position
        links[np.uint64(position)] = END
        lasts[group] = position
    return int(np.int64(count))


@inline
def _hash(number: int, bits: int) -> np.uint64:
    mixed = np.uint64(number) * _GOLDEN_RATIO
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO
    return mixed >> np.uint64(64 - bits)
