"""Passes over the indices that decide which thread applies which update, and in what order."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.rows import Indices, index_at

Positions: TypeAlias = NDArray[np.int64]

# As a list of positions this stands for the whole batch, which saves writing 0, 1, 2, ...
WHOLE_BATCH: Positions = np.empty(0, np.int64)
NO_LINKS: Positions = np.empty(0, np.int64)
END = -1

_GOLDEN_RATIO = np.uint64(0x9E37_79B9_7F4A_7C15)
_OWNED_BLOCK_BITS = 10  # narrow neighbours share an owner, so that threads do not share lines


@inline
def count_positions(positions: Positions, indices: Indices) -> int:
    return len(positions) if len(positions) else indices[2]


@inline
def position_at(positions: Positions, step: int) -> int:
    position: int = positions[step] if len(positions) else step
    return position


@inline
def _hash(number: int, bits: int) -> int:
    mixed = np.uint64(number) * _GOLDEN_RATIO
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO
    return np.int64(mixed >> np.uint64(64 - bits))  # type: ignore[return-value]


def share(indices: Indices, row_bytes: int, part: int, parts: int) -> Positions | None:
    """The positions, in batch order, whose rows thread `part` owns; None if there are none."""
    if parts == 1:
        return WHOLE_BATCH
    positions = _owned_positions(indices, row_bytes, part, parts)
    return positions if len(positions) else None


@kernel
def _owned_positions(indices: Indices, row_bytes: int, part: int, parts: int) -> Positions:
    positions = np.empty(indices[2], np.int64)
    count = 0
    for position in range(indices[2]):
        block = index_at(indices, position) * row_bytes >> _OWNED_BLOCK_BITS
        positions[count] = position
        count += _hash(block, 32) * parts >> 32 == part
    return positions[:count]


@kernel
def group(indices: Indices, positions: Positions) -> tuple[Positions, Positions]:
    """Chain equal indices: each row's first position, and each position's next one or `END`."""
    count = count_positions(positions, indices)
    bits = 4
    while 1 << bits < 4 * count:
        bits += 1
    latest = np.empty(1 << bits, np.int64)
    for slot in range(len(latest)):
        latest[slot] = END
    firsts, links = np.empty(count, np.int64), np.empty(indices[2], np.int64)
    groups = 0
    for step in range(count):
        position = position_at(positions, step)
        index = index_at(indices, position)
        slot = _hash(index, bits)
        # Whether a row is new cannot be predicted, so no branch asks: a new row follows itself.
        while True:
            previous = min(np.uint64(latest[slot]), np.uint64(position))
            if index_at(indices, np.int64(previous)) == index:  # type: ignore[arg-type]
                break
            slot = (slot + 1) & (len(latest) - 1)
        firsts[groups] = position
        groups += latest[slot] == END
        latest[slot] = position
        links[previous] = position
        links[position] = END
    return firsts[:groups], links
