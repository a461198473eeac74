"""Summing bags of rows."""

from typing import TypeAlias

from torch import Tensor

from embedserve_kernels.cpu.formats import FLOAT32, FORMATS, Format
from embedserve_kernels.cpu.intrinsics import read_integer
from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.rows import (
    ABSENT,
    Indices,
    address_of,
    index_at,
    indices_of,
    prefetch_row,
    rows_ahead,
    work_bytes,
)
from embedserve_kernels.cpu.simd import load, load_one, size_of, splat, store
from embedserve_kernels.cpu.threads import run_ranges

# The table's address, bytes a row, indices, the weights' address, rows to prefetch ahead.
Lookup: TypeAlias = tuple[int, int, Indices, int, int]


def pool_rows(
    source: Tensor, indices: Tensor, offsets: Tensor, out: Tensor, *, weights: Tensor | None = None
) -> None:
    form, (bags, width), batch = FORMATS[source.dtype], out.shape, indices_of(indices)

    def pool_range(start: int, stop: int) -> None:
        bounds, sums = offsets.data_ptr() + 8 * start, out.data_ptr() + 4 * width * start
        _pool(
            form, source.data_ptr(), width, batch, address_of(weights), bounds, stop - start, sums
        )

    run_ranges(pool_range, bags, work_bytes(batch[2] + bags, width * form.size_bytes))


@kernel
def _pool(
    form: Format,
    table: int,
    width: int,
    indices: Indices,
    weights: int,
    offsets: int,
    bags: int,
    out: int,
) -> None:
    row_bytes = width * size_of(form)
    lookup = (table, row_bytes, indices, weights, rows_ahead(min(row_bytes, 256)))
    for number in range(bags):
        bag = (read_integer(offsets + 8 * number, 8), read_integer(offsets + 8 * number + 8, 8))
        column = 0
        while column + 64 <= width:
            column = _pool_columns(form, lookup, bag, out, column, 64)
        if column + 32 <= width:
            column = _pool_columns(form, lookup, bag, out, column, 32)
        if column + 16 <= width:
            column = _pool_columns(form, lookup, bag, out, column, 16)
        while column + 4 <= width:
            column = _pool_columns(form, lookup, bag, out, column, 4)
        while column < width:
            column = _pool_columns(form, lookup, bag, out, column, 1)
        out += 4 * width


@inline
def _pool_columns(
    form: Format, lookup: Lookup, bag: tuple[int, int], out: int, column: int, lanes: int
) -> int:
    """Sum `lanes` columns of a bag in registers, and give the next column."""
    table, row_bytes, indices, weights, ahead = lookup
    table += column * size_of(form)
    total = splat(FLOAT32, 0.0, lanes)
    for position in range(bag[0], bag[1]):
        coming = index_at(indices, min(position + ahead, indices[2] - 1))
        prefetch_row(table + coming * row_bytes, lanes * size_of(form))
        row = load(form, table + index_at(indices, position) * row_bytes, lanes)
        if weights != ABSENT:
            row = load_one(FLOAT32, weights + 4 * position, lanes) * row
        total = total + row
    store(FLOAT32, out + 4 * column, total)
    return column + lanes
