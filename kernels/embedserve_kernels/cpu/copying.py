"""Short copies, which a call to memcpy would take longer to begin than to make."""

from embedserve_kernels.cpu.intrinsics import LINE_BYTES, SEQUENCE_AHEAD_BYTES, copy_bytes, prefetch
from embedserve_kernels.cpu.jit import inline


@inline
def copy_row(target: int, source: int, size: int, next_row: int, batch_row: int) -> None:
    """Copy an even number of bytes, prefetching at the same pace.

    `next_row` is in the table. `batch_row` is the target or the source, whichever is followed in
    memory by the rows to come. A ragged end overlaps the piece before it.
    """
    if size > LINE_BYTES:
        offset = 0
        while offset < size - LINE_BYTES:
            copy_bytes(target + offset, source + offset, LINE_BYTES)
            offset += LINE_BYTES
            prefetch(next_row + offset)
            prefetch(batch_row + offset + SEQUENCE_AHEAD_BYTES)
        copy_bytes(target + size - LINE_BYTES, source + size - LINE_BYTES, LINE_BYTES)
    elif size >= 32:
        _copy_both_ends(target, source, size, 32)
    elif size >= 16:
        _copy_both_ends(target, source, size, 16)
    elif size >= 8:
        _copy_both_ends(target, source, size, 8)
    elif size >= 4:
        _copy_both_ends(target, source, size, 4)
    elif size == 2:
        copy_bytes(target, source, 2)
    prefetch(next_row + size - 1)
    prefetch(batch_row + SEQUENCE_AHEAD_BYTES)


@inline
def _copy_both_ends(target: int, source: int, size: int, piece: int) -> None:
    copy_bytes(target, source, piece)
    copy_bytes(target + size - piece, source + size - piece, piece)


@inline
def copy_element(target: int, source: int, size: int) -> None:
    if size == 4:
        copy_bytes(target, source, 4)
    else:
        copy_bytes(target, source, 2)
