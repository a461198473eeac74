"""Summing bags of rows."""

from typing import Any, TypeAlias

from numba.core import types
from torch import Tensor

from embedserve_kernels.arguments import as_int64
from embedserve_kernels.cpu.formats import FLOAT32, FORMATS, Format
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.intrinsics import (
    I64,
    LINE_BYTES,
    opaque,
    prefetch,
    primitive,
    read_element,
)
from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.plan import work_bytes
from embedserve_kernels.cpu.simd import load, load_one, size_of, splat, store
from embedserve_kernels.cpu.threads import run_ranges

ABSENT = 0  # the address of a tensor that was not given
_ROWS_AHEAD = 48

# The addresses of int64 offsets, int64 indices and float32 weights; the number of indices.
Bags: TypeAlias = tuple[int, int, int, int]


def address_of(tensor: Tensor | None) -> int:
    return ABSENT if tensor is None else tensor.data_ptr()


def pool_rows(
    source: Tensor, indices: Tensor, offsets: Tensor, out: Tensor, *, weights: Tensor | None = None
) -> None:
    form, (count, width), indices = FORMATS[source.dtype], out.shape, as_int64(indices)

    def pool_range(start: int, stop: int) -> None:
        bags = (offsets.data_ptr(), indices.data_ptr(), address_of(weights), indices.numel())
        sums = out.data_ptr() + 4 * width * start
        sum_bags(form, source.data_ptr(), width, bags, start, stop, sums)

    run_ranges(pool_range, count, work_bytes(indices.numel() + count, width * form.size_bytes))


@kernel
def sum_bags(
    form: Format, table: int, width: int, bags: Bags, start: int, stop: int, out: int
) -> None:
    """Write the float32 sums of the bags from `start` to `stop` one after another at `out`."""
    if HAS_AVX512 and width >= 256:
        _sum_bags(form, table, width, bags, start, stop, out, 256)
    elif HAS_AVX512 and width >= 128:
        _sum_bags(form, table, width, bags, start, stop, out, 128)
    elif width >= 64:
        _sum_bags(form, table, width, bags, start, stop, out, 64)
    elif width >= 32:
        _sum_bags(form, table, width, bags, start, stop, out, 32)
    elif width >= 16:
        _sum_bags(form, table, width, bags, start, stop, out, 16)
    elif width >= 4:
        _sum_bags(form, table, width, bags, start, stop, out, 4)
    else:
        _sum_bags(form, table, width, bags, start, stop, out, 1)


@inline
def _sum_bags(
    form: Format, table: int, width: int, bags: Bags, start: int, stop: int, out: int, lanes: int
) -> None:
    """Sum `lanes` columns at a time, in registers. A ragged end overlaps the piece before it."""
    offsets, indices, weights, count = bags
    row_bytes, piece_bytes = width * size_of(form), lanes * size_of(form)
    lookup = (indices, count - 1, row_bytes)
    if start < stop:  # the first rows have no earlier ones to prefetch them
        first = read_element(offsets, start, 8)
        for position in range(first, min(first + _ROWS_AHEAD, count)):
            prefetch(table + read_element(indices, position, 8) * row_bytes)
    straddles = (table | row_bytes) % min(piece_bytes, LINE_BYTES) > 0
    while start < stop:
        done, end = 0, read_element(offsets, start + 1, 8)
        while done < width:
            column, position = min(done, width - lanes), read_element(offsets, start, 8)
            piece, total = table + column * size_of(form), splat(FLOAT32, 0.0, lanes)
            while position < end and weights == ABSENT:
                row, coming = _locate(piece, lookup, position)
                _prefetch_piece(form, coming, lanes, straddles)
                total = total + load(form, row, lanes)
                position += 1
            while position < end:
                row, coming = _locate(piece, lookup, position)
                _prefetch_piece(form, coming, lanes, straddles)
                weight = load_one(FLOAT32, weights + 4 * position, lanes)
                total = total + weight * load(form, row, lanes)
                position += 1
            store(FLOAT32, out + 4 * column, total)
            done += lanes
        start, out = start + 1, out + 4 * width


@inline
def _locate(piece: int, lookup: tuple[int, int, int], position: int) -> tuple[int, int]:
    """The addresses of a piece of the row at `position`, and of the same piece of a later row."""
    indices, last, row_bytes = lookup
    # `opaque` keeps the loop from being unrolled, which spills the sums and slows compilation.
    soon = opaque(min(position + _ROWS_AHEAD, last))
    row = piece + read_element(indices, position, 8) * row_bytes
    return row, piece + read_element(indices, soon, 8) * row_bytes


@primitive(types.void)
def _prefetch_piece(builder: Any, form: Format, address: Any, lanes: Any, straddles: Any) -> None:
    """A piece's cache lines, with no loop, and one more if pieces may cross lines."""
    size_bytes = lanes.constant * form.size_bytes
    for offset in range(0, size_bytes, LINE_BYTES):
        prefetch(builder, builder.add(address, I64(offset)))
    with builder.if_then(straddles):
        prefetch(builder, builder.add(address, I64(size_bytes - 1)))
