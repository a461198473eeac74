"""Finding, prefetching and copying rows by address."""

from typing import TypeAlias

from torch import Tensor

from embedserve_kernels.cpu.intrinsics import LINE_BYTES, copy_bytes, prefetch, read_integer
from embedserve_kernels.cpu.jit import inline

# Address, bytes per index, count. With the size read at run time, int32 and int64 share one kernel.
Indices: TypeAlias = tuple[int, int, int]

ABSENT = 0  # the address of a tensor that was not given
LINES_IN_FLIGHT = 48
PREFETCHED_BYTES = 1024  # past this much of a row, the hardware has seen the pattern


def indices_of(tensor: Tensor, start: int = 0, stop: int | None = None) -> Indices:
    """All of `tensor`, or its elements from `start` to `stop`."""
    size = tensor.element_size()
    return (
        tensor.data_ptr() + start * size,
        size,
        (tensor.numel() if stop is None else stop) - start,
    )


def address_of(tensor: Tensor | None) -> int:
    return ABSENT if tensor is None else tensor.data_ptr()


def work_bytes(count: int, row_bytes: int) -> int:
    """Memory traffic of `count` random rows: even the narrowest moves a cache line."""
    return count * max(row_bytes, LINE_BYTES)


@inline
def index_at(indices: Indices, position: int) -> int:
    address, size, _ = indices
    wide: int = (
        read_integer(address + 8 * position, 8)
        if size == 8
        else read_integer(address + 4 * position, 4)
    )
    return wide


@inline
def rows_ahead(row_bytes: int) -> int:
    """How far ahead to prefetch so that memory is always busy."""
    return max(2, LINES_IN_FLIGHT * LINE_BYTES // max(row_bytes, LINE_BYTES))


@inline
def prefetch_row(row: int, row_bytes: int) -> None:
    line, end = row & -LINE_BYTES, row + min(row_bytes, PREFETCHED_BYTES)
    while line < end:
        prefetch(line)
        line += LINE_BYTES


@inline
def copy_row(target: int, source: int, size: int) -> None:
    """Copy an even number of bytes. A ragged end overlaps the piece before it."""
    if size >= 32:
        offset = 0
        while offset < size - 32:
            copy_bytes(target + offset, source + offset, 32)
            offset += 32
        copy_bytes(target + size - 32, source + size - 32, 32)
    elif size >= 16:
        copy_bytes(target, source, 16)
        copy_bytes(target + size - 16, source + size - 16, 16)
    elif size >= 8:
        copy_bytes(target, source, 8)
        copy_bytes(target + size - 8, source + size - 8, 8)
    elif size >= 4:
        copy_bytes(target, source, 4)
        copy_bytes(target + size - 4, source + size - 4, 4)
    elif size == 2:
        copy_bytes(target, source, 2)


@inline
def copy_element(target: int, source: int, size: int) -> None:
    if size == 4:
        copy_bytes(target, source, 4)
    else:
        copy_bytes(target, source, 2)
