"""`out[indices] = a[indices] @ b` in one pass, from the rows of `a` straight to those of `out`.

`b` is repacked as float32 panels, each a tile wide. A tile of the product stays in registers for
the whole of K and each of its sums runs in order of k, so a row's result depends on nothing but
that row and `b`, however the work is split.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from embedserve_kernels.cpu.formats import FLOAT32, FORMATS, Format
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.intrinsics import LINE_BYTES, copy_bytes, prefetch
from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.plan import WHOLE_BATCH, Positions, group, position_at
from embedserve_kernels.cpu.rows import Indices, index_at, indices_of, prefetch_row, rows_ahead
from embedserve_kernels.cpu.simd import Vector, load, load_one, multiply_add, size_of, splat, store
from embedserve_kernels.cpu.threads import run_ranges

# Six rows of two registers: twelve sums, with room for the operands in AVX2's sixteen registers.
TILE_ROWS = 6
TILE_COLUMNS = 32 if HAS_AVX512 else 16
PANEL_ROW_BYTES = 4 * TILE_COLUMNS

L2_SHARE_BYTES = 256 << 10  # half of a small second-level cache
PACKED_BYTES = 4 << 20  # more of `b` than this is taken in several passes
_PRODUCTS_PER_BYTE = 4  # multiply-adds in the time it takes to move a byte

Addresses: TypeAlias = NDArray[np.int64]


def gather_matmul_scatter(
    a: Tensor, b: Tensor, indices: Tensor, out: Tensor, *, unique: bool = False
) -> None:
    form, (depth, width), count = FORMATS[a.dtype], b.shape, indices.numel()
    if not count or not width:
        return
    positions = WHOLE_BATCH
    if not unique:
        positions, _ = group(indices_of(indices), WHOLE_BATCH)
        count = len(positions)

    def multiply_range(start: int, stop: int) -> None:
        block_rows, pass_columns = _blocking(stop - start, depth, width)
        scratch = np.empty((block_rows + pass_columns) * depth + 2 * TILE_COLUMNS, np.float32)
        packed = -(-scratch.ctypes.data // LINE_BYTES) * LINE_BYTES
        tables = (a.data_ptr(), out.data_ptr(), depth, width)
        for first in range(0, width, pass_columns):
            columns = (first, min(first + pass_columns, width))
            _pack(form, b.data_ptr(), depth, width, columns, packed)
            batch = indices_of(indices)
            widened = packed + 4 * pass_columns * depth
            _multiply(
                form, tables, batch, positions, (start, stop, block_rows), columns, packed, widened
            )

    row_work = (depth + width) * form.size_bytes + depth * width // _PRODUCTS_PER_BYTE
    run_ranges(multiply_range, count, count * row_work)


def _blocking(count: int, depth: int, width: int) -> tuple[int, int]:
    """How many rows of `a` meet each panel while it is in cache; how many columns are packed."""
    line_bytes = 4 * max(depth, 1)
    panels = -(-width // TILE_COLUMNS)
    if width * line_bytes <= L2_SHARE_BYTES:
        return TILE_ROWS, panels * TILE_COLUMNS
    tiles = max(1, L2_SHARE_BYTES // (TILE_ROWS * line_bytes))
    passes = -(-width * line_bytes // PACKED_BYTES)
    return min(tiles, -(-count // TILE_ROWS)) * TILE_ROWS, -(-panels // passes) * TILE_COLUMNS


@kernel
def _pack(
    form: Format, b: int, depth: int, width: int, columns: tuple[int, int], packed: int
) -> None:
    """Copy columns of `b` to (panel, k, TILE_COLUMNS) float32, the last panel padded with zeros."""
    size = size_of(form)
    for band in range(0, depth, 8):
        panel = packed
        for column in range(columns[0], columns[1], TILE_COLUMNS):
            for k in range(band, min(band + 8, depth)):
                source, target = b + (k * width + column) * size, panel + k * PANEL_ROW_BYTES
                prefetch(source + 8 * width * size)
                if column + TILE_COLUMNS <= width:
                    store(FLOAT32, target, load(form, source, TILE_COLUMNS))
                else:
                    store(FLOAT32, target, splat(FLOAT32, 0.0, TILE_COLUMNS))
                    _widen(form, target, source, width - column)
            panel += depth * PANEL_ROW_BYTES


@inline
def _widen(form: Format, target: int, source: int, count: int) -> None:
    done = 0
    while done + 8 <= count:
        store(FLOAT32, target + 4 * done, load(form, source + done * size_of(form), 8))
        done += 8
    while done < count:
        store(FLOAT32, target + 4 * done, load(form, source + done * size_of(form), 1))
        done += 1


@kernel
def _multiply(
    form: Format,
    tables: tuple[int, int, int, int],
    indices: Indices,
    positions: Positions,
    rows: tuple[int, int, int],
    columns: tuple[int, int],
    packed: int,
    widened: int,
) -> None:
    (a, out, depth, width), (start, stop, block_rows) = tables, rows
    size = size_of(form)
    ahead = max(TILE_ROWS, rows_ahead((depth + width) * size))
    sources, targets = np.empty(block_rows, np.int64), np.empty(block_rows, np.int64)
    spare = widened + 4 * block_rows * depth
    for block in range(start, stop, block_rows):
        for row in range(block_rows):
            coming = index_at(indices, position_at(positions, min(block + row + ahead, stop - 1)))
            prefetch_row(a + coming * depth * size, depth * size)
            prefetch_row(out + coming * width * size, width * size)
            # A ragged tile repeats the last row.
            index = index_at(indices, position_at(positions, min(block + row, stop - 1)))
            sources[row], targets[row] = a + index * depth * size, out + index * width * size
            if size < 4:
                _widen(form, widened + 4 * row * depth, sources[row], depth)
                sources[row] = widened + 4 * row * depth
        panel = packed
        for column in range(columns[0], columns[1], TILE_COLUMNS):
            for row in range(0, min(block_rows, stop - block), TILE_ROWS):
                s0, s1, s2, s3, s4, s5 = _multiply_tile(sources, row, panel, depth)
                offset, left = column * size, width - column
                _store_sums(form, targets[row] + offset, s0, left, spare)
                _store_sums(form, targets[row + 1] + offset, s1, left, spare)
                _store_sums(form, targets[row + 2] + offset, s2, left, spare)
                _store_sums(form, targets[row + 3] + offset, s3, left, spare)
                _store_sums(form, targets[row + 4] + offset, s4, left, spare)
                _store_sums(form, targets[row + 5] + offset, s5, left, spare)
            panel += depth * PANEL_ROW_BYTES


@inline
def _multiply_tile(sources: Addresses, row: int, panel: int, depth: int) -> tuple[Vector, ...]:
    a0, a1, a2 = sources[row], sources[row + 1], sources[row + 2]
    a3, a4, a5 = sources[row + 3], sources[row + 4], sources[row + 5]
    s0 = s1 = s2 = s3 = s4 = s5 = splat(FLOAT32, 0.0, TILE_COLUMNS)
    for k in range(depth):
        weights = load(FLOAT32, panel + k * PANEL_ROW_BYTES, TILE_COLUMNS)
        s0 = multiply_add(load_one(FLOAT32, a0 + 4 * k, TILE_COLUMNS), weights, s0)
        s1 = multiply_add(load_one(FLOAT32, a1 + 4 * k, TILE_COLUMNS), weights, s1)
        s2 = multiply_add(load_one(FLOAT32, a2 + 4 * k, TILE_COLUMNS), weights, s2)
        s3 = multiply_add(load_one(FLOAT32, a3 + 4 * k, TILE_COLUMNS), weights, s3)
        s4 = multiply_add(load_one(FLOAT32, a4 + 4 * k, TILE_COLUMNS), weights, s4)
        s5 = multiply_add(load_one(FLOAT32, a5 + 4 * k, TILE_COLUMNS), weights, s5)
    return s0, s1, s2, s3, s4, s5


@inline
def _store_sums(form: Format, target: int, sums: Vector, columns_left: int, spare: int) -> None:
    if columns_left >= TILE_COLUMNS:
        store(form, target, sums)
    else:
        store(form, spare, sums)
        copy_bytes(target, spare, columns_left * size_of(form))
